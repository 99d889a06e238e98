"""The pages that show single objects: the audit's suspects, and the masks that a model has added."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from detkit.data.annotations import Annotations, Xywh
from detkit.data.copies import PixelReader
from detkit.data.grouping import group_by
from detkit.drawing.picture import IGNORED, Colour, Mark, Picture, class_colours
from detkit.labelling.suspects import LIKELY, Kind, Suspect
from detkit.report.page import write_page
from detkit.report.pictures import ImageReader, result_mask
from detkit.structures.masks import Mask, Size, Window

MOST_SHOWN = 200
PICTURE_SIDE = 250
SURROUNDINGS = 2.0  # a picture's side, as a multiple of its suspect's
SMALLEST_WINDOW = 48  # pixels
MEANINGS = {
    Kind.MISSING: "The model sees an object that has no label",
    Kind.WRONG_CLASS: "The model sees another class",
    Kind.LOOSE_BOX: "The box fits much worse than most do",
    Kind.LOOSE_MASK: "The mask fits much worse than most do",
    Kind.DUPLICATE: "One object has two labels",
    Kind.NO_OBJECT: "The model sees nothing there",
}


def write_audit_page(
    path: Path,
    facts: dict[str, str],
    suspects: Sequence[Suspect],
    truth: Annotations,
    class_names: Sequence[str],
    read_image: ImageReader,
    datasets: Sequence[str] = (),
) -> None:
    """Draw the first MOST_SHOWN `suspects`. `class_names` are the model's, which decide the colours."""
    colours = class_colours(class_names, truth.categories.values())
    shown = suspects[:MOST_SHOWN]

    cards = {}
    for image in {suspect.image for suspect in shown}:
        pixels = read_image(image)
        for rank, suspect in enumerate(shown):
            if suspect.image == image:
                cards[rank] = _card(suspect, truth, pixels, colours)

    counts = Counter(suspect.kind for suspect in suspects if suspect.score >= LIKELY)
    ranked = [cards[rank] for rank in range(len(shown))]
    write_page(
        "audit.html",
        path,
        datasets,
        facts=facts,
        cards=ranked,
        total=len(suspects),
        counts=counts,
        meanings=MEANINGS,
        likely=LIKELY,
    )


def write_masks_page(path: Path, splits: Mapping[str, Annotations], read: PixelReader, datasets: Sequence[str]) -> None:
    """Draw the MOST_SHOWN model-labelled masks that are least sure."""
    added = [
        (float(split.objects.model_confidence[row]), name, int(split.objects.image[row]), row)
        for name, split in splits.items()
        for row in np.flatnonzero(np.isfinite(split.objects.model_confidence)).tolist()
    ]
    cards: list[dict[str, Any]] = []
    for (name, image), shown in group_by(sorted(added)[:MOST_SHOWN], lambda one: one[1:3]).items():
        split = splits[name]
        names = list(split.categories.values())
        colours = class_colours(names, names)
        pixels = read(split.images[image])
        for confidence, _, _, row in shown:
            box, class_name = tuple(split.objects.boxes[row]), names[split.objects.category[row]]
            view = _CloseUp(pixels, [box])
            mark = view.mark(box, class_name, colours[class_name], split.masks[split.objects.mask[row]])
            place = f"{name}: {split.images[image].file_name}"
            cards.append({"confidence": confidence, "place": place, "picture": view.picture.with_marks([mark])})

    cards.sort(key=lambda card: card["confidence"])
    facts = {name.capitalize(): split.describe() for name, split in splits.items()}
    write_page("masks.html", path, datasets, facts=facts, cards=cards, total=len(added))


class _CloseUp:
    """A square of an image around some boxes, on which objects are marked in the image's own pixels."""

    def __init__(self, pixels: np.ndarray, boxes: Sequence[Xywh]) -> None:
        self._size: Size = pixels.shape[0], pixels.shape[1]
        self._window = x0, y0, x1, y1 = _window_around(boxes, self._size)
        self.picture = Picture(pixels[y0:y1, x0:x1], PICTURE_SIDE)

    def mark(self, box: Xywh, name: str, colour: Colour, mask: Mask | None = None, score: float | None = None) -> Mark:
        x, y, width, height = box
        x, y = x - self._window.x0, y - self._window.y0
        bitmap = mask.rasterise(self._size, self._size).within(self._window) if mask else None
        return self.picture.mark((x, y, x + width, y + height), name, colour, score, bitmap)


def _card(suspect: Suspect, truth: Annotations, pixels: np.ndarray, colours: dict[str, Colour]) -> dict[str, Any]:
    objects = truth.objects
    row = suspect.row
    seen = suspect.detection
    boxes = ([] if row is None else [tuple(objects.boxes[row])]) + ([seen.box] if seen else [])
    view = _CloseUp(pixels, boxes)

    labels = []
    accused = [one for one in (row, suspect.twin) if one is not None]
    for one in accused:
        name = list(truth.categories.values())[objects.category[one]]
        labels.append(view.mark(tuple(objects.boxes[one]), name, colours[name], truth.masks[objects.mask[one]]))
    for other in np.setdiff1d(np.flatnonzero(objects.image == suspect.image), accused).astype(int):
        labels.append(view.mark(tuple(objects.boxes[other]), "", IGNORED))

    detections = []
    if seen:
        name = str(seen.category)
        detections.append(view.mark(seen.box, name, colours[name], result_mask(seen), seen.score))
    return {
        "suspect": suspect,
        "file_name": truth.images[suspect.image].file_name,
        "id": None if row is None else objects.ids[row],
        "labels": view.picture.with_marks(labels),
        "detections": view.picture.with_marks(detections),
    }


def _window_around(boxes: Sequence[Xywh], size: Size) -> Window:
    starts, sides = np.hsplit(np.array(boxes), 2)
    low, high = starts.min(0), (starts + sides).max(0)
    limits = np.array(size[::-1])

    side = np.minimum(max(SURROUNDINGS * (high - low).max(), SMALLEST_WINDOW), limits).astype(int)
    corner = ((low + high - side) / 2).clip(0, limits - side).astype(int)
    return Window(*corner.tolist(), *(corner + side).tolist())
