"""The entry points for a model that is already trained."""

import logging
from collections.abc import Sequence
from pathlib import Path

from detkit.config.layer import Layer
from detkit.config.load import gather, load_config, validate
from detkit.config.schema import Config, DataConfig
from detkit.data.annotations import Annotations
from detkit.data.dataset import Dataset
from detkit.data.inspection import CHECK_CONFIG
from detkit.data.preparation import read_truth
from detkit.distributed.launch import join_world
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
CLASS_RULES = ("keep_classes", "drop_classes", "rename_classes", "default_class")


def load(path: str | Path, overrides: Sequence[str] = ()) -> Predictor:
    """Weights as a function from an image to its Prediction. `overrides` are KEY=VALUE texts."""
    model, settings, _ = _restore(path, overrides)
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
    model, settings, _ = _restore(source, overrides, class_names=str(classes) if isinstance(classes, Path) else classes)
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
    if detections and data and not checkpoint:
        settings = load_config(config or CHECK_CONFIG, overrides, data)
        truth = read_truth(settings, labels_only=True)
        return score_results_file(Path(detections).expanduser(), truth, settings.model.box_head.max_detections)
    if detections or not checkpoint:
        raise DetkitError("it is not clear what to score", fix="give a checkpoint, or just detections and data")
    with join_world() as world:
        model, settings, truth = world.from_leader(lambda: _what_to_score(checkpoint, data, config, overrides))
        world.phase = "the evaluation"
        model.to(choose_device(settings.device, world))
        images = Dataset(truth, (), settings.model.input)
        return Evaluator(model, truth, images, settings, world, with_losses=False)().metrics


def _what_to_score(
    checkpoint: str | Path, data: str | Path | None, config: str | Path | None, overrides: Sequence[str]
) -> tuple[Detector, Config, Annotations]:
    model, settings, trained_on = _restore(checkpoint, overrides, config, data)
    if not settings.data.val and not settings.data.train:
        raise DataError("the weights name no dataset to score", checkpoint, "give --data")
    # A file that is named is scored whole. A folder means its validation split, also one that the run held out.
    is_a_named_file = data is not None and Path(data).is_file()
    was_split = _same_dataset(settings.data, trained_on) and not trained_on.val and not is_a_named_file
    truth = read_truth(settings, was_trained_on=was_split)
    log.info("scoring %d images of %s", len(truth.images), truth.path)
    known = {category.name for category in model.classes}
    if unknown := [category.name for category in truth.classes() if category.name not in known]:
        log.warning("the model does not know these classes, which score 0: %s", abridge(unknown))
    return model, settings, truth


def _restore(
    path: str | Path,
    overrides: Sequence[str],
    config: str | Path | None = None,
    data: str | Path | None = None,
    class_names: object = None,
) -> tuple[Detector, Config, DataConfig]:
    """The model on the CPU, its settings, and the data that it was trained on."""
    chosen = gather(config, overrides, data)
    # A config file's class names are those of the weights that its run started from, not of these.
    checkpoint = open_weights(str(path), class_names or gather(None, overrides).get("model.weights_classes"))
    # The device that trained the model need not exist where it is used.
    own = checkpoint.config.model_dump(mode="json", exclude={"device", "ops"})
    settings = validate(chosen.over(Layer.of(own, f"the weights {path}")))
    if not _same_dataset(settings.data, checkpoint.config.data):
        # The class rules belong to the model. The other data settings were for its own files, such as their boxes.
        own["data"] = {key: own["data"][key] for key in CLASS_RULES}
        settings = validate(chosen.over(Layer(own)))
    return restore_model(checkpoint, settings, str(path)), settings, checkpoint.config.data


def _same_dataset(this: DataConfig, that: DataConfig) -> bool:
    these, those = ([Path(path).expanduser().resolve() for path in config.train] for config in (this, that))
    return these == those
