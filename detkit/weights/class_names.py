"""Names for the outputs of a head, which other frameworks' files only count."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from detkit.errors import WeightsError, abridge
from detkit.files import read_text
from detkit.structures.category import Category, is_background

# By id from 1. A dash is an id that COCO never used, but that has an output in torchvision.
COCO = """person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light, fire hydrant, -,
stop sign, parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe, -, backpack,
umbrella, -, -, handbag, tie, suitcase, frisbee, skis, snowboard, sports ball, kite, baseball bat, baseball glove,
skateboard, surfboard, tennis racket, bottle, -, wine glass, cup, fork, knife, spoon, bowl, banana, apple, sandwich,
orange, broccoli, carrot, hot dog, pizza, donut, cake, chair, couch, potted plant, bed, -, dining table, -, -, toilet,
-, tv, laptop, mouse, remote, keyboard, cell phone, microwave, oven, toaster, sink, refrigerator, -, book, clock, vase,
scissors, teddy bear, hair drier, toothbrush"""
UNUSED = ("-", "N/A")
WHERE = "model.weights_classes (--classes)"


def default_classes(count: int, first_label: int) -> tuple[Category, ...]:
    """COCO's, for a head of the size that its framework gives COCO; otherwise numbers, as the framework counts."""
    slots = [Category(id, name.strip()) for id, name in enumerate(COCO.split(","), 1)]
    coco = slots if first_label == 1 else [slot for slot in slots if slot.name not in UNUSED]
    if count == len(coco):
        return _with_unused_named(coco)
    return tuple(Category(label, f"class_{label}") for label in range(first_label, first_label + count))


def are_unnamed(classes: Sequence[Category]) -> bool:
    return all(category.name == f"class_{category.id}" for category in classes)


def rename_classes(classes: Sequence[Category], given: object) -> tuple[Category, ...]:
    """`given` is a list of names, names with commas between, a COCO file, or a text file with a name a line."""
    if isinstance(given, str) and given.lower().endswith(".json"):
        renamed = _from_categories(_read_categories(Path(given).expanduser()), len(classes))
    else:
        renamed = _from_names(_read_names(given), classes)
    if len(renamed) != len(classes):
        names = abridge(category.name for category in renamed)
        what = f"the weights have {len(classes)} classes besides the background, but {len(renamed)} are named: {names}"
        raise WeightsError(what, WHERE, "name every class that they were trained on, in the order of its label")
    renamed = list(_with_unused_named(renamed))
    if repeated := [name for name, count in Counter(category.name for category in renamed).items() if count > 1]:
        raise WeightsError(f"several classes are called {repeated[0]!r}", WHERE, "give each its own name")
    return tuple(renamed)


def _from_names(names: list[str], classes: Sequence[Category]) -> list[Category]:
    if len(names) == len(classes) + 1:
        names = [name for name in names if not is_background(name)]
    ids = [category.id for category in classes] if len(names) == len(classes) else range(len(names))
    return [Category(id, name) for id, name in zip(ids, names, strict=True)]


def _from_categories(names: dict[int, str], count: int) -> list[Category]:
    """Labels are the categories in the order of their ids, or else, as is usual in torchvision, the ids."""
    if len(names) != count and max(names, default=0) == count:
        return [Category(id, names.get(id, "-")) for id in range(1, count + 1)]
    return [Category(id, names[id]) for id in sorted(names)]


def _with_unused_named(classes: Sequence[Category]) -> tuple[Category, ...]:
    """They stay, because they take part in the softmax: without them, every score would change."""
    return tuple(Category(id, f"unused_{id}" if name in UNUSED else name) for id, name in classes)


def _read_names(given: object) -> list[str]:
    if isinstance(given, str):
        is_file = given.lower().endswith((".txt", ".names"))
        lines = _read(Path(given).expanduser()).splitlines() if is_file else given.split(",")
        return [line.strip() for line in lines if line.strip()]
    if not isinstance(given, list | tuple) or not all(isinstance(name, str) and name for name in given):
        raise WeightsError(f"the class names are {given!r}", WHERE, "give a list like [cat, dog], or a file")
    return list(given)


def _read_categories(path: Path) -> dict[int, str]:
    try:
        return {int(row["id"]): str(row["name"]) for row in json.loads(_read(path))["categories"]}
    except (ValueError, KeyError, TypeError, RecursionError):
        raise WeightsError("this file has no COCO categories", path, "give the training annotations") from None


def _read(path: Path) -> str:
    try:
        return read_text(path)
    except (OSError, UnicodeError) as error:
        raise WeightsError(f"the class names cannot be read: {error}", WHERE, "check the file's path") from None
