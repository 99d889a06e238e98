"""Times an exported model in each runtime against its weights in PyTorch, taking turns.

    python -m scripts.benchmark_onnx WEIGHTS FILE.onnx IMAGE... [--runtimes tensorrt]

Each does what `detkit predict --no-overlays` does with an image: it reads it, detects, and pastes and
encodes the masks. PyTorch takes a GPU if there is one.
"""

import argparse
import time
from collections.abc import Sequence

import numpy as np

import detkit
from detkit.cli.process import tune_process
from detkit.inference.predictor import Predictor

BASELINE = "PyTorch"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("weights")
    parser.add_argument("onnx")
    parser.add_argument("images", nargs="+")
    parser.add_argument("--runtimes", nargs="+", default=["onnxruntime", "openvino"])
    parser.add_argument("--rounds", type=int, default=5, help="over all images, after one to warm up")
    options = parser.parse_args()

    tune_process()
    predictors = {}
    for runtime in options.runtimes:
        start = time.perf_counter()
        predictors[runtime] = detkit.load(options.onnx, [f"inference.runtime={runtime}"])
        print(f"{runtime} is ready after {time.perf_counter() - start:.1f} s")
    threshold = predictors[options.runtimes[0]].threshold
    predictors[BASELINE] = detkit.load(options.weights)

    rounds = [time_round(predictors, options.images, threshold, turn) for turn in range(1 + options.rounds)][1:]
    for name in predictors:
        seconds = np.array([times[name] for times in rounds])
        speeds = [times[BASELINE] for times in rounds] / seconds
        milliseconds = 1000 * np.median(seconds) / len(options.images)
        spread = f"{speeds.min():.2f} to {speeds.max():.2f}"
        print(f"{name}: {milliseconds:.1f} ms an image, {np.median(speeds):.2f}x {BASELINE}'s speed ({spread})")


def time_round(
    predictors: dict[str, Predictor], images: Sequence[str], threshold: float, turn: int
) -> dict[str, float]:
    """The seconds that each predictor takes for all images. Another one goes first in each turn."""
    names = np.roll(list(predictors), turn).tolist()
    seconds = {}
    for name in names:
        start = time.perf_counter()
        for prediction in predictors[name](list(images), threshold):
            list(prediction.coco_rows())
        seconds[name] = time.perf_counter() - start
    return seconds


if __name__ == "__main__":
    main()
