"""Scores exported files in each CPU runtime, and their weights in PyTorch at the same input size.

python -m scripts.score_exports WEIGHTS DATA FILE.onnx...
"""

import argparse
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import detkit
from detkit.api.evaluate import model_and_truth
from detkit.data.loading.dataset import Dataset
from detkit.distributed.world import World
from detkit.evaluation.evaluator import evaluate_predictor
from detkit.inference.predictions import Prediction
from detkit.inference.predictor import Predictor
from detkit.onnx.file import read_onnx
from detkit.onnx.shape import FixedShape
from detkit.onnx.verification import predict_in_pytorch
from detkit.structures.instances import Sample


@dataclass(frozen=True)
class AtOneShape(Predictor):
    """PyTorch, on images that are scaled and padded as for a file of this `shape`."""

    shape: FixedShape | None = None

    def stream(self, samples: Iterable[Sample], threshold: float | None = None) -> Iterator[tuple[Sample, Prediction]]:
        for sample in samples:
            yield sample, predict_in_pytorch(self, self.shape, [sample.image], threshold or 0)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("weights")
    parser.add_argument("data")
    parser.add_argument("files", nargs="+", type=Path)
    options = parser.parse_args()

    model, config, truth = model_and_truth(options.weights, options.data, None, ())
    images = Dataset(truth, (), config.model.input)
    for file in options.files:
        predictors: dict[str, Predictor] = {"PyTorch": AtOneShape(model, 0, shape=read_onnx(file).shape)}
        for runtime in ("onnxruntime", "openvino"):
            predictors[runtime] = detkit.load(file, [f"inference.runtime={runtime}"])

        for name, predictor in predictors.items():
            metrics = evaluate_predictor(predictor, truth, images, World()).metrics
            print(f"{file}, {name}:", ", ".join(f"{kind} AP {figures['AP']:.2f}" for kind, figures in metrics.items()))


if __name__ == "__main__":
    main()
