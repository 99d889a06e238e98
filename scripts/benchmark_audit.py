"""Plants faults in a dataset's training labels, trains on them, and counts how many `audit` finds.

    python -m scripts.benchmark_audit DATASET --out DIR [--seed 0] [--set model.size=nano train.folds=3]

DATASET has train.json, val.json and images/. A fault is found if it is among the first twice-as-many rows.
"""

import argparse
import json
import shutil
import subprocess
import sys
from collections import Counter
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

import detkit
from detkit.data.formats.common.values import parse_mask
from detkit.structures.contours import polygons_of
from detkit.structures.masks import Rle

SHARE = 0.08
Row = dict[str, Any]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()

    data = arguments.out / "data"
    data.mkdir(parents=True)
    for name in ("images", "val.json"):
        (data / name).symlink_to((arguments.dataset / name).absolute())
    document = json.loads((arguments.dataset / "train.json").read_text())
    faults = plant(document, arguments.seed)
    (data / "train.json").write_text(json.dumps(document))

    run = arguments.out / "run"
    subprocess.run([sys.executable, "-m", "detkit", "train", "--data", data, "--out", run, *arguments.set], check=True)
    if (run / "fold-1").exists():
        print("with folds:", summary(faults, detkit.audit(run / "last.safetensors", data, arguments.out / "folds")))
    alone = shutil.copy(run / "last.safetensors", arguments.out)  # away from any folds
    print("without folds:", summary(faults, detkit.audit(alone, data, arguments.out / "audit")))


def plant(document: Row, seed: int, share: float = SHARE) -> list[Row]:
    """Spoil a COCO document's labels, with equally many faults of each kind. Returns the faults."""
    random = np.random.default_rng(seed)
    images = {image["id"]: image for image in document["images"]}
    labels = document["annotations"]
    classes = {label["category_id"] for label in labels}
    kinds = ["missing", "loose", "duplicate", *(["wrong_class"] if len(classes) > 1 else [])]
    next_id = max(label["id"] for label in labels) + 1

    faults = []
    chosen = [labels[at] for at in random.permutation(len(labels))[: round(share * len(labels))]]
    for number, label in enumerate(chosen):
        kind = kinds[number % len(kinds)]
        image = images[label["image_id"]]
        fault = {"kind": kind, "file_name": image["file_name"], "bbox": label["bbox"], "ids": [label["id"]]}
        if kind == "missing":
            labels.remove(label)
        elif kind == "wrong_class":
            label["category_id"] = int(random.choice(sorted(classes - {label["category_id"]})))
        elif kind == "loose":
            _move(label, image, (0.4, 0.65), random)
        else:
            twin = deepcopy(label) | {"id": next_id + number}
            _move(twin, image, (0.75, 0.95), random)
            labels.append(twin)
            fault["ids"].append(twin["id"])
        faults.append(fault)
    return faults


def is_found(fault: Row, rows: list[Row]) -> bool:
    """Whether one of audit.json's `rows` names the faulty label, or lies where the missing one was."""
    if fault["kind"] != "missing":
        return any(row["annotation_id"] in fault["ids"] for row in rows)
    own = [row for row in rows if row["annotation_id"] is None and row["file_name"] == fault["file_name"]]
    return any(_iou(row["bbox"], fault["bbox"]) >= 0.5 for row in own)


def summary(faults: list[Row], rows: list[Row]) -> str:
    first = rows[: 2 * len(faults)]
    planted = Counter(fault["kind"] for fault in faults)
    found = Counter(fault["kind"] for fault in faults if is_found(fault, first))
    by_kind = ", ".join(f"{kind} {found[kind]}/{count}" for kind, count in planted.items())
    return f"found {found.total()} of {len(faults)} ({found.total() / len(faults):.0%}): {by_kind}"


def _move(label: Row, image: Row, ious: tuple[float, float], random: np.random.Generator) -> None:
    """Shift and stretch a label inside its image, until its box has an IoU in that range with the old one."""
    start, sides = np.reshape(label["bbox"], (2, 2))
    limits = (image["width"], image["height"])
    while True:
        new_start, new_end = ((start, start + sides) + random.uniform(-0.4, 0.4, (2, 2)) * sides).clip(0, limits)
        box = [*new_start.tolist(), *(new_end - new_start).tolist()]
        if ious[0] <= _iou(box, label["bbox"]) <= ious[1]:
            break

    scale = (new_end - new_start) / sides
    mask = parse_mask(label.get("segmentation"))
    parts = polygons_of(mask.rasterise(mask.size, mask.size)).parts if isinstance(mask, Rle) else mask
    label["segmentation"] = [
        ((np.reshape(part, (-1, 2)) - start) * scale + new_start).ravel().tolist() for part in parts
    ]
    label["bbox"] = box
    label["area"] *= float(scale.prod())


def _iou(box: list[float], other: list[float]) -> float:
    return coco_mask.iou([box], [other], [0]).item()


if __name__ == "__main__":
    main()
