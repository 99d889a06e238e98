import json

import numpy as np
import pytest

from detkit.api.check import inspect
from detkit.data.formats.common import outlines
from detkit.recipe.orientation import may_be_rotated


def any_angle(random):
    return random.uniform(0, 180)


def upright(random):
    return random.normal(90, 10)


def level_or_upright(random):
    return random.choice([0, 90]) + random.normal(0, 3)


def slanted(random):
    return random.choice([45, 135]) + random.normal(0, 12)


def flat(random):
    return random.uniform(-45, 45)


def steep(random):
    return random.uniform(45, 135)


def rods(path, angles, length=60, margin=0, names=("rod", "stick")):
    """Twenty images, with six rods of each class. `angles` has a function for each class that draws degrees."""
    random = np.random.default_rng(0)
    rows = []
    for image in range(20):
        for category, angle in list(enumerate(angles)) * 6:
            outline = outlines.ellipse(*random.uniform(50, 250, 2), length / 2, 8, np.radians(angle(random)))
            box = np.add(outlines.enclosing_box(outline), [-margin, -margin, 2 * margin, 2 * margin]).tolist()
            ids = {"id": len(rows), "image_id": image, "category_id": category}
            rows.append(ids | {"bbox": box, "segmentation": [outline]})
    images = [{"id": image, "file_name": f"{image}.png", "height": 300, "width": 300} for image in range(20)]
    categories = [{"id": id, "name": names[id]} for id in range(len(angles))]
    path.write_text(json.dumps({"images": images, "categories": categories, "annotations": rows}))
    return inspect(path, labels_only=True).repaired["train"]


@pytest.mark.parametrize(
    ("angles", "options", "expected"),
    [
        ([any_angle], {}, True),
        ([any_angle, any_angle], {}, True),
        ([upright], {}, False),
        ([level_or_upright], {}, False),
        ([level_or_upright, slanted], {}, False),  # together they are at all angles, but the angle is the class
        ([flat, steep], {}, False),
        ([any_angle, any_angle], {"names": ["head up", "HeadDown"]}, False),
        ([any_angle, any_angle], {"names": ["6", "9"]}, False),
        ([any_angle], {"length": 17}, False),  # round objects show nothing
        ([any_angle], {"margin": 12}, False),
    ],
)
def test_only_objects_at_all_angles_with_tight_boxes_are_rotated(angles, options, expected, tmp_path):
    assert may_be_rotated(rods(tmp_path / "train.json", angles, **options)) is expected
