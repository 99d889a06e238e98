"""The objects found in one image, in the pixels of the original."""

from __future__ import annotations

import html
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from PIL import Image

from detkit.config.model import InputConfig
from detkit.drawing.picture import Mark, Picture, as_data_uri, class_colour, object_colour
from detkit.drawing.style import Style
from detkit.errors import DataError, DetkitError, require_packages
from detkit.inference.mosaic import Mosaic
from detkit.inference.paste import GridMask
from detkit.inference.pixels import ImageLike, as_pixels
from detkit.models.detector import DetectorLike
from detkit.structures.batch import Batch, Detections
from detkit.structures.contours import polygons_of
from detkit.structures.keypoints import Skeleton
from detkit.structures.masks import Bitmap, Size
from detkit.structures.measurements import Measurements, PixelSize, corners_of, rotated_box

SMALLEST_PICTURE = 480  # a smaller one has no room for captions
LARGEST_PICTURE = 4096  # a larger one is hard to open
NOTEBOOK_PICTURE = 900

NO_TRACK = 0
MOST_RLE_PIXELS = 2**31  # pycocotools counts in 32 bits, so in a larger mosaic a mask is polygons
ROTATED_COLUMNS = ("rotated_x", "rotated_y", "rotated_width", "rotated_height", "rotated_angle")

Index = int | slice | ArrayLike  # a position, a slice, positions, or bool [N]


class Masks(Sequence[Bitmap]):
    """A prediction's masks, as a sequence of box-local `Bitmap`s in an image of `size`.

    Each is pasted when it is asked for, so hundreds of large ones take no memory.
    `np.asarray(masks)` gives them all at the image's size, as bool [N, H, W].
    """

    def __init__(self, makers: Iterable[Callable[[], Bitmap]], size: Size) -> None:
        self.makers = list(makers)
        self.size = size

    def __len__(self) -> int:
        return len(self.makers)

    def __repr__(self) -> str:
        return f"Masks({len(self)} in an image of {self.size})"

    @overload
    def __getitem__(self, index: int) -> Bitmap: ...

    @overload
    def __getitem__(self, index: slice | np.ndarray) -> Masks: ...

    def __getitem__(self, index: Any) -> Bitmap | Masks:
        if np.ndim(index) == 0 and not isinstance(index, slice):
            return self.makers[index]()
        return Masks((self.makers[row] for row in _positions(index, len(self))), self.size)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        stacked = np.zeros((len(self), *self.size), dtype or bool)
        for whole, mask in zip(stacked, self, strict=True):
            x0, y0, x1, y1 = mask.extent()
            whole[y0:y1, x0:x1] = mask.pixels
        return stacked


@dataclass(frozen=True, eq=False)
class Prediction:
    """The N objects found in one image, by falling score, in the pixels of the original image.

    An index gives a Prediction of some of them: `found[0]`, `found[:5]`, `found[found.scores > 0.8]`.
    Like a list, it is false if it is empty.
    """

    size: Size  # the image's height and width
    boxes: np.ndarray  # float32 [N, 4], x0 y0 x1 y1
    scores: np.ndarray  # float32 [N]
    labels: np.ndarray  # int64 [N], positions in the model's classes
    names: list[str]  # each object's class name
    masks: Masks | None  # `mask.to_array(size)` is image-sized
    best_score: float  # the highest score in the image, even if it is under the threshold
    keypoints: np.ndarray | None = None  # float32 [N, P, 3]: x, y and a confidence
    skeleton: Skeleton = field(default=Skeleton(), repr=False)  # the keypoints' names and edges
    read_image: Callable[[], np.ndarray] | None = field(default=None, repr=False)  # gives uint8 [H, W, bands]
    input: InputConfig = field(default=InputConfig(), repr=False)  # how the model reads an image
    # A cap has left out objects that score up to this. It is 0 if none has, and inf if the proposals ran out.
    cut_score: float = field(default=0, repr=False)
    is_rotated: bool = field(default=False, repr=False)  # the masks stand for rotated boxes
    track_ids: np.ndarray | None = None  # int64 [N], under `predict --track`: from 1, or NO_TRACK

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, index: Index) -> Prediction:
        rows = _positions(index, len(self))
        return replace(
            self,
            boxes=self.boxes[rows],
            scores=self.scores[rows],
            labels=self.labels[rows],
            names=[self.names[row] for row in rows],
            masks=None if self.masks is None else self.masks[rows],
            keypoints=None if self.keypoints is None else self.keypoints[rows],
            track_ids=None if self.track_ids is None else self.track_ids[rows],
        )

    def __iter__(self) -> Iterator[Prediction]:
        return (self[row] for row in range(len(self)))

    def above(self, threshold: float) -> Prediction:
        """A Prediction of just the objects that score more than `threshold`."""
        return self[self.scores > threshold]

    def named(self, *names: str) -> Prediction:
        """A Prediction of just the objects of these classes."""
        return self[[name in names for name in self.names]]

    @property
    def counts(self) -> Counter[str]:
        """The number of objects by class name, which is 0 for any other name."""
        return Counter(self.names)

    @property
    def centres(self) -> np.ndarray:
        """The boxes' centres, float32 [N, 2]: x and y."""
        return (self.boxes[:, :2] + self.boxes[:, 2:]) / 2

    @property
    def areas(self) -> np.ndarray:
        """The masks' areas in pixels, or without masks the boxes': float64 [N]."""
        if self.masks is None:
            return (self.boxes[:, 2:] - self.boxes[:, :2]).prod(1, dtype=np.float64)
        return np.array([mask.area() for mask in self.masks], np.float64)

    @property
    def polygons(self) -> list[list[np.ndarray]]:
        """Each mask's simplified outlines: one [points, 2] of x and y for each of its pieces. Or its rotated box."""
        if self.masks is None:
            raise DetkitError("this model predicts no masks, so there are no polygons", fix="use `boxes`")
        if self.is_rotated:
            return [[corners_of(box)] for box in self.rotated_boxes]
        return [list(polygons_of(mask).parts) for mask in self.masks]

    @property
    def rotated_boxes(self) -> np.ndarray:
        """The smallest rotated box around each mask, or else the upright box: float32 [N, 5].

        A row has the centre's x and y, the width, the height, and degrees clockwise, as OpenCV takes them.
        """
        if self.masks is None:
            return np.c_[self.centres, self.boxes[:, 2:] - self.boxes[:, :2], np.zeros(len(self), np.float32)]
        return np.array([rotated_box(mask) for mask in self.masks], np.float32).reshape(-1, 5)

    def rows(self, pixel_size: float | PixelSize = 1) -> list[dict[str, Any]]:
        """A flat dict for each object, as `pandas.DataFrame` takes them, with the columns of predictions.csv.

        `area`, `diameter`, `length` and `width` are in the unit of `pixel_size`, and all else in pixels.
        """
        pixel = pixel_size if isinstance(pixel_size, PixelSize) else PixelSize.square(pixel_size)
        rows = []
        for index, box in enumerate(self.boxes):
            row = {"class": self.names[index], "score": float(self.scores[index])}
            row |= zip(("x0", "y0", "x1", "y1"), box.tolist(), strict=True)
            mask = self.masks[index] if self.masks else None
            if mask:
                row["mask_area"] = mask.area()
            if self.keypoints is not None:
                row |= zip(keypoint_columns(self.skeleton), self.keypoints[index].ravel().tolist(), strict=True)
            row |= (Measurements.of_mask(mask, pixel) if mask else Measurements.of_box(box, pixel))._asdict()
            # By the box, since a predicted mask often ends a little before the border that cuts its object.
            row["touches_border"] = bool((box[:2] < 1).any() or (box[2:] > np.subtract(self.size[::-1], 1)).any())
            if mask and self.is_rotated:
                row |= zip(ROTATED_COLUMNS, rotated_box(mask).tolist(), strict=True)
            rows.append(row | self._track_column(index))
        return rows

    def _track_column(self, index: int) -> dict[str, int | None]:
        return {} if self.track_ids is None else {"track_id": int(self.track_ids[index]) or None}

    def to_supervision(self) -> Any:
        """The objects as a `supervision.Detections`, for its line counts, zones and trackers."""
        require_packages(["supervision"], "to_supervision()")
        import supervision

        data: dict[str, Any] = {"class_name": np.array(self.names, str)}
        if self.is_rotated:
            data["xyxyxyxy"] = np.reshape(self.polygons, (-1, 4, 2))
        masks = np.asarray(self.masks) if self.masks else None
        return supervision.Detections(self.boxes, masks, self.scores, self.labels, data=data)

    def coco_rows(self) -> Iterator[dict[str, Any]]:
        """Each object as a row of a COCO results file, without the image's and category's ids.

        A row has `bbox` (x, y, width, height) and `score`, and if the model predicts them,
        `segmentation` (compressed RLE) and `keypoints`.
        """
        for index, (x0, y0, x1, y1) in enumerate(self.boxes.tolist()):
            row: dict[str, Any] = {
                "bbox": (x0, y0, x1 - x0, y1 - y0),
                "score": float(self.scores[index]),
            }
            if self.masks and math.prod(self.size) >= MOST_RLE_PIXELS:
                row["segmentation"] = [part.ravel().tolist() for part in polygons_of(self.masks[index]).parts]
            elif self.masks:
                row["segmentation"] = self.masks[index].to_rle(self.size).encode(self.size)
            if self.keypoints is not None:
                row["keypoints"] = self.keypoints[index].ravel().tolist()
            yield row | self._track_column(index)

    def crops(self, image: ImageLike | None = None) -> list[np.ndarray]:
        """The pixels in each box, uint8 [h, w, bands]. `image` replaces the one that was detected in."""
        pixels = self._pixels(image)
        starts = np.floor(self.boxes[:, :2]).astype(int)
        stops = np.ceil(self.boxes[:, 2:]).astype(int)
        return [pixels[y0:y1, x0:x1].copy() for (x0, y0), (x1, y1) in zip(starts, stops, strict=True)]

    def plot(
        self,
        image: ImageLike | None = None,
        *,
        colours: Literal["class", "object"] | None = None,
        outlines: bool | None = None,
        captions: bool | None = None,
    ) -> Image.Image:
        """The image with the objects drawn on it, to `save` or `show`. `image` is as for `crops`.

        The scene decides what `colours` tell apart, whether masks are bare `outlines`, and whether there are
        `captions`, unless you say.
        """
        style = Style(colours, outlines, captions)
        return Image.fromarray(self.draw(self._pixels(image), smallest=0, largest=max(self.size), style=style))

    def draw(
        self,
        pixels: np.ndarray | Mosaic,
        smallest: int = SMALLEST_PICTURE,
        largest: int = LARGEST_PICTURE,
        style: Style | None = None,
    ) -> np.ndarray:
        """Draw the objects on their image, with its long side brought within these bounds: uint8 [H, W, 3]."""
        pixels = pixels.overview if isinstance(pixels, Mosaic) else pixels
        side = min(max(*pixels.shape[:2], smallest), largest)
        picture = Picture(pixels, side, self.skeleton, self.size)
        has_masks = bool(self.masks) and not self.is_rotated
        style = (style or Style()).for_scene(len(self), len(self.counts), has_masks, self.track_ids is not None)
        # A generator, so that only one mask is in memory at a time.
        return picture.with_marks(self._mark(picture, row, style) for row in range(len(self)))

    def _mark(self, picture: Picture, row: int, style: Style) -> Mark:
        """The object in `row`, to be drawn on a picture of its image."""
        name, number = self.names[row], row
        has_caption = self.names.index(name) == row if style.captions is None else style.captions
        if self.track_ids is not None:
            number = int(self.track_ids[row])
            name = f"#{number} {name}" if number else name
        mask = self.masks[row] if self.masks else None
        mark = picture.mark(
            self.boxes[row],
            name if has_caption else "",
            object_colour(number) if style.colours == "object" else class_colour(self.labels[row]),
            score=self.scores[row],
            mask=None if self.is_rotated else mask,
            keypoints=None if self.keypoints is None else self.keypoints[row],
            outline=corners_of(rotated_box(mask)) if mask and self.is_rotated else None,
        )
        return replace(mark, is_filled=not style.outlines)

    def _repr_html_(self) -> str | None:
        """What a notebook shows: the picture and the counts. With None it shows the fields."""
        try:
            picture = self.draw(self._pixels(None), largest=NOTEBOOK_PICTURE)
        except DetkitError:
            return None
        counts = ", ".join(f"{count} {name}" for name, count in self.counts.most_common()) or "nothing"
        return f'<figure><img src="{as_data_uri(picture)}"><figcaption>{html.escape(counts)}</figcaption></figure>'

    def _pixels(self, image: ImageLike | None) -> np.ndarray:
        if image is not None:
            pixels = as_pixels(image, self.input)
        elif self.read_image:
            pixels = self.read_image()
        else:
            raise DetkitError("this prediction does not know its image", fix="give it, as in found.plot(image)")

        if pixels.shape[:2] != self.size:
            what = f"the image's height and width are {pixels.shape[:2]}, but the objects were found in {self.size}"
            raise DataError(what, fix="give the image that they were found in")
        return pixels


def keypoint_columns(skeleton: Skeleton) -> list[str]:
    """The names of an object's keypoints' numbers in a table."""
    return [f"{name}_{part}" for name in skeleton.names for part in ("x", "y", "confidence")]


def _positions(index: Index, count: int) -> np.ndarray:
    """The positions among `count` objects that an index picks, int64 [n]. Raises IndexError, as NumPy does."""
    if isinstance(index, str):
        raise IndexError(f"objects are picked by position; for those of a class, use named({index!r})")
    if isinstance(index, slice):
        return np.arange(count)[index]
    picked = np.asarray(index)
    if picked.dtype == bool and picked.ndim == 0:  # NumPy would give all or none
        raise IndexError("the index is one bool, not one for each object; for a class, use named(NAME)")
    return np.arange(count)[picked if picked.size else []].reshape(-1)


def predictions_of(
    model: DetectorLike, detections: Detections, batch: Batch, sizes: Sequence[Size]
) -> list[Prediction]:
    """Scale a batch's padded detections back to its original images: one Prediction for each.

    `sizes` are the images' heights and widths before they were resized.
    """
    detections = detections.to("cpu")
    resized_sizes = batch.sizes.tolist()
    return [
        prediction_of(model, detections, image, size, resized_size)
        for image, (size, resized_size) in enumerate(zip(sizes, resized_sizes, strict=True))
    ]


def prediction_of(
    model: DetectorLike, detections: Detections, image: int, size: Size, resized_size: Size
) -> Prediction:
    """Scale the detections of one `image`, which are on the CPU, from its `resized_size` to its own `size`."""
    limits = _as_corners(size)
    scale = limits / _as_corners(resized_size)
    scaled = detections.boxes[image].numpy() * scale
    all_boxes = np.minimum(scaled, limits)
    all_scores = detections.scores[image].numpy()

    has_area = (all_boxes[:, 2:] > all_boxes[:, :2]).all(1)
    keep = detections.valid[image].numpy() & has_area
    boxes = all_boxes[keep]
    labels = detections.labels[image].numpy()[keep]

    masks = None
    mask_head = model.config.mask_head
    if mask_head and detections.masks is not None:
        grids = detections.masks[image].numpy()[keep]
        # A box on a larger canvas can pass the image by more than rounding. Its grid must stay where it is.
        mask_boxes = np.where(scaled > limits + 0.1, scaled, all_boxes)[keep]
        masks = Masks((GridMask(*pair, size, mask_head.paste) for pair in zip(grids, mask_boxes, strict=True)), size)

    keypoints = None
    if detections.keypoints is not None:
        keypoint_scale = np.array([scale[0], scale[1], 1], dtype=np.float32)
        keypoints = detections.keypoints[image].numpy()[keep] * keypoint_scale

    return Prediction(
        size=size,
        boxes=boxes,
        scores=all_scores[keep],
        labels=labels,
        names=[model.classes[label].name for label in labels],
        masks=masks,
        best_score=float(all_scores.max(initial=0)),
        keypoints=keypoints,
        skeleton=model.config.skeleton,
        cut_score=0 if detections.cut_scores is None else float(detections.cut_scores[image]),
    )


def _as_corners(size: Size) -> np.ndarray:
    """An image's sides in the order of a box's coordinates, float32 [4]."""
    height, width = size
    return np.array([width, height, width, height], dtype=np.float32)
