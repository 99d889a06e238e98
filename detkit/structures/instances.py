"""One image and its ground-truth objects, as numpy arrays: what datasets and transforms work on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from detkit.errors import DataError
from detkit.structures.fields import Affine, kind_of
from detkit.structures.masks import Window

# The weights of red, green and blue in an image's gray, by ITU-R BT.601, as in Pillow and OpenCV.
LUMA_WEIGHTS = (0.299, 0.587, 0.114)


@dataclass(frozen=True, eq=False)
class Instances:
    """The N ground-truth objects of one image.

    `instances[index]` filters every field at once, so boxes, labels and masks cannot fall out of
    step. The index is a bool array [N], an array of positions, or a slice. Likewise `moved`,
    `cropped` and `covered` change every field, each as `fields.py` says.
    """

    boxes: np.ndarray  # float32 [N, 4]: x0, y0, x1, y1
    labels: np.ndarray  # int64 [N], 0..K-1
    crowd: np.ndarray  # bool [N]: a region to ignore, not an object to learn
    masks: np.ndarray  # object [N]: None, or a Mask in the dataset and a Bitmap after resizing
    ids: np.ndarray  # object [N]: the annotations' own ids, for messages
    keypoints: np.ndarray  # float32 [N, P, 3]; P is 0 without keypoints
    # Any further fields by name, each [N, ...], such as the other keys of a custom Dataset's target
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        fields = [*self._standard_fields().items(), *self.extras.items()]
        if len({len(values) for _, values in fields}) > 1:
            lengths = ", ".join(f"{len(values)} {name}" for name, values in fields)
            raise DataError(
                f"an image's fields have different lengths: {lengths}",
                fix="keep or drop an object in every field at once, by indexing the Instances",
            )

    @classmethod
    def of(
        cls,
        boxes: Iterable[object] = (),
        labels: Iterable[int] = (),
        crowd: Iterable[bool] = (),
        masks: Iterable[object] = (),
        ids: Iterable[object] = (),
        keypoints: np.ndarray | None = None,
        extras: Mapping[str, np.ndarray] | None = None,
    ) -> Instances:
        """Instances from plain sequences with one item for each object. `of()` has no objects."""
        box_array = np.array(list(boxes), dtype=np.float32).reshape(-1, 4)
        if keypoints is None:
            keypoints = np.zeros((len(box_array), 0, 3))
        return cls(
            boxes=box_array,
            labels=np.fromiter(labels, dtype=np.int64),
            crowd=np.fromiter(crowd, dtype=bool),
            masks=np.fromiter(masks, dtype=object),
            ids=np.fromiter(ids, dtype=object),
            keypoints=keypoints.astype(np.float32),
            extras=extras or {},
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Instances]) -> Instances:
        """The objects of all `parts`, in their order.

        An extra field is left out if some of the objects lack it, since any default could be wrong.
        """
        names = parts[0]._standard_fields()
        standard = {name: kind_of(name).joined([getattr(part, name) for part in parts]) for name in names}

        # An image without objects need not have the extra fields, or know their shapes.
        tables = [part.extras for part in parts if len(part)] or [parts[0].extras]
        extras = {name: kind_of(name).joined([table[name] for table in tables]) for name in shared_names(tables)}
        return cls(**standard, extras=extras)

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, index: np.ndarray | slice) -> Instances:
        return self._map(lambda _, values: values[index])

    def moved(self, affine: Affine) -> Instances:
        """The objects after their image has been resized, shifted, flipped or rotated."""
        return self._map(lambda name, values: kind_of(name).moved(values, affine))

    def cropped(self, window: Window) -> Instances:
        """All N objects after their image has been cropped to `window`, even those that lie outside it."""
        return self._map(lambda name, values: kind_of(name).cropped(values, window))

    def covered(self, cover: np.ndarray) -> Instances:
        """All N objects after something has been pasted over the pixels `cover`, bool [H, W]."""
        return self._map(lambda name, values: kind_of(name).covered(values, cover))

    def _standard_fields(self) -> dict[str, np.ndarray]:
        fields = vars(self).copy()
        del fields["extras"]
        return fields

    def _map(self, change: Callable[[str, np.ndarray], np.ndarray]) -> Instances:
        standard = {name: change(name, values) for name, values in self._standard_fields().items()}
        return Instances(**standard, extras={name: change(name, values) for name, values in self.extras.items()})


def shared_names(tables: Sequence[Mapping[str, np.ndarray]]) -> list[str]:
    """The names of the fields that are in every one of `tables`, with rows of one shape."""
    first, *others = tables
    return [
        name
        for name, values in first.items()
        if all(name in other and other[name].shape[1:] == values.shape[1:] for other in others)
    ]


@dataclass(frozen=True, eq=False)
class Sample:
    """One image with its objects. `collate` makes a `Batch` of several."""

    name: str  # of the image, for messages
    image: np.ndarray  # uint8 [H, W, C], RGB unless the dataset has other bands
    instances: Instances
    # bool [K]: the classes that are not fully labelled in this image. None if all are
    unlabelled: np.ndarray | None = None

    @property
    def size(self) -> tuple[int, int]:
        """The image's (height, width)."""
        return self.image.shape[0], self.image.shape[1]

    def without_masks(self) -> Sample:
        """The sample with its objects as boxes alone."""
        no_masks = np.full(len(self.instances), None)
        return replace(self, instances=replace(self.instances, masks=no_masks))
