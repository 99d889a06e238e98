"""`detkit.evaluate`: the COCO AP of a trained model, or of a results file."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detkit.api.load import onnx_backend, open_onnx
from detkit.api.threshold import stored_threshold
from detkit.api.truth import truth_in_files, without_learnt
from detkit.config.data import DataConfig
from detkit.config.resolver import ConfigResolver, DataPaths, load_config
from detkit.config.schema import Config
from detkit.config.source import read_overrides
from detkit.data.annotations import Annotations
from detkit.data.images.decoding import read_image
from detkit.data.images.naming import SPLIT_WORDS, split_of
from detkit.data.interop.own_dataset import OwnDatasets, OwnSource
from detkit.data.loading.dataset import Dataset, Source
from detkit.data.merge import spelt_as
from detkit.data.preparation import read_own_truth, read_truth
from detkit.data.seen import SeenImages
from detkit.distributed.launch import join_world
from detkit.distributed.world import World
from detkit.engine.device import describe_device, move_to_device, warn_of_unseen_gpu
from detkit.engine.writers import read_rows
from detkit.errors import DetkitError, abridge, suggest
from detkit.evaluation.evaluation import Evaluation
from detkit.evaluation.evaluator import Evaluator, SplitEvaluator, growth_for
from detkit.evaluation.metrics import COUNTS, Metrics
from detkit.evaluation.results_file import score_results_file
from detkit.inference.predictor import assemble
from detkit.inference.tta import TTASettings
from detkit.models.crowds import Growth
from detkit.models.detector import Detector, DetectorLike
from detkit.ops.cpu.openmp import sharing_the_cores
from detkit.outputs import Output, job_name
from detkit.public import DatasetLike, is_dataset, public
from detkit.report.model_page import write_model_page
from detkit.report.page import check_destination
from detkit.weights.build import model_file, open_weights, restore
from detkit.weights.file import write_checkpoint
from detkit.weights.sources import is_onnx

log = logging.getLogger(__name__)


class _Scored(NamedTuple):
    evaluation: Evaluation
    truth: Annotations
    config: Config
    custom_images: Source | None = None  # of a user's Dataset, whose images have no files
    # The threshold that `predict` would use, and the number of images that it was chosen on.
    threshold: tuple[float, int | None] | None = None


@public
def evaluate(
    checkpoint: str | Path | None = None,
    data: DataPaths | DatasetLike = None,
    *,
    config: str | Path | None = None,
    overrides: Sequence[str] = (),
    detections: str | Path | None = None,
    report: str | Path | None = None,
    split: str | None = None,
    save: str | Path | None = None,
) -> Metrics:
    """Score a weight file, an .onnx file, or a COCO results file of `detections`, as `detkit eval` does.

    `data` is an annotation file, a folder for its validation split, or a Dataset as in `train`; by
    default it is the one that the model was trained with. `split` chooses "train" or "test" of a
    folder instead. `report` is an HTML page to write. `save` is a .safetensors file to write: a copy of
    the weights with the threshold that suits this data, and the model and inference settings of this call.
    Returns COCO's metrics by kind, such as `result["bbox"]["AP50"]`, and the errors of the `counts`.
    """
    split = split_named(split, data) if split else "val"
    page = Path(report).expanduser() if report else None
    if page:
        check_destination(page)
    copy = _claim_copy(checkpoint, save) if save else None

    with join_world() as world:
        if checkpoint and not detections:
            score = _score_onnx if is_onnx(checkpoint) else _score_model
            scored = score(checkpoint, data, config, overrides, split, world)
        elif detections and (is_dataset(data) or data) and not checkpoint:
            scored = _score_results(detections, data, config, overrides, split)
        else:
            fix = "give a checkpoint, or just detections and data"
            raise DetkitError("it is not clear what to score", fix=fix)
        if scored.threshold and not copy and world.is_main:  # the best one for this data would flatter the counts
            scored = scored._replace(evaluation=scored.evaluation.counted_at(*scored.threshold))
        metrics = world.from_main(lambda: scored.evaluation.metrics)
        if page and world.is_main:
            _write_report(page, scored, checkpoint, detections)
        if checkpoint and world.is_main:
            scored.evaluation.warn_of_hidden_classes()
            if copy:
                _write_copy(checkpoint, overrides, scored, *copy)
    return metrics


def _claim_copy(checkpoint: str | Path | None, save: str | Path) -> tuple[Path, Output]:
    """Only an earlier copy of the same weights may be replaced."""
    if not checkpoint or is_onnx(checkpoint):
        fix = "give a .safetensors file as --checkpoint, or leave it out"
        raise DetkitError("only a weight file can be saved with another threshold", "--save", fix)
    path = model_file(save, ".safetensors", flag="--save")
    output = Output(path.parent, job_name("eval", checkpoint), flag="--save")
    output.claim([path])
    return path, output


def _write_copy(checkpoint: str | Path, overrides: Sequence[str], scored: _Scored, path: Path, output: Output) -> None:
    """It keeps the `data` of its training, by which its held-out images are found."""
    evaluation = scored.evaluation
    if evaluation.threshold is None:
        what = "no detection is right, so there is no threshold to save"
        raise DetkitError(what, scored.truth.path, "score data that the model was trained for")

    weights = open_weights(str(checkpoint), read_overrides(overrides).get("model.weights_classes"))
    sections = {name: getattr(scored.config, name) for name in ("model", "augment", "inference")}
    copy = replace(
        weights,
        config=weights.config.model_copy(update=sections),
        metrics=evaluation.metrics,
        threshold=evaluation.threshold,
        mask_quality=evaluation.mask_quality,
    )
    write_checkpoint(copy, path, output.atomic_write)
    log.info("saved the weights with the threshold %.3g as %s", evaluation.threshold, path)


def split_named(name: str, data: DataPaths | DatasetLike) -> str:
    """The split that a user means by `name`, such as "val" for `valid`."""
    if is_dataset(data):
        raise DetkitError("a Dataset has no splits to choose from", "`split`", "leave it out")
    split = split_of(name)
    if split is None:
        raise DetkitError(f"{name!r} is not the name of a split", "--split", suggest(name, SPLIT_WORDS))
    return split


def _score_model(
    checkpoint: str | Path,
    data: DataPaths | DatasetLike,
    config: str | Path | None,
    overrides: Sequence[str],
    split: str,
    world: World,
) -> _Scored:
    """Rank 0 reads the weights and the labels, and all ranks share the images."""
    model, settings, truth, threshold = world.from_main(
        lambda: model_and_truth(checkpoint, data, config, overrides, split)
    )
    custom_images = _custom_images(data, truth, settings)
    world.begin("the evaluation")
    if world.is_main:
        warn_of_unseen_gpu(settings.device)
    move_to_device(model, settings.device, world)
    images = custom_images or Dataset(truth, (), settings.model.input)
    with sharing_the_cores(model.device):
        growth = Growth.unless_stated(ConfigResolver.of(config, overrides).merged())
        evaluator = Evaluator(model, truth, images, settings, world, growth=growth)
        log.info("detecting on %s in %s", describe_device(model.device), evaluator.settings.precision)
        return _Scored(evaluator(), truth, settings, custom_images, threshold)


def _score_onnx(
    path: str | Path,
    data: DataPaths | DatasetLike,
    config: str | Path | None,
    overrides: Sequence[str],
    split: str,
    world: World,
) -> _Scored:
    """Every rank reads the file, and rank 0 the labels."""
    model, settings, trained_on = open_onnx(path, overrides, config, () if is_dataset(data) else data)
    truth = world.from_main(lambda: _truth_for(model, path, data, settings, trained_on, model.seen, split))
    custom_images = _custom_images(data, truth, settings)
    world.begin("the evaluation")
    images = custom_images or Dataset(truth, (), settings.model.input)
    growth = growth_for(truth, model, Growth.unless_stated(ConfigResolver.of(config, overrides).merged()))
    detector = assemble(onnx_backend(model, settings, growth, world), TTASettings.of(settings, model.classes))
    evaluator = SplitEvaluator(detector, truth, images, world)
    return _Scored(evaluator(), truth, settings, custom_images, (model.threshold, model.seen.scored_images or None))


def _score_results(
    detections: str | Path,
    data: DataPaths | DatasetLike,
    config: str | Path | None,
    overrides: Sequence[str],
    split: str,
) -> _Scored:
    if is_dataset(data):
        settings = load_config(config, overrides, ())
        truth = read_own_truth(settings, OwnDatasets(None, data, None))
    else:
        settings = load_config(config, overrides, data)
        truth = read_truth(settings, labels_only=True, split=split)
    evaluation = score_results_file(Path(detections).expanduser(), truth, settings)
    return _Scored(evaluation, truth, settings, _custom_images(data, truth, settings))


def model_and_truth(
    checkpoint: str | Path,
    data: DataPaths | DatasetLike,
    config: str | Path | None,
    overrides: Sequence[str],
    split: str = "val",
) -> tuple[Detector, Config, Annotations, tuple[float, int | None]]:
    """Open trained weights, and read the labels to score them on. The last is as `_Scored.threshold`."""
    model, settings, weights = restore(checkpoint, overrides, config, () if is_dataset(data) else data)
    truth = _truth_for(model, checkpoint, data, settings, weights.config.data, weights.seen, split)
    images = weights.metrics.get(COUNTS, {}).get("threshold_images") or weights.seen.scored_images or None
    return model, settings, truth, (stored_threshold(weights, settings), images)


def _truth_for(
    model: DetectorLike,
    checkpoint: str | Path,
    data: DataPaths | DatasetLike,
    settings: Config,
    trained_on: DataConfig,
    seen: SeenImages,
    split: str,
) -> Annotations:
    if is_dataset(data):
        # Without label files, a model's ids are the labels of the Dataset that it learnt from.
        own = OwnDatasets.to_score(data, model.classes, ids_are_labels=not trained_on.train)
        truth = without_learnt(read_own_truth(settings, own), settings, seen)
    else:
        truth = truth_in_files(checkpoint, settings, trained_on, seen, split)
    truth = spelt_as(truth, model.classes)
    log.info("scoring %d images of %s", len(truth.images), truth.path)

    known = {category.name for category in model.classes}
    unknown = [category.name for category in truth.classes() if category.name not in known]
    if unknown:
        log.warning("the model does not know these classes, which score 0: %s", abridge(unknown))
    return truth


def _custom_images(data: DataPaths | DatasetLike, truth: Annotations, settings: Config) -> Source | None:
    """The images of `data`, if it is a Dataset. Its labels were checked as `truth` was read."""
    if not is_dataset(data):
        return None
    return OwnSource(data, None, truth, (), settings.model.input, is_scored=True)


def _write_report(page: Path, scored: _Scored, checkpoint: str | Path | None, detections: str | Path | None) -> None:
    """With the training curves, if the weights are still in their run's folder."""
    if checkpoint:
        facts = {"Weights": str(checkpoint)}
        rows = read_rows(Path(checkpoint).expanduser().parent / "metrics.jsonl")
    else:
        facts = {"Detections": str(detections)}
        rows = []
    facts["Scored on"] = scored.truth.describe()

    def pixels(index: int) -> np.ndarray:
        if scored.custom_images:
            return scored.custom_images.sample(index).image
        path = scored.truth.images[index].path
        return read_image(path or Path(), scored.config.model.input)

    write_model_page(page, facts, rows, scored.evaluation, pixels, scored.config.data.train + scored.config.data.val)
