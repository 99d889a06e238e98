"""What the checks can find in a dataset, and the list of what they did find.

An `error` means that meaning is lost or ambiguous. `repaired` means that one reading is clearly right, and
detkit took it, in memory. A `warning` is legal, but likely to hurt.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from detkit.errors import DataError

Level = Literal["error", "repaired", "warning"]
MAX_EXAMPLES = 10

# code: (what was found, the fix or what was done about it)
ERRORS = {
    "no_dataset": ("no dataset is found", "give a COCO file, or a folder with train.json and images/"),
    "unreadable_file": ("an annotation file cannot be read", "copy or export it again, as COCO JSON"),
    "not_a_dataset": (
        "a file is not a COCO dataset",
        "give a JSON object with the lists `images`, `annotations` and `categories`",
    ),
    "bad_entry": ("an entry lacks a field or has a wrong value", "correct or remove the entry"),
    "duplicate_image_id": (
        "different images share an id, so their objects cannot be told apart",
        "give each image its own id; merging two exports needs renumbering",
    ),
    "duplicate_category_id": ("different categories share an id", "give each category its own id"),
    "unknown_image": ("an object's image is not among the images", "list the image, or remove its objects"),
    "unknown_category": (
        "an object's category is not among the categories",
        "list it, or settle it by id with data.drop_classes=[ID] or data.rename_classes.ID=NAME",
    ),
    "unknown_class_rule": ("the config names a class that the data does not have", "correct the name"),
    "bad_box": ("a box is not four finite numbers with a positive size", "write it as [x, y, width, height]"),
    "bad_mask": ("a mask cannot be read", "export it again, as polygons or as RLE of the image's size"),
    "normalised_boxes": (
        "boxes are in fractions of the image, not in pixels",
        "multiply x and width by the image's width, y and height by its height, and polygons likewise",
    ),
    "box_convention": ("the boxes are not [x, y, width, height]", "convert them: x and y are the top left corner"),
    "box_outside_image": (
        "a box lies wholly outside its image",
        "correct or remove it; if there are many, the images were resized or cropped after labelling",
    ),
    "missing_image": ("an image is not on disk", "put it there, or name the folder with data.images (--images)"),
    "ambiguous_image": (
        "different file names lead to the same image on disk",
        "restore the images' folders, and name their root with data.images (--images)",
    ),
    "unreadable_image": ("an image cannot be decoded", "replace the file, or remove it from the annotations"),
    "image_size_differs": (
        "an image's size is not the listed one, so its labels do not fit",
        "use the image as it was labelled, or rescale its labels and its listed size",
    ),
    "no_objects": ("a split has no objects", "export it again with its labels, and check data.drop_classes"),
    "all_crowd": (
        "every object is a crowd region, which is ignored, so there is nothing to learn or score",
        "set iscrowd to 0 on ordinary objects; some tools set it on every RLE mask",
    ),
}
REPAIRS = {
    "duplicate_annotation_id": ("annotations share an id", "they are told apart by their position"),
    "duplicate_image": ("an image is listed more than once", "its entries are merged"),
    "duplicate_object": ("an object is listed twice", "it is trained on once"),
    "empty_box": ("a box has no area", "the object is left out of training"),
    "box_overhang": ("a box runs past the edge of its image", "it is clipped for training"),
    "degenerate_polygon": ("a polygon has under three points, or no area", "that part of the mask is dropped"),
    "ignore_flag": ("an object is marked `ignore`", "it is a crowd region in training and in scoring"),
}
WARNINGS = {
    "shared_class_name": ("categories share a name, and are trained as one class", "rename them if they differ"),
    "unused_class": ("a category has no objects, so the model gets no output for it", "nothing, if it is unused"),
    "missing_masks": ("some objects have no mask, and only teach the boxes", "draw their masks"),
    "mask_box_mismatch": ("a mask does not lie where its box does", "check which of them is right"),
    "many_crowds": ("most objects are crowd regions, which are ignored", "set iscrowd to 0 on ordinary objects"),
    "crowded_image": (
        "an image has more objects than the 100 detections that are kept and scored, so AP cannot reach 100",
        "cut such images into tiles, or raise model.box_head.max_detections to detect more",
    ),
    "left_right_classes": ("classes differ by left and right, which flipping swaps", "set augment.flip=0"),
    "class_not_in_val": (
        "a class has no validation objects, so its mistakes do not lower AP",
        "move some of its images to the validation split",
    ),
    "class_not_in_train": (
        "a validation class has no training objects, and will score 0",
        "add training images, or set data.drop_classes or data.rename_classes",
    ),
    "image_listed_twice": (
        "an image is listed under two ids, and each copy shows the other's objects as background",
        "list it once, with all its objects",
    ),
    "image_in_two_splits": ("a training image is also held out, which flatters AP", "remove it from one split"),
    "exif_rotation": (
        "an image is turned upright by its EXIF tag",
        "nothing, if it was labelled upright; otherwise remove the tag",
    ),
    "deep_pixels": (
        "an image with 16-bit or float pixels does not fit the range that is scaled to 0..255",
        "set model.input.white_level to the value that means white",
    ),
}
KINDS: dict[Level, dict[str, tuple[str, str]]] = {"error": ERRORS, "repaired": REPAIRS, "warning": WARNINGS}


@dataclass
class Finding:
    code: str
    level: Level
    count: int = 0
    examples: list[str] = field(default_factory=list)

    @property
    def message(self) -> str:
        return "; ".join(KINDS[self.level][self.code])

    def describe(self, most: int = MAX_EXAMPLES) -> str:
        what, fix = KINDS[self.level][self.code]
        shown = self.examples[:most]
        more = [f"and {self.count - len(shown)} more"] if self.count > len(shown) else []
        last = f"{'done' if self.level == 'repaired' else 'fix'}: {fix}"
        return "\n  ".join([f"{what} [{self.code}]", *shown, *more, last])


class Findings:
    def __init__(self) -> None:
        self._by_code: dict[str, Finding] = {}

    def add(self, code: str, example: str) -> None:
        level = next(level for level, kinds in KINDS.items() if code in kinds)
        finding = self._by_code.setdefault(code, Finding(code, level))
        finding.count += 1
        if len(finding.examples) < MAX_EXAMPLES:
            finding.examples.append(example)

    def __iter__(self) -> Iterator[Finding]:
        """Errors first."""
        return iter(sorted(self._by_code.values(), key=lambda finding: list(KINDS).index(finding.level)))

    def errors(self) -> list[Finding]:
        return [finding for finding in self if finding.level == "error"]

    def refuse_errors(self) -> None:
        if errors := self.errors():
            raise DataError("\n".join(["the data cannot be used as it is:", *(e.describe() for e in errors)]))
