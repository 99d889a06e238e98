"""The entry points for a model that is already trained."""

import logging
from collections.abc import Sequence
from pathlib import Path

from detkit.config.layer import Layer
from detkit.config.load import gather, validate
from detkit.config.schema import Config, DataConfig
from detkit.data.annotations import Annotations
from detkit.data.checks.splits import check_split
from detkit.data.inspection import Inspection, validation_file
from detkit.engine.device import choose_device
from detkit.errors import DataError, DetkitError, WeightsError, abridge
from detkit.evaluation.evaluator import Evaluator
from detkit.evaluation.metrics import Metrics
from detkit.evaluation.results_file import score_results_file
from detkit.inference.predictor import Predictor
from detkit.models.detector import Detector
from detkit.weights.build import open_weights, restore_model
from detkit.weights.file import Checkpoint, write_checkpoint

log = logging.getLogger(__name__)


def load(path: str | Path, overrides: Sequence[str] = ()) -> Predictor:
    """Weights as a function from an image to its Prediction. `overrides` are KEY=VALUE texts."""
    model, settings = _restore(path, overrides)
    return Predictor(model.to(choose_device(settings.device)))


def import_weights(
    source: str | Path,
    out: str | Path,
    classes: Sequence[str] | str | Path | None = None,
    overrides: Sequence[str] = (),
) -> Path:
    """Write another framework's weights as a detkit weight file, as `detkit import` does."""
    out = Path(out).expanduser()
    if out.suffix != ".safetensors" or out.exists():
        what = "this would overwrite a file" if out.exists() else "a weight file's name ends in .safetensors"
        raise WeightsError(what, out, "choose another --out")
    model, settings = _restore(source, overrides, class_names=str(classes) if isinstance(classes, Path) else classes)
    write_checkpoint(Checkpoint(model.state_dict(), settings, model.classes), out)
    return out


def evaluate(
    checkpoint: str | Path | None = None,
    data: str | Path | None = None,
    *,
    config: str | Path | None = None,
    overrides: Sequence[str] = (),
    detections: str | Path | None = None,
) -> Metrics:
    """Score a weight file, or else a results file, as `detkit eval --json` does."""
    if detections and data and not (checkpoint or config or overrides):
        truth = _read_truth(data, Inspection(DataConfig(), labels_only=True))
        return score_results_file(Path(detections).expanduser(), truth)
    if detections or not checkpoint:
        raise DetkitError("it is not clear what to score", fix="give a checkpoint, or just detections and data")
    model, settings = _restore(checkpoint, overrides, config, data)
    model.to(choose_device(settings.device))
    source = settings.data.val or settings.data.train
    if source is None:
        raise DataError("the weights name no dataset to score", checkpoint, "give --data")
    truth = _read_truth(source, Inspection(settings.data, settings.model.input.white_level))
    log.info("scoring %d images of %s", len(truth.images), truth.path)
    evaluator = Evaluator(model, truth, settings.data.workers)
    known = {category.name for category in model.classes}
    if unknown := [category.name for category in truth.classes() if category.name not in known]:
        log.warning("the model does not know these classes, which score 0: %s", abridge(unknown))
    return evaluator()


def _restore(
    path: str | Path,
    overrides: Sequence[str],
    config: str | Path | None = None,
    data: str | Path | None = None,
    class_names: object = None,
) -> tuple[Detector, Config]:
    """The model on the CPU, and its settings."""
    chosen = gather(config, overrides, data)
    # A config file's class names are those of the weights that its run started from, not of these.
    checkpoint = open_weights(str(path), class_names or gather(None, overrides).get("model.weights_classes"))
    # The device that trained the model need not exist where it is used.
    own = checkpoint.config.model_dump(mode="json", exclude={"device", "ops"})
    settings = validate(chosen.over(Layer.of(own, f"the weights {path}")))
    return restore_model(checkpoint, settings, str(path)), settings


def _read_truth(path: str | Path, inspection: Inspection) -> Annotations:
    if inspection.read("val", validation_file(path)):
        check_split(inspection.written["val"], inspection.findings)
    inspection.accept()
    return inspection.written["val"]
