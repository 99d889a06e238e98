"""An exported model in onnxruntime against its weights in PyTorch, taking turns on the same images.

python -m scripts.benchmark_onnx WEIGHTS FILE.onnx IMAGE...
"""

import argparse
import json
import time
from statistics import median

import onnxruntime
import torch

import detkit
from detkit.cli.process import tune_process


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, count in (("weights", None), ("onnx", None), ("images", "+")):
        parser.add_argument(name, nargs=count)
    options = parser.parse_args()
    tune_process()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")  # or it would slow PyTorch's turn
    session = onnxruntime.InferenceSession(options.onnx, settings, providers=["CPUExecutionProvider"])
    threshold = json.loads(session.get_modelmeta().custom_metadata_map["threshold"])
    predictor, theirs, ours = detkit.load(options.weights, ["device=cpu"]), [], []
    for image in map(predictor.pixels, [options.images[0], *options.images]):  # the first turn warms up
        start = time.perf_counter()
        session.run(None, {"image": image})
        middle = time.perf_counter()
        predictor(image, threshold)
        theirs.append(middle - start)
        ours.append(time.perf_counter() - middle)
    ratios = [one / other for one, other in zip(theirs[1:], ours[1:], strict=True)]
    print(f"onnxruntime {median(theirs[1:]):.3f} s, PyTorch {median(ours[1:]):.3f} s an image")
    print(f"onnxruntime takes {median(ratios):.2f}x the time ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
