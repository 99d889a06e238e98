"""Objects as annotation tools draw them: each from boxes, outlines, painted masks and points."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from pycocotools import mask as codec

from detkit.data.annotations import ImageEntry, Xywh
from detkit.data.formats.common import outlines, values
from detkit.data.formats.common.builder import NO_BOX, Builder, Entry
from detkit.data.limits import MAX_OUTLINE
from detkit.data.mask_table import WrittenMask
from detkit.structures.keypoints import Skeleton
from detkit.structures.masks import Bitmap, Polygons, Rle, Size, Window

Keypoint = tuple[float, float, int]  # x, y and COCO's visibility
UNLABELLED: Keypoint = (0, 0, 0)


@dataclass(slots=True)
class Drawing:
    """The shapes of one object."""

    number: int  # within its image, from 1
    image: ImageEntry
    class_name: str | None
    box: Xywh | None = None
    corners: Sequence[float] = ()  # if the box is rotated; `box` is then the upright one around it
    polygons: list[list[float]] = field(default_factory=list)
    painted: list[Rle] = field(default_factory=list)
    keypoints: dict[str, Keypoint] = field(default_factory=dict)
    is_crowd: bool = False

    def add_keypoint(self, name: str, keypoint: Keypoint) -> None:
        """Raises ValueError if the object has a keypoint of this name already."""
        name = values.parse_keypoint_name(name)
        if name in self.keypoints:
            raise ValueError(f"its object has two keypoints called {name!r}")
        self.keypoints[name] = keypoint


def placed_mask(pixels: np.ndarray, left: int, top: int, size: Size) -> Rle:
    """A painted window of bool [h, w] as a mask of the whole image, without what lies outside it."""
    height, width = pixels.shape
    if not (-width < left < size[1] and -height < top < size[0]):
        raise ValueError("its painted mask lies outside the image")
    return Bitmap(left, top, pixels).within(Window(0, 0, size[1], size[0])).to_rle(size)


def add_drawings(drawings: Sequence[Drawing], builder: Builder) -> None:
    """Add all of a split's objects at once, since a class has every keypoint that any of its objects has."""
    keypoint_names: dict[str | None, dict[str, Keypoint]] = defaultdict(dict)
    for drawing in drawings:
        keypoint_names[drawing.class_name] |= drawing.keypoints

    for drawing in drawings:
        where = builder.place(drawing.number, drawing.image.id)
        with builder.noting("bad_mask", where):
            mask = union(drawing.polygons, drawing.painted)
            box = drawing.box or (NO_BOX if mask else _box_around_keypoints(drawing))
            if box is None:
                builder.findings.add("not_an_object", f"{where}: it shows nothing")
                continue

            category_id = builder.category_named(drawing.class_name) if drawing.class_name else None
            entry = Entry(drawing.number, drawing.image.id, category_id, box, mask, iscrowd=drawing.is_crowd)
            if drawing.keypoints:
                names = tuple(keypoint_names[drawing.class_name])
                builder.keypoints.declare(category_id, Skeleton(names))
                entry.keypoints = [number for name in names for number in drawing.keypoints.get(name, UNLABELLED)]
            builder.add_object(entry, corners=drawing.corners)


def _box_around_keypoints(drawing: Drawing) -> Xywh | None:
    labelled = [number for x, y, visibility in drawing.keypoints.values() if visibility for number in (x, y)]
    return outlines.enclosing_box(labelled) if labelled else None


def union(polygons: list[list[float]], painted: list[Rle]) -> WrittenMask:
    """One object's shapes as one mask: its polygons, or an RLE if some of it is painted."""
    painted = [rle for rle in painted if rle.area()]
    if not painted:
        return polygons
    if len(painted) == 1 and not polygons:
        return painted[0]

    size = painted[0].size
    encoded = [rle.encode(size) for rle in painted]
    drawn = Polygons(tuple(np.reshape(polygon, (-1, 2)) for polygon in polygons if len(polygon) >= 6))
    if drawn.outline() > MAX_OUTLINE:
        raise ValueError("its outline is too long")
    if drawn.parts:
        encoded.append(drawn.encode(size))
    return values.parse_mask({"size": list(size), "counts": codec.merge(encoded)["counts"].decode()})
