"""Finds each label's image and decodes it once, so that a bad file cannot stop a run hours in."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

from detkit.config.model import InputConfig
from detkit.data.annotations import ImageEntry
from detkit.data.checks.image_cache import Facts, ImageCache
from detkit.data.discovery.walk import real_paths
from detkit.data.findings import Findings
from detkit.data.formats.label_files import LabelFiles
from detkit.data.grouping import group_by
from detkit.data.images.bands import UnreadableBands
from detkit.data.images.decoding import DECODE_ERRORS, QUARTER_TURNS, read_size, reason
from detkit.data.images.naming import fold, is_layout_name, plain_split_of
from detkit.data.images.paths import ImageFinder, roots_beside, roots_for
from detkit.errors import abridge
from detkit.progress import progress_bar
from detkit.structures.category import Id

MAX_THREADS = 32


def locate_images(images: list[ImageEntry], labels: LabelFiles, folder: Path | None, findings: Findings) -> None:
    """Look for each image on disk, under the user's `folder` if there is one, and fill in its path."""

    @cache
    def roots_of(label_folder: Path) -> list[Path]:
        if labels.is_per_image:
            return roots_beside(label_folder, folder, are_masks=labels.format == "masks")
        label_file = labels.path if labels.path.is_file() else label_folder / labels.path.name
        return roots_for(label_file, folder)

    finder = ImageFinder()
    sought = [image for image in images if image.path is None]
    for image in sought:
        roots = roots_of(image.source.parent)
        found = (finder.find(name, roots) for name in (image.file_name, *image.other_names))
        image.path = next(filter(None, found), None)

    _forget_namesakes(sought)
    namesakes = _find_by_name_alone(sought, labels.nearby_images)

    owners: dict[Path, ImageEntry] = {}  # the first image that led to each file
    for image in images:
        if image.path is None:
            searched = abridge(roots_of(image.source.parent), 3) or "a folder of images"
            hint = f"; if it is {abridge(namesakes[image.id], 3)}, move it there" if namesakes.get(image.id) else ""
            findings.add_image("missing_image", image, f"it is not in {searched}{hint}")
            continue

        owner = owners.setdefault(image.path, image)
        if owner is image:
            if image.file_name.endswith(".*"):  # the labels did not give its extension
                image.file_name = image.path.name
            continue

        if owner.file_name != image.file_name:  # one of the two would get the other's labels
            findings.add_image("ambiguous_image", image, f"it and image {owner.id} are both {image.path}")
            image.path = None


def _forget_namesakes(images: list[ImageEntry]) -> None:
    """Undo the matches that are a different image with the same name.

    The labels' `cam2/1.jpg` may be `1.jpg` on disk, if the folders were not copied. But it is not
    if `cam1/1.jpg` was found in its folder beside that file, or if there is a folder `cam2`.
    """
    with_folders_kept: set[Path] = set()
    without_folder: list[tuple[ImageEntry, Path, str]] = []
    for image in images:
        written_folder = image.file_name.replace("\\", "/").rpartition("/")[0].rpartition("/")[2]
        if image.path is None or written_folder in ("", ".", ".."):
            continue
        found_in = image.path.parent
        if fold(found_in.name) == fold(written_folder):
            with_folders_kept.add(found_in.parent)
        else:
            without_folder.append((image, found_in, written_folder))

    @cache
    def has_its_own_folder(found_in: Path, name: str) -> bool:
        return not is_layout_name(name) and (found_in in with_folders_kept or os.path.isdir(found_in / name))  # noqa: PTH112

    for image, found_in, written_folder in without_folder:
        if has_its_own_folder(found_in, written_folder):
            image.path = None


def _find_by_name_alone(images: list[ImageEntry], nearby: Sequence[Path]) -> dict[Id, list[Path]]:
    """If most of a folder's labels have no image in a usual place, accept any unused image with a unique name.

    If most have one, the others' images are missing, and a file of that name elsewhere may be another
    image. Returns such files, by the id of the image that was not found.
    """
    if all(image.path for image in images):
        return {}

    used = {image.path.absolute() for image in images if image.path}
    by_name: dict[str, list[Path]] = {}
    for path in (path.absolute() for path in nearby):
        for name in () if path in used else (path.name, f"{path.stem}.*"):
            by_name.setdefault(fold(name), []).append(path)

    namesakes = {}
    for group in group_by(images, lambda image: image.source.parent).values():
        lost = [image for image in group if image.path is None]
        for image in lost:
            names = [PurePosixPath(name.replace("\\", "/")) for name in (image.file_name, *image.other_names)]
            matches = [by_name.get(fold(name.name), []) for name in names]
            namesakes[image.id] = next(filter(None, matches), [])
            # Where the labels' folders lead to some images, a file in another folder is another image.
            have_moved = len(lost) == len(group) or (2 * len(lost) > len(group) and len(names[0].parts) == 1)
            if have_moved:
                image.path = next((paths[0] for paths in matches if len(paths) == 1), None)
    return namesakes


def check_unlabelled_images(on_disk: Sequence[Path], used: Iterable[Path], findings: Findings) -> None:
    """Look for images that no label mentions, since their label file may be lost.

    A dataset also has figures and unlabelled test images. So only those count that lie among used
    images, or in a folder that is named after the training or validation split.
    """
    used_files = set(real_paths(used).values())
    if not used_files:  # that is an error of its own
        return

    used_folders = {file.parent for file in used_files}
    left_out = []
    for image, real in real_paths(on_disk).items():
        if real not in used_files and (real.parent in used_folders or _is_split_folder(image.parent)):
            left_out.append(image)
    findings.add_files("image_left_out", left_out)


def _is_split_folder(folder: Path) -> bool:
    """Whether it is one like `val`, `images/val` or `val/images`."""
    for name in reversed(folder.parts[-2:]):
        split = plain_split_of(name)
        if split or not is_layout_name(name):
            return split in ("train", "val")
    return False


def complete_from_files(
    images: list[ImageEntry], labels: LabelFiles, folder: Path | None, config: InputConfig, locate_all: bool
) -> None:
    """When only the labels are checked, fill in the sizes and extensions that they lack, where the image exists."""
    incomplete = [image for image in images if image.size is None or image.file_name.endswith(".*")]
    locate_images(images if locate_all else incomplete, labels, folder, Findings())  # a missing image is no fault
    for image in incomplete:
        if image.path and image.size is None:
            with suppress(*DECODE_ERRORS):
                image.size = read_size(image.path, config)


def check_images(images: list[ImageEntry], labels: LabelFiles, config: InputConfig, findings: Findings) -> Counter[str]:
    """Decode every image that was found, and compare it with its labels.

    Fills in the sizes that the labels lack, and the digest and the measurements of each usable image. Returns
    how many usable images have each of Pillow's modes.
    """
    located = [image for image in images if image.path]
    image_cache = ImageCache(labels.path, config)
    modes: Counter[str] = Counter()

    def examine(image: ImageEntry) -> tuple[str, Facts] | str:
        try:
            return image_cache.examine(image.path or Path())
        except UnreadableBands as error:
            return f"{error}; {error.fix}"
        except DECODE_ERRORS as error:
            return reason(error)

    pool = ThreadPoolExecutor(min(MAX_THREADS, os.cpu_count() or 1))
    try:
        results = pool.map(examine, located)
        progress = progress_bar(f"checking {labels.path.name}", results, total=len(located), leave=False)
        for result, image in zip(progress, located, strict=True):
            if isinstance(result, str):
                findings.add_image("unreadable_image", image, result)
                continue

            digest, facts = result
            if facts.has_pages:
                findings.add_image("several_pages", image, "only the first would be read")
            elif _check_size(image, facts, config, findings):
                image.digest = digest
                image.perceptual_hash = facts.perceptual_hash
                image.pixels = facts.pixels
                modes[facts.mode] += 1
    finally:
        pool.shutdown(cancel_futures=True)  # or Ctrl-C would wait for all the rest
        image_cache.save()
    return modes


def _check_size(image: ImageEntry, facts: Facts, config: InputConfig, findings: Findings) -> bool:
    """Whether the image has the size that it was labelled at. If not, the labels miss its objects."""
    is_sideways = facts.orientation in QUARTER_TURNS
    follows_exif = config.exif == "apply"
    height, width = facts.size
    if is_sideways and not follows_exif:
        height, width = width, height

    if image.size is None:
        image.size = (height, width)

    if image.size != (height, width):
        listed_height, listed_width = image.size
        details = f"listed as {listed_width} x {listed_height}, but it is {width} x {height}"
        if is_sideways and image.size == (width, height):
            other_setting = "ignore" if follows_exif else "apply"
            details += f"; it has EXIF orientation {facts.orientation}"
            details += f", and would fit with model.input.exif={other_setting}"
        findings.add_image("image_size_differs", image, details)
        return False

    # A matching size does not prove that the labelling tool applied the tag: it may be a half turn, or a square.
    if facts.orientation != 1 and follows_exif:
        findings.add_image("exif_rotation", image, f"orientation {facts.orientation}")
    return True
