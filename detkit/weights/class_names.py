"""Names the classes of another framework's weights, whose files hold only their number."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from detkit.errors import WeightsError, abridge
from detkit.files import read_text
from detkit.structures.category import Category, is_background

# By id from 1. A dash is an id that COCO never used, but that has an output in torchvision.
COCO_NAMES = """
person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light, fire hydrant,
-, stop sign, parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear, zebra,
giraffe, -, backpack, umbrella, -, -, handbag, tie, suitcase, frisbee, skis, snowboard,
sports ball, kite, baseball bat, baseball glove, skateboard, surfboard, tennis racket, bottle, -,
wine glass, cup, fork, knife, spoon, bowl, banana, apple, sandwich, orange, broccoli, carrot,
hot dog, pizza, donut, cake, chair, couch, potted plant, bed, -, dining table, -, -, toilet, -,
tv, laptop, mouse, remote, keyboard, cell phone, microwave, oven, toaster, sink, refrigerator, -,
book, clock, vase, scissors, teddy bear, hair drier, toothbrush
"""
UNUSED_NAMES = ("-", "N/A")
WHERE = "model.weights_classes (--classes)"


def default_classes(count: int, first_label: int) -> tuple[Category, ...]:
    """Name the `count` foreground classes of a head whose framework counts from `first_label`.

    A head of the size that its framework uses for COCO gets COCO's names. Any other gets `class_N`,
    where N is the framework's own label.
    """
    coco = [Category(id, name.strip()) for id, name in enumerate(COCO_NAMES.split(","), 1)]
    if first_label != 1:  # detectron2 has outputs only for the 80 ids in use
        coco = [category for category in coco if category.name not in UNUSED_NAMES]
    if count == len(coco):
        return _with_unused_named(coco)

    labels = range(first_label, first_label + count)
    return tuple(Category(label, f"class_{label}") for label in labels)


def are_unnamed(classes: Sequence[Category]) -> bool:
    """Whether the classes have only the `class_N` names of `default_classes`."""
    return all(category.name == f"class_{category.id}" for category in classes)


def rename_classes(classes: Sequence[Category], given: object) -> tuple[Category, ...]:
    """Give the classes the names that a user has given, or raise a WeightsError if they do not fit.

    `given` is a list of names, a string of names with commas between, the path of a COCO file, or
    the path of a text file with a name on each line.
    """
    if isinstance(given, str) and given.lower().endswith(".json"):
        names_by_id = _read_categories(Path(given).expanduser())
        renamed = _from_categories(names_by_id, len(classes))
    else:
        renamed = _from_names(_read_names(given), classes)

    if len(renamed) != len(classes):
        names = abridge(category.name for category in renamed)
        what = f"the weights have {len(classes)} classes besides the background, but {len(renamed)} are named: {names}"
        raise WeightsError(what, WHERE, "name every class that they were trained on, in the order of its label")

    named = _with_unused_named(renamed)
    for name, count in Counter(category.name for category in named).items():
        if count > 1:
            raise WeightsError(f"several classes are called {name!r}", WHERE, "give each its own name")
    return named


def _from_names(names: list[str], classes: Sequence[Category]) -> list[Category]:
    if len(names) == len(classes) + 1:
        names = [name for name in names if not is_background(name)]

    if len(names) != len(classes):  # these are refused, so their ids do not matter
        return [Category(id, name) for id, name in enumerate(names)]
    return [Category(category.id, name) for category, name in zip(classes, names, strict=True)]


def _from_categories(names_by_id: dict[int, str], count: int) -> list[Category]:
    """Match a COCO file's categories to a head's `count` labels.

    The labels are the categories in the order of their ids. Or else, as is usual in torchvision,
    they are the ids themselves, with gaps.
    """
    labels_are_ids = len(names_by_id) != count and max(names_by_id, default=0) == count
    if labels_are_ids:
        return [Category(id, names_by_id.get(id, "-")) for id in range(1, count + 1)]
    return [Category(id, names_by_id[id]) for id in sorted(names_by_id)]


def _with_unused_named(classes: Sequence[Category]) -> tuple[Category, ...]:
    """Call the placeholders `unused_N`.

    They stay, because they take part in the softmax: without them, every score would change.
    """
    return tuple(Category(id, f"unused_{id}" if name in UNUSED_NAMES else name) for id, name in classes)


def _read_names(given: object) -> list[str]:
    if isinstance(given, str):
        is_file = given.lower().endswith((".txt", ".names")) or "://" in given  # a URL is no class's name
        entries = _read(Path(given).expanduser()).splitlines() if is_file else given.split(",")
        return [entry.strip() for entry in entries if entry.strip()]

    if isinstance(given, list | tuple) and all(isinstance(name, str) and name for name in given):
        return list(given)
    what = f"the class names cannot be {given!r}"
    raise WeightsError(what, WHERE, "give a list like [cat, dog], or a file")


def _read_categories(path: Path) -> dict[int, str]:
    try:
        categories = json.loads(_read(path))["categories"]
        return {int(category["id"]): str(category["name"]) for category in categories}
    except (ValueError, KeyError, TypeError, RecursionError):
        what = "this file has no COCO categories"
        raise WeightsError(what, path, "give the training annotations") from None


def _read(path: Path) -> str:
    try:
        return read_text(path)
    except (OSError, UnicodeError) as error:
        what = f"the class names cannot be read: {error}"
        raise WeightsError(what, WHERE, "check the file's path") from None
