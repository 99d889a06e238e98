"""Trains on a user's own Dataset of torchvision-style (image, target) pairs.

Its items pass the same checks as label files do: all of them once before the run, and each again
whenever it is fetched.
"""

import hashlib
import logging
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from detkit.config.model import InputConfig
from detkit.data.annotations import Annotations, ImageEntry, UnlabelledClasses
from detkit.data.checks.inspection import Inspection
from detkit.data.copies import perceptual_hash
from detkit.data.formats.common.builder import Builder, Coverage, Entry
from detkit.data.images.decoding import render
from detkit.data.interop.tensor_lists import as_picture, as_sample
from detkit.data.loading.dataset import Source
from detkit.data.pixel_range import PixelFacts, Span
from detkit.errors import DataError, abridge
from detkit.progress import progress_bar
from detkit.structures.category import Category, is_background
from detkit.structures.fields import kind_of
from detkit.structures.instances import Instances, Sample, shared_names
from detkit.structures.keypoints import Skeleton
from detkit.structures.masks import Size

log = logging.getLogger(__name__)
MAX_LABELS = 100_000  # without class names, any label below this is a class


class OwnDatasets:
    """The user's training Dataset and their validation Dataset. One of them may be None.

    `classes` name the labels from 1 on. Without them, the first Dataset's own `classes` do.
    """

    def __init__(self, train: Any, val: Any, classes: Sequence[str] | None) -> None:
        self._datasets = {"train": train, "val": val}
        self._class_names = _class_names(val if train is None else train, classes)
        self._extras: dict[str, dict[str, np.ndarray]] = {}  # by split, once it has been read

    @classmethod
    def to_score(cls, dataset: Any, model_classes: Sequence[Category], ids_are_labels: bool) -> Self:
        """A validation Dataset alone. If it does not name its labels, the model's classes do.

        A label is then a class's id if `ids_are_labels`, and otherwise its position from 1.
        """
        if _own_classes(dataset) is not None:
            return cls(None, dataset, None)

        names = [category.name for category in model_classes]
        names_by_id = {category.id: category.name for category in model_classes}
        labels = [id for id in names_by_id if isinstance(id, int) and 1 <= id < MAX_LABELS]
        if ids_are_labels and len(labels) == len(names):
            names = [names_by_id.get(label, f"class_{label}") for label in range(1, max(labels) + 1)]

        meanings = abridge((f"{label} is {name}" for label, name in enumerate(names, 1)), 10)
        is_plain = list(names_by_id) == list(range(1, len(names) + 1))
        level = logging.INFO if is_plain else logging.WARNING
        log.log(level, "the Dataset has no `classes`, so the model names its labels: %s", meanings)
        return cls(None, dataset, names)

    def read_into(self, inspection: Inspection) -> None:
        """Fetch every item once, and add each Dataset to the inspection as a split."""
        for split, dataset in self._datasets.items():
            if dataset is not None:
                self._extras[split] = _read_dataset(dataset, split, self._class_names, inspection)

    def source(
        self, split: str, annotations: Annotations, classes: Sequence[Category], input: InputConfig, is_scored: bool
    ) -> Source:
        """The Source of the images in `annotations`, which came from the Dataset of `split`."""
        dataset = self._datasets[split]
        return OwnSource(dataset, self._class_names, annotations, classes, input, is_scored, self._extras[split])


class OwnSource:
    """The Source of those items of a user's Dataset that `annotations` lists.

    It fetches and checks an item again each time, so that the dataset's random transforms work.
    `class_names` name the dataset's labels, and `classes` are the model's.
    If the split `is_scored`, each image must come out as it was when its ground truth was read.
    `extras` are the extra fields to keep, each as an empty array [0, ...].
    """

    def __init__(
        self,
        dataset: Any,
        class_names: list[str] | None,
        annotations: Annotations,
        classes: Sequence[Category],
        input: InputConfig,
        is_scored: bool,
        extras: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self._dataset = dataset
        self._class_names = class_names
        self._input = input
        self._is_scored = is_scored
        self._extras = extras or {}
        self._keypoint_count = len(annotations.skeleton.names)

        images = annotations.images
        self.sizes = np.array([image.size for image in images], np.int64)
        self.has_masks = annotations.images_with_masks()
        self._items = np.array([image.id for image in images])  # indices into the dataset
        self._digests = np.array([image.digest for image in images])
        self._unlabelled = UnlabelledClasses(images, [category.name for category in classes])

        # A category's id is the dataset's label, counted from 1.
        categories = annotations.categories.items()
        positions = {category.name: label for label, category in enumerate(classes)}
        self._model_labels = {id: positions.get(name, -1) for id, name in categories}

    def __len__(self) -> int:
        return len(self._items)

    def sample(self, index: int, seed: Sequence[int] = ()) -> Sample:
        """Fetch an item. Without a `seed`, its random transforms are those it was checked with."""
        item = int(self._items[index])
        item_seed = int(np.random.SeedSequence(seed).generate_state(1)[0]) if seed else item
        sample, _ = _fetch_item(self._dataset, item, self._class_names, self._input, item_seed)

        if self._is_scored and _image_digest(sample) != self._digests[index]:
            what = "a validation image differs each time, so it cannot be scored"
            raise DataError(what, sample.name, "give `val` a Dataset without random transforms")
        instances = self._for_model(sample.instances, sample.size)
        return Sample(sample.name, sample.image, instances, self._unlabelled[index])

    def _for_model(self, instances: Instances, size: Size) -> Instances:
        """An item's objects with the model's labels. Those of other classes are left out."""
        category_ids = (instances.labels + 1).tolist()
        labels = np.array([self._model_labels.get(id, -1) for id in category_ids], np.int64)
        masks = np.fromiter((None if mask is None else mask.to_rle(size) for mask in instances.masks), object)

        keypoints = instances.keypoints
        if keypoints.shape[1] != self._keypoint_count:
            keypoints = np.zeros((len(instances), self._keypoint_count, 3), np.float32)

        # An item without objects gets empty fields, so that a batch of only such items has them too.
        given = instances.extras if len(instances) else self._extras
        extras = {name: given[name] for name in self._extras if name in given}
        extras |= {name: extras[name].astype(np.float32) for name in extras if self._extras[name].dtype.kind == "f"}
        return replace(instances, labels=labels, masks=masks, keypoints=keypoints, extras=extras)[labels >= 0]


def _class_names(dataset: object, given: Sequence[str] | None) -> list[str] | None:
    """The names of the labels from 1 on: the given ones, or else the dataset's `classes`."""
    names = _own_classes(dataset) if given is None else given
    if names is None:
        return None

    is_list = isinstance(names, Sequence) and not isinstance(names, str)
    if not is_list or not all(isinstance(name, str) and name for name in names):
        fix = "give a list of names, for the labels from 1 on"
        raise DataError(f"the classes are {names!r}", "classes", fix)

    if names and is_background(names[0]):
        return list(names[1:])
    return list(names)


def _own_classes(dataset: object) -> Any:
    """A Dataset's `classes`, or those of the Datasets that torch has wrapped in it. None without any."""
    names = getattr(dataset, "classes", None)
    if names is not None:
        return names
    if isinstance(dataset, Subset):
        return _own_classes(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        return _shared_classes(dataset.datasets)
    return None


def _shared_classes(parts: Sequence[object]) -> Sequence[str] | None:
    """The classes of the parts that have any. They must agree, or one label would mean two things."""
    named = [part for part in parts if _own_classes(part) is not None]
    lists = [_class_names(part, None) for part in named]
    for other in lists[1:]:
        if other != lists[0]:
            what = f"the parts of a ConcatDataset have different classes: {lists[0]} and {other}"
            fix = "number their labels alike, and name those with `classes`"
            raise DataError(what, "classes", fix)
    return _own_classes(named[0]) if named else None


def _read_dataset(
    dataset: Any, split: str, class_names: list[str] | None, inspection: Inspection
) -> dict[str, np.ndarray]:
    """Add a Dataset to the inspection, and return its extra fields. A bad item adds the finding `bad_target`."""
    where = Path(f"the {'training' if split == 'train' else 'validation'} Dataset (class {type(dataset).__name__})")
    model = inspection.config.model
    # These two keys describe label files. A Dataset's boxes are always corners in pixels.
    data = inspection.config.data.model_copy(update={"box_format": None, "coordinates": None})
    builder = Builder(where, data, inspection.findings, model.keypoint_head is not None)
    for label, name in enumerate(class_names or (), 1):
        builder.add_category(label, name)

    extras_by_item = {}
    for index in progress_bar(f"checking {where}", range(len(dataset)), leave=False):
        try:
            sample, unscaled = _fetch_item(dataset, index, class_names, model.input, seed=index)
            _add_sample(builder, sample, index, class_names, model.keypoint_names)
            builder.images[-1].pixels = PixelFacts(Span.of(unscaled))
            builder.images[-1].perceptual_hash = perceptual_hash(unscaled)
            if len(sample.instances):
                extras = sample.instances.extras
                extras_by_item[sample.name] = {name: values[:0].copy() for name, values in extras.items()}
        except DataError as error:
            example = f"{where}, {error.where}: {error.what}; {error.fix}"
            inspection.findings.add("bad_target", example)

    inspection.fetchers[where] = lambda index: _fetch_item(dataset, index, class_names, model.input, seed=index)[1]
    inspection.class_keys |= builder.class_keys
    inspection.add(split, builder.finish())
    return _shared_extras(extras_by_item, where)


def _shared_extras(by_item: dict[str, dict[str, np.ndarray]], where: Path) -> dict[str, np.ndarray]:
    """The extra fields that every item with objects has, as empty arrays [0, ...].

    It takes all the items to recognise one: an image's `size` [2] looks like a field in an item with two objects.
    """
    fields = {name: values for extras in by_item.values() for name, values in extras.items()}
    for item, extras in by_item.items():
        for name in sorted(fields.keys() - shared_names([fields, extras])):
            log.info("%s: ignoring the targets' %r, which in %s has no matching row for each box", where, name, item)
            del fields[name]
        # One item's weights may be written as whole numbers, and another's as floats.
        fields = {name: kind_of(name).joined([values, extras[name]]) for name, values in fields.items()}
    return fields


def _add_sample(
    builder: Builder, sample: Sample, index: int, class_names: list[str] | None, keypoint_names: tuple[str, ...]
) -> None:
    """Add an item as a label file's reader would: its index is the image's id, its labels are category ids."""
    image = ImageEntry(index, sample.name, sample.size, builder.path, digest=_image_digest(sample))
    builder.add_image(image)
    if sample.unlabelled is not None:
        labels = sample.unlabelled.nonzero()[0] + 1
        builder.coverages[index] = Coverage(absent=None, incomplete=tuple(labels.tolist()))

    instances = sample.instances
    for row, (x0, y0, x1, y1) in enumerate(instances.boxes.tolist()):
        label = int(instances.labels[row]) + 1
        if not class_names:
            builder.add_category(label, f"class_{label}")
        if keypoint_names:
            builder.keypoints.declare(label, Skeleton(keypoint_names))

        box = (x0, y0, x1 - x0, y1 - y0)
        bitmap = instances.masks[row]
        has_mask = bitmap is not None and bitmap.pixels.any()
        mask = bitmap.to_rle(sample.size) if has_mask else ()

        entry = Entry(row, index, label, box, mask, iscrowd=bool(instances.crowd[row]))
        entry.keypoints = instances.keypoints[row].tolist()
        builder.add_object(entry)


def _fetch_item(
    dataset: Any, index: int, class_names: list[str] | None, input: InputConfig, seed: int
) -> tuple[Sample, np.ndarray]:
    """`dataset[index]` as a Sample, with labels counted from 0, and its pixels before they were scaled to 8 bits.

    Raises a DataError if it is bad. `seed` fixes the dataset's own random transforms.
    """
    name = f"item {index}"
    with _seeded_globally(seed):
        item = dataset[index]
        if not isinstance(item, Sequence) or len(item) < 2:
            raise DataError(f"it is a {type(item).__name__}", name, "return (image, target)")

        image, target = item[:2]
        if isinstance(target, Mapping) and set(target) <= {"image_id"}:
            # torchvision's COCO wrapper gives a background image only its id.
            target = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0)}
        num_classes = len(class_names) + 1 if class_names else MAX_LABELS
        picture = as_picture(image, input, name)
        pixels = render(picture, input)
        sample = as_sample(torch.tensor(pixels).permute(2, 0, 1), target, num_classes, name)
    return replace(sample, image=pixels), picture.pixels  # a model with one band must not get RGB


def _image_digest(sample: Sample) -> str:
    """A hash of a sample's pixels, which stands in for the hash of an image file."""
    return hashlib.sha256(sample.image.tobytes()).hexdigest()[:32]


@contextmanager
def _seeded_globally(seed: int) -> Iterator[None]:
    """Seed Python's, NumPy's and torch's global generators, and put their states back afterwards.

    A user's random transforms draw from them. A scored item must come out as it was checked, and a
    training item as it would in a run that was never interrupted.
    """
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state()

    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
