"""The entry points for a model that is already trained."""

import logging
from collections.abc import Sequence
from pathlib import Path

from detkit.config.layer import Layer
from detkit.config.load import override, read_config
from detkit.config.schema import Config, DataConfig
from detkit.data.annotations import Annotations
from detkit.data.checks.splits import check_split
from detkit.data.inspection import Inspection, validation_file
from detkit.engine.device import choose_device
from detkit.errors import DataError, DetkitError, abridge
from detkit.evaluation.evaluator import Evaluator
from detkit.evaluation.results_file import score_results_file
from detkit.evaluation.scoring import Metrics
from detkit.inference.predictor import Predictor
from detkit.models.detector import Detector
from detkit.weights.build import restore_model
from detkit.weights.file import read_checkpoint

log = logging.getLogger(__name__)


def load(path: str | Path, overrides: Sequence[str] = ()) -> Predictor:
    """A weight file as a function from an image to its Prediction. `overrides` are KEY=VALUE texts."""
    return Predictor(_restore(path, None, overrides, None)[0])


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
    model, settings = _restore(checkpoint, config, overrides, data)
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
    path: str | Path, config: str | Path | None, overrides: Sequence[str], data: str | Path | None
) -> tuple[Detector, Config]:
    checkpoint = read_checkpoint(Path(path).expanduser())
    # The device that trained the model need not exist where it is used.
    layer = Layer(checkpoint.config.model_dump(mode="json", exclude={"device"}))
    settings = override(read_config(config).over(layer) if config else layer, overrides, data)
    return restore_model(checkpoint, settings).to(choose_device(settings.device)), settings


def _read_truth(path: str | Path, inspection: Inspection) -> Annotations:
    if inspection.read("val", validation_file(path)):
        check_split(inspection.written["val"], inspection.findings)
    inspection.accept()
    return inspection.written["val"]
