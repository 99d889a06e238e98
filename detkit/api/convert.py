"""`detkit.convert`: any dataset that detkit reads, as clean COCO or as YOLO."""

import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from PIL import Image

from detkit.api.check import inspect
from detkit.config.model import InputConfig
from detkit.config.resolver import DataPaths
from detkit.data.annotations import Annotations, ImageEntry
from detkit.data.checks.inspection import Inspection
from detkit.data.formats.coco import write_coco
from detkit.data.formats.image_copies import plain_copy, yolo_copy, yolo_suffix
from detkit.data.formats.yolo_writer import yolo_files
from detkit.data.images.decoding import read_content
from detkit.data.merge import shared_ids
from detkit.errors import DataError, DetkitError, require_packages, suggest
from detkit.files import shared_folder
from detkit.outputs import Output, job_name
from detkit.progress import progress_bar
from detkit.public import public
from detkit.report.page import check_destination
from detkit.sharing import shareable_names

FORMATS = ("coco", "yolo", "yolo-pose", "yolo-obb")
MASKS_PAGE = "masks.html"


@public
def convert(
    path: DataPaths,
    out: str | Path,
    images: str | Path | None = None,
    labels_only: bool = False,
    config: str | Path | None = None,
    overrides: Sequence[str] = (),
    *,
    to: str = "coco",
    add_masks: bool = False,
) -> list[Path]:
    """Write `<split>.json` and a copy of the images into the folder `out`, as `detkit convert` does.

    The other arguments are those of `check`. Returns the JSON files. With `to` as "yolo",
    "yolo-pose" or "yolo-obb" it writes Ultralytics' layout instead, and returns its data.yaml. With `add_masks`,
    SAM gives each object that lacks a mask one, and masks.html shows them.
    """
    if to not in FORMATS:
        raise DetkitError(f"detkit cannot convert to {to!r}", "`to`", suggest(to, FORMATS))
    out = Path(out).expanduser()
    if add_masks:
        require_packages(["transformers"], "--add-masks")
        if labels_only:
            raise DetkitError("masks cannot be drawn without the images", "--add-masks", "leave --labels-only out")
        check_destination(out / MASKS_PAGE, flag="--out")
    sources = [path] if isinstance(path, str | Path) else path or [config or ""]
    output = Output(out, job_name("convert" if to == "coco" else "convert to yolo", *sources))
    present = _dataset_files(out, labels_only, to)
    output.claim([])  # the folder itself
    output.require_own(present, "overwrite or mix with")  # other files would be read as part of the dataset

    inspection = inspect(path, images, labels_only, config, overrides, for_training=False)
    inspection.log_sources()
    inspection.accept()
    splits = inspection.repaired
    if len(splits) == 1:
        (only_split,) = splits.values()
        splits = {"train": only_split}

    if add_masks:
        splits = _with_masks(splits, inspection, out)

    entries = [image for annotations in splits.values() for image in annotations.images]
    for image in entries:
        if image.size is None and (image.in_fractions or to != "coco"):
            what = "an image's size is not known, so its labels cannot be converted between pixels and fractions"
            raise DataError(what, image.place(), "put the images beside the labels, or name their folder with --images")

    input = inspection.config.model.input
    names = {} if labels_only else _names_of_copies(splits.values(), to, input)
    category_ids = shared_ids(splits.values())
    splits = {split: one.with_categories(category_ids) for split, one in splits.items()}

    shareable = iter(shareable_names([_file_name(image, names) for image in entries]))
    file_names = {split: [next(shareable) for _ in one.images] for split, one in splits.items()}

    if to == "coco":
        labels = [out / f"{split}.json" for split in splits]
        copies = {out / "images" / name: source for source, name in names.items()}
    else:
        texts, sources_by_file = yolo_files(splits, file_names, to, input.bands)
        labels = [out / file for file in texts]
        copies = {out / file: source for file, source in sources_by_file.items() if source in names}

    output.claim([*copies, *labels])
    for file, source in progress_bar("copying images", copies.items(), leave=False):
        output.write_bytes(file, plain_copy(source, input) if to == "coco" else yolo_copy(source, input))

    if to == "coco":
        for file, split in zip(labels, splits, strict=True):
            write_coco(splits[split], file_names[split], file, output.atomic_write)
    else:
        for file, text in progress_bar("writing labels", texts.items(), leave=False):
            output.write_text(out / file, text)

    output.remove(set(present) - {*copies, *labels})
    return [file for file in labels if file.parent == out]


def _with_masks(splits: dict[str, Annotations], inspection: Inspection, out: Path) -> dict[str, Annotations]:
    from detkit.engine.device import choose_device  # only now, since these import torch
    from detkit.labelling.box_masks import Sam, with_masks_added
    from detkit.report.close_ups import write_masks_page

    sam = Sam(choose_device(inspection.config.device))
    splits = {name: with_masks_added(split, inspection.pixels, sam) for name, split in splits.items()}
    write_masks_page(out / MASKS_PAGE, splits, inspection.pixels, inspection.config.data.train)
    return splits


def _dataset_files(out: Path, labels_only: bool, to: str) -> list[Path]:
    """The files in `out` that are where a dataset's go, without hidden ones."""
    paths = sorted(out.glob("*.json"))
    if to != "coco":
        paths += sorted(path for path in (*out.glob("data.yaml"), *out.glob("labels/**/*")) if not path.is_dir())
    if not labels_only:
        paths += sorted(path for path in out.glob("images/**/*") if not path.is_dir())
    return [path for path in paths if not path.name.startswith(".")]


def _file_name(image: ImageEntry, copies: dict[Path, str]) -> str:
    """The name of the image's copy; without one, the first whole name that the labels give."""
    if image.path in copies:
        return copies[image.path]
    for name in (image.file_name, *image.other_names):
        if name and not name.endswith(".*"):
            return name.replace("\\", "/")
    return image.file_name


def _names_of_copies(splits: Iterable[Annotations], to: str, input: InputConfig) -> dict[Path, str]:
    """COCO's splits share one folder of images. In YOLO's layout each has its own, so names may repeat."""
    by_split = [{image.path for image in split.images if image.path} for split in splits]
    if to == "coco":
        return _distinct_names(set().union(*by_split))
    names = {path: Path(name) for paths in by_split for path, name in _distinct_names(paths).items()}
    return {path: name.with_suffix(yolo_suffix(path, input)).as_posix() for path, name in names.items()}


def _distinct_names(paths: set[Path]) -> dict[Path, str]:
    """Name the copies as their images; where those repeat, with the folders that distinguish them.

    The names come from where the files really are, never from the labels, which could point out of
    the images' folder. Returns each copy's path from there.
    """
    real_paths = {path: path.parent.resolve() / path.name for path in sorted(paths)}
    files = set(real_paths.values())
    are_distinct = len({file.name.casefold() for file in files}) == len(files)
    root = None if are_distinct else shared_folder(list(files))

    names = {}
    for path, real_path in real_paths.items():
        name = real_path.relative_to(root or real_path.parent)
        if name.suffix.lower() == ".json":  # LabelMe's, with the image inside
            image_format = str(Image.open(io.BytesIO(read_content(path))).format)
            name = name.with_name(f"{name.name}.{image_format.lower()}")
        names[path] = name.as_posix()
    return names
