"""What the names of a dataset's files and folders say about them."""

import re
import unicodedata
from collections.abc import Iterable
from itertools import takewhile
from pathlib import PurePath

IMAGE_SUFFIXES = {
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".tif",
    ".tiff",
    ".webp",
    ".gif",
    ".ppm",
    ".pgm",
    ".jp2",
    ".avif",
}
SPLIT_WORDS = {
    "train": {"train", "training", "trainval"},
    "val": {"val", "valid", "validation", "validate", "validating", "minival"},
    "test": {"test", "testing"},
}
LABEL_WORDS = {"annotations", "annotation", "ann", "anns", "annots", "labels", "label", "xml", "xmls", "json", "jsons"}
IMAGE_WORDS = {"images", "image", "jpegimages", "imgs", "img", "data", "photos"}
MASK_WORDS = {"masks", "mask", "instances", "instance"}
TRUTH_NAMES = LABEL_WORDS | {"gt", "groundtruth", "seg", "segmentation", "segmentations"}
SEMANTIC_WORDS = {"class", "semantic"}  # such masks have a value for each class, not each object
# They say what kind of files a name stands for, and nothing about which images.
LAYOUT_WORDS = (
    LABEL_WORDS
    | IMAGE_WORDS
    | MASK_WORDS
    | {"set", "dataset", "split", "list", "lst", "part", "obj", "coco", "txt", "csv"}
)

# As in `trainingset` and `testimages`.
JOINED_WORDS = re.compile(
    r"(train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?)(set|data|dataset|images|imgs|labels|list)"
)
MASK_AFFIX = re.compile(r"(?i)^masks?[_-]|[_.-](masks?|instances?|inst|labels?|seg|gt)$")


def is_image(path: PurePath) -> bool:
    """Whether a file has the suffix of an image."""
    return path.suffix.lower() in IMAGE_SUFFIXES


def words_of(name: str) -> set[str]:
    """The words in a name, in lower case: `PNGImages_val2017` has png, images and val."""
    return set(_words_in_order(name))


def telling_words(name: str) -> list[str]:
    """The words in a name, in order, without those like `images` and `json`."""
    return [word for word in _words_in_order(name) if word not in LAYOUT_WORDS]


def split_of(name: str) -> str | None:
    """The split whose word is in a name: `fruit_val2017.json` is `val`, and `test_tube` is `test`."""
    words = words_of(name)
    for split, split_words in SPLIT_WORDS.items():
        if words & split_words:
            return split
    return None


def plain_split_of(name: str) -> str | None:
    """The split that a name stands for unambiguously: `instances_test2017.json`, but not `test_tube`."""
    words = telling_words(name)
    is_only_split = all(map(split_of, words))
    has_no_other_meaning = bool({"val", "trainval"}.intersection(words))
    return split_of(name) if is_only_split or has_no_other_meaning else None


def is_layout_name(name: str) -> bool:
    """Whether a folder is named as a part of any dataset is, such as `train` or `labels`."""
    if name.lower() in ("data", "dataset", "set", "coco"):  # a whole dataset is often called so
        return False
    return bool(plain_split_of(name)) or (bool(words_of(name)) and not telling_words(name))


def shared_start(paths: Iterable[tuple[str, ...]]) -> list[str]:
    """The parts that all of `paths` start with."""
    levels = zip(*paths, strict=False)
    return [names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)]


def image_names_for(label_file: PurePath) -> list[str]:
    """The names of a label file's image, best first. `a.*` is any image `a`; `a.jpg.txt` may be `a.jpg`'s."""
    stem = label_file.stem
    return [f"{stem}.*", stem] if is_image(PurePath(stem)) else [f"{stem}.*"]


def stem_of_mask(path: PurePath) -> str:
    """The stem of a mask's image: `a` for `a_mask.png` or `mask_a.png`."""
    return MASK_AFFIX.sub("", path.stem)


def is_mask_folder(name: str) -> bool:
    """Whether a folder of this name may hold masks, as `masks` or `gt` does, and so names no class."""
    words = [word for word in _words_in_order(name) if not split_of(word)]
    return says_masks(name) or "".join(words) in TRUTH_NAMES


def says_masks(name: str) -> bool:
    """Whether a folder's name says that it holds instance masks."""
    if name == "SegmentationObject":  # VOC's
        return True
    words = words_of(name)
    return bool(words & MASK_WORDS) and not words & SEMANTIC_WORDS


def says_classes(name: str) -> bool:
    """Whether a folder's name says that its masks have a value for each class, as `SegmentationClass` does."""
    words = {word for word in words_of(name) if not split_of(word)}
    known = SEMANTIC_WORDS | TRUTH_NAMES | {"masks", "mask", "maps", "png"}
    return bool(words & SEMANTIC_WORDS) and words <= known and not re.search(r"\d", name)  # `class_1` is a class


def fold(name: str) -> str:
    """A key under which the spellings of a file name on different systems are equal.

    macOS spells accents apart from their letters, and Windows and macOS disregard case.
    """
    return unicodedata.normalize("NFC", name).casefold()


def _words_in_order(name: str) -> list[str]:
    words: list[str] = []
    for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name):
        joined = JOINED_WORDS.fullmatch(word.lower())
        words += joined.groups() if joined else [word.lower()]
    return words
