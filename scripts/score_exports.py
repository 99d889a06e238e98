"""Scores exported files in each CPU runtime, and their weights in PyTorch at the same input size.

python -m scripts.score_exports WEIGHTS DATA FILE.onnx...
"""

import argparse
from pathlib import Path

import detkit
from detkit.api.evaluate import model_and_truth
from detkit.data.loading.dataset import Dataset
from detkit.distributed.world import World
from detkit.evaluation.evaluator import SplitEvaluator
from detkit.inference.predictor import assemble
from detkit.onnx.exporting import reference_for
from detkit.onnx.file import read_onnx


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("weights")
    parser.add_argument("data")
    parser.add_argument("files", nargs="+", type=Path)
    options = parser.parse_args()

    model, config, truth, _ = model_and_truth(options.weights, options.data, None, ())
    images = Dataset(truth, (), config.model.input)
    for file in options.files:
        detectors = {"PyTorch": assemble(reference_for(model, read_onnx(file).shape))}
        for runtime in ("onnxruntime", "openvino"):
            detectors[runtime] = detkit.load(file, [f"inference.runtime={runtime}"]).detector

        for name, detector in detectors.items():
            metrics = SplitEvaluator(detector, truth, images, World())().metrics
            print(
                f"{file}, {name}:",
                ", ".join(f"{kind} AP {values['AP']:.2f}" for kind, values in metrics.items() if "AP" in values),
            )


if __name__ == "__main__":
    main()
