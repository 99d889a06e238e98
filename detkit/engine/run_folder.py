"""The folder that a run writes to."""

import json
from itertools import count
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from detkit.config.load import dump_config
from detkit.config.schema import Config
from detkit.data.preparation import TrainingData
from detkit.data.write_coco import write_coco
from detkit.errors import RunError
from detkit.evaluation.metrics import Metrics
from detkit.files import atomic_write
from detkit.models.detector import Detector
from detkit.weights.file import Checkpoint, write_checkpoint

RUN_FILES = ("config.yaml", "metrics.jsonl", "metrics.json", "best.safetensors", "last.safetensors")


def choose_folder(out: str | Path | None, name: str) -> Path:
    """`out`, unless a run is already there; without it, the first free one of runs/NAME, runs/NAME-2, ..."""
    if out is None:
        paths = (Path("runs") / (name if number == 1 else f"{name}-{number}") for number in count(1))
        return next(path for path in paths if not path.exists())
    path = Path(out).expanduser()
    if path.is_file():
        raise RunError("the run folder is a file", path, "choose another --out")
    if taken := [file for file in RUN_FILES if (path / file).exists()]:
        raise RunError(f"this would overwrite an earlier run's {taken[-1]}", path, "choose another --out")
    return path


class RunFolder:
    def __init__(self, path: Path, config: Config) -> None:
        self.path, self.config = path, config
        self._write("config.yaml", dump_config(config))
        self._tensorboard = SummaryWriter(str(path))

    def record_data(self, data: TrainingData) -> None:
        """What was decided about the data: the records that were dropped, and the images that were held out."""
        if data.dropped:
            self._write("dropped.txt", "".join(f"{line}\n" for line in data.dropped))
        if data.is_held_out:
            names = [str(image.path.absolute()) if image.path else image.file_name for image in data.truth.images]
            write_coco(data.truth, names, self.path / "held_out.json")

    def log(self, step: int, figures: dict[str, Any], metrics: Metrics) -> None:
        """One row of metrics.jsonl, and the same to TensorBoard. Scores get keys like `bbox/AP`."""
        scores = {f"{kind}/{name}": value for kind, row in metrics.items() for name, value in row.items()}
        scores = {name: value for name, value in scores.items() if not name.endswith("/per_class")}
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **figures, **scores}) + "\n")
        for name, value in ({f"train/{name}": value for name, value in figures.items()} | scores).items():
            if value is not None:
                self._tensorboard.add_scalar(name, value, step)

    def save_last(self, model: Detector) -> None:
        self._save(model, "last")

    def save_best(self, model: Detector, metrics: Metrics) -> None:
        self._save(model, "best")
        self._write("metrics.json", json.dumps(metrics, indent=2, ensure_ascii=False) + "\n")

    def close(self) -> None:
        self._tensorboard.close()

    def _save(self, model: Detector, name: str) -> None:
        checkpoint = Checkpoint(model.state_dict(), self.config, model.classes)
        write_checkpoint(checkpoint, self.path / f"{name}.safetensors")

    def _write(self, name: str, text: str) -> None:
        with atomic_write(self.path / name) as temporary:
            temporary.write_text(text, encoding="utf-8", errors="backslashreplace")
