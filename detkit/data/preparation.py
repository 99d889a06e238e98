"""From a config, or from the user's own Datasets, to checked splits that are ready to load."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from detkit.config.resolver import with_skeleton
from detkit.config.schema import Config
from detkit.data.annotations import Annotations, Fingerprint, is_partial, labelled_only_for
from detkit.data.checks.inspection import Inspection
from detkit.data.checks.pixels import check_pixels
from detkit.data.discovery.sources import DatasetLabels, named_split, training_labels, validation_labels
from detkit.data.findings import Findings
from detkit.data.folds import assign_folds
from detkit.data.holdout import choose_held_out
from detkit.data.interop.own_dataset import OwnDatasets
from detkit.data.leaks import check_leaks, leaks_described, without_learnt_images
from detkit.data.loading.dataset import Dataset, Joined, Source
from detkit.data.loading.sampler import LEAST_LABELLED_SHARE, TrainingSampler, repeat_factors
from detkit.data.merge import merge, with_trained_classes
from detkit.data.mirrors import stated_pairs
from detkit.data.seen import NOTHING_SEEN, SeenImages
from detkit.errors import DataError, abridge, suggest
from detkit.structures.category import Category
from detkit.structures.keypoints import Skeleton

log = logging.getLogger(__name__)
STAND_IN_IMAGES = 32  # of the training images, for a run without a validation split


@dataclass(frozen=True)
class Splits:
    """The checked labels of a training run.

    Without a validation split, `val` and `truth` hold some of the training images, on which the
    score threshold is chosen.
    """

    train: Annotations  # repaired
    val: Annotations  # repaired, for the validation loss
    truth: Annotations  # the validation split as written: the ground truth for AP
    classes: list[Category]  # the model's; a label is a position in this list
    has_val: bool
    is_held_out: bool  # detkit took the validation split out of the training data
    dropped: list[str]  # the bad records that were left out
    fingerprints: dict[str, Fingerprint]  # by split
    seen: SeenImages  # for the weights to keep
    leaks: dict[str, str]  # for the report: what was done about images in two splits
    pooled: Annotations | None = None  # with `train.folds`: all images as written, which the folds score together
    taught: Annotations | None = None  # the unlabelled images, with a teacher's labels

    def completed(self, config: Config) -> Config:
        """`config` with the keypoints' names and flip pairs from the data, which the weights must keep."""
        if config.model.keypoint_head is None:
            return config
        skeleton = self.train.skeleton
        pairs = stated_pairs(config.augment.swap_keypoints, skeleton.mirrors)
        augment = config.augment.model_copy(update={"swap_keypoints": tuple(pairs)})
        return with_skeleton(config.model_copy(update={"augment": augment}), skeleton)

    def sampler(self, config: Config) -> TrainingSampler:
        """The sampler that picks each step's training images: positions in `train`, and then in `taught`."""
        sizes, repeats = _sizes_and_repeats(self.train, config)
        if self.taught:
            taught_sizes, taught_repeats = _sizes_and_repeats(self.taught, config)
            share = repeats.sum() / taught_repeats.sum() * (1 - LEAST_LABELLED_SHARE) / LEAST_LABELLED_SHARE
            sizes, repeats = np.r_[sizes, taught_sizes], np.r_[repeats / min(share, 1), taught_repeats]
        is_plain = not (self.taught or config.data.repeat_threshold or config.model.input.tiles)
        return TrainingSampler(sizes, config.train.batch_size, config.train.seed, None if is_plain else repeats)

    def epoch_steps(self, config: Config) -> int:
        """The steps of an epoch. Unlabelled images do not make it longer, since there may be any number."""
        return replace(self, taught=None).sampler(config).epoch_steps


def _sizes_and_repeats(split: Annotations, config: Config) -> tuple[np.ndarray, np.ndarray]:
    """The images' heights and widths [N, 2], and how often each comes in an epoch [N]."""
    sizes = np.array([image.size for image in split.images])
    is_object = ~split.objects.crowd
    images, labels = split.objects.image, split.labels(list(split.first_ids()))
    repeats = repeat_factors(images[is_object], labels[is_object], len(sizes), config.data.repeat_threshold)
    if tiles := config.model.input.tiles:  # an epoch has as many crops of an image as would cover it
        repeats = (sizes * tiles.scale / tiles.size).clip(min=1).prod(1) * repeats
    return sizes, repeats


@dataclass(frozen=True)
class TrainingData:
    """A run's checked labels, with the sources that load its training and validation samples."""

    splits: Splits
    train: Source
    val: Source

    @classmethod
    def of(cls, splits: Splits, config: Config, own: OwnDatasets | None = None) -> TrainingData:
        """Load from the image files, or from `own` if the splits were read from that."""
        classes = splits.classes
        input = config.model.input
        train: Source
        val: Source
        if own is None:
            train, val = Dataset(splits.train, classes, input), Dataset(splits.val, classes, input)
        else:
            val_origin = "val" if splits.has_val and not splits.is_held_out else "train"
            train = own.source("train", splits.train, classes, input, is_scored=False)
            val = own.source(val_origin, splits.val, classes, input, is_scored=splits.has_val)
        if splits.taught:
            train = Joined(train, Dataset(splits.taught, classes, input))
        return cls(splits, train, val)


def check_training_data(config: Config, own: OwnDatasets | None = None) -> Splits:
    """Read and check a run's data in one go. Raises a DataError that lists every error in it."""
    inspection = read_training_data(config, own)
    return accept_training_data(inspection, config)


def read_training_data(config: Config, own: OwnDatasets | None = None) -> Inspection:
    """Read a run's splits and check each on its own: the first half of `check_training_data`.

    It uses only the settings that say how to read the data, so the recipe can choose the others
    from its result.
    """
    inspection = Inspection(config, as_a_run=True)
    if own is None:
        labels = training_labels(config, inspection.findings)
        inspection.read(labels.only(["train", "val"]))
        inspection.unread_test = labels.splits.get("test", [])
        inspection.log_sources()
    else:
        own.read_into(inspection)
    return inspection


def accept_training_data(
    inspection: Inspection, config: Config, trained: Sequence[Category] = (), seen: SeenImages = NOTHING_SEEN
) -> Splits:
    """Check the splits against the final config: the second half of `check_training_data`.

    If there is no validation split, it first holds one out. The model's classes are those with
    training objects, and with `model.keep_weights_classes` also the `trained` ones of its weights.
    The images that those weights have `seen` in training are not scored.
    """
    inspection.config = config
    _separate_splits(inspection, seen)
    classes, kept = _classes_to_learn(inspection, trained, config)
    inspection.compare(kept)
    inspection.accept()
    pooled = inspection.written["train"] if config.train.folds else None
    if config.train.folds:  # only now, so that every fold's model has all the classes
        folds = assign_folds(inspection.repaired["train"], config.train.folds, config.data, inspection.pixels)
        if config.train.fold:
            _move_to_val(inspection, folds == config.train.fold)

    train = inspection.repaired["train"]
    if config.model.mask_head and not train.has_masks():
        fix = "use a faster_rcnn config, or set model.mask_head=null"
        raise DataError("the model has a mask head, but no object has a mask", train.path, fix)
    if config.augment.copy_paste and not train.has_masks():
        fix = "set augment.copy_paste=0; augment.mosaic mixes images without masks"
        raise DataError("augment.copy_paste cuts objects out by their masks, but no object has one", train.path, fix)

    skeleton = _skeleton_to_learn(train, config)
    train = train.with_skeleton(skeleton)
    val = inspection.repaired.get("val")
    if val is not None:
        val = val.with_skeleton(skeleton)
    _log_counts(train, val)
    if val is None and not config.train.folds:
        log.warning("there is no validation split (data.val), so nothing is scored and the last weights are best")

    if kept:
        log.warning(
            "these classes are kept from the weights, and not trained as background: %s. "
            "They fade without examples, so add some of their data to data.train if you have it",
            abridge(kept, 10),
        )
        train = _unlabelled_for(train, kept)
    truth = inspection.written.get("val")
    if val is not None and truth is not None and is_partial(train):
        # If the training split is not labelled for a class, neither is a validation split that lacks it.
        val = _unlabelled_for(val, kept)
        truth = _unlabelled_for(truth, kept) if kept else truth

    drawn = np.random.default_rng(0).permutation(len(train.images))
    stand_in = train.with_images(drawn < STAND_IN_IMAGES)
    return Splits(
        train=train,
        val=stand_in if val is None else val,
        truth=stand_in if truth is None else truth,
        classes=classes,
        has_val=val is not None,
        is_held_out=val is not None and val.is_held_out,
        dropped=inspection.findings.dropped,
        fingerprints={name: Fingerprint.of(split) for name, split in inspection.repaired.items()},
        seen=seen.after(train, val),
        leaks=leaks_described(inspection.findings),
        pooled=_unlabelled_for(pooled, kept) if pooled and kept else pooled,
    )


def read_truth(config: Config, labels_only: bool = False, split: str = "val", is_trained: bool = False) -> Annotations:
    """Read and check the ground truth of a `split`, as it is written.

    With `labels_only` the images need not exist. `is_trained` says that the model was trained on this dataset.
    """
    inspection = Inspection(config, labels_only, finds_images=True)
    if split == "val":
        files = validation_labels(config.data.val or config.data.train, config, inspection.findings)
    else:
        files = named_split(split, config, inspection.findings)

    inspection.read(DatasetLabels({"val": files}))
    return accept_truth(inspection, "val", is_trained)


def read_own_truth(config: Config, own: OwnDatasets) -> Annotations:
    """As `read_truth`, from the user's validation Dataset."""
    inspection = Inspection(config)
    own.read_into(inspection)
    return accept_truth(inspection, "val", is_trained=False)


def accept_truth(inspection: Inspection, split: str, is_trained: bool) -> Annotations:
    """Check what was read against the settings of the model to score, raise any errors, and return the `split`."""
    inspection.check_cap()
    check_pixels(inspection.written.values(), inspection.config.model.input, inspection.findings, is_trained)
    inspection.accept()
    return inspection.written[split]


def _separate_splits(inspection: Inspection, seen: SeenImages) -> None:
    """Make sure that no image is both learnt from and scored, and hold out a validation split if there is none."""
    if inspection.config.data.allow_leaks:
        seen = NOTHING_SEEN
    if inspection.config.train.folds and "val" in inspection.repaired and not inspection.findings.errors():
        log.info("the folds are made of the training and the validation images together")
        for splits in (inspection.written, inspection.repaired):
            splits["train"] = merge([splits["train"], splits.pop("val")])
    if val := inspection.repaired.get("val"):
        is_learnt = seen.were_learnt(val)
        inspection.repaired["val"] = without_learnt_images(val, is_learnt, inspection.findings)
        inspection.written["val"] = without_learnt_images(inspection.written["val"], is_learnt, Findings())

    if is_kept := check_leaks(inspection):
        for splits in (inspection.written, inspection.repaired):
            splits["train"] = splits["train"].with_images(is_kept)
    if "val" not in inspection.written and not inspection.config.train.folds and not inspection.findings.errors():
        _hold_out(inspection, seen)


def _hold_out(inspection: Inspection, seen: SeenImages) -> None:
    """Move some training images into a new validation split, if any can be spared."""
    data = inspection.config.data
    held_out = choose_held_out(inspection.repaired["train"], data, inspection.findings, inspection.pixels, seen)
    if not held_out.any():
        if data.val_fraction:
            log.info("no image can be held out: each is a class's last, related to the rest, or already learnt")
        return

    _move_to_val(inspection, held_out)
    log.info(
        "there is no validation split, so %d of %d images are held out (%s)",
        held_out.sum(),
        len(held_out),
        f"data.val_fraction={data.val_fraction:g}, data.split_seed={data.split_seed}",
    )


def _move_to_val(inspection: Inspection, held_out: np.ndarray) -> None:
    for splits in (inspection.written, inspection.repaired):
        whole = splits["train"]
        splits["train"] = whole.with_images(~held_out)
        splits["val"] = replace(whole.with_images(held_out), is_held_out=True)


def _classes_to_learn(
    inspection: Inspection, trained: Sequence[Category], config: Config
) -> tuple[list[Category], list[str]]:
    """The model's classes, and the names of those among them that only its weights have."""
    train = inspection.repaired.get("train")
    in_data = [] if train is None else train.classes()  # None: it has errors, which are yet to be raised
    if not config.model.keep_weights_classes:
        return in_data, []

    classes = with_trained_classes(in_data, trained)
    learnt = set(in_data)
    return classes, [category.name for category in classes if category not in learnt]


def _unlabelled_for(split: Annotations, kept: Sequence[str]) -> Annotations:
    """A split that is labelled only for the classes that it lists, less the `kept` ones without objects."""
    lacking = set(kept) - {category.name for category in split.classes()}
    return labelled_only_for(split, set(split.categories.values()) - lacking)


def _skeleton_to_learn(train: Annotations, config: Config) -> Skeleton:
    """The keypoints that the keypoint head names, or else all that the data has."""
    head = config.model.keypoint_head
    if head is None:
        return Skeleton()

    if not train.has_keypoints():
        what = "the model has a keypoint head, but no object has a keypoint"
        fix = "give COCO labels with `keypoints` or YOLO labels with `kpt_shape`, or set model.keypoint_head=null"
        raise DataError(what, train.path, fix)

    known = train.skeleton.names
    for name in (*head.names, *head.sigmas):
        if name not in known:
            what = f"the training data has no keypoint {name!r}"
            raise DataError(what, "model.keypoint_head", suggest(name, known))

    skeleton = train.skeleton.only(head.names or known)
    return skeleton._replace(edges=head.skeleton or skeleton.edges)


def _log_counts(train: Annotations, val: Annotations | None) -> None:
    log.info(
        "data: %d training images with %d objects, %d validation images",
        len(train.images),
        len(train.objects),
        0 if val is None else len(val.images),
    )
    names = [category.name for category in train.classes()]
    log.info("classes (%d): %s", len(names), abridge(names, 10))
