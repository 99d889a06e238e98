"""Expands the files, folders and globs of a command line into image and video files."""

import glob
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

from detkit.data.discovery.walk import walk
from detkit.data.images.naming import is_image
from detkit.errors import DataError, printable
from detkit.files import shared_folder

log = logging.getLogger(__name__)

MAX_DEPTH = 100  # of the folders below one that is given
# What `detkit predict` writes into its output folder.
OVERLAYS = "overlays"
ID_MAPS = "id_maps"
PREDICTIONS = "predictions.json"

VIDEO_SUFFIXES = re.compile(
    r"\.(mp4|m4v|mov|qt|avi|mkv|webm|mpe?g|m[12]v|vob|wmv|asf|flv|m2?ts|3g[p2]|ogv|mxf|dv|rm|rmvb|ivf|y4m"
    r"|h?26[45]|hevc|mjpe?g)",
    re.I,
)
# Pictures that detkit does not decode. Most raw files are TIFFs, of which Pillow would read the thumbnail.
FOREIGN_SUFFIXES = re.compile(
    r"\.(hei[cf]s?|hif|jxl|jxr|exr|psd|xcf|tga|pcx|dds|ico|qoi|svg|eps"  # photos and drawings
    r"|dng|cr[23w]|nef|nrw|arw|sr[2fw]|raf|orf|rw[2l]|pef|3fr|iiq|x3f|gpr|raw"  # cameras' raw files
    r"|dcm|dicom|nii|nrrd|mha|czi|nd2|lif|oib|vsi|mrxs|dm[34]|mrc|fits|ecw|sid"  # instruments
    r"|r3d|braw|cine|dav)",  # videos
    re.I,
)
# They start as an image or a video does, but are sound, or the preview or the mask of a file beside them.
SIDECAR_SUFFIXES = (".m4a", ".m4b", ".mka", ".wma", ".thm", ".lrv", ".ovr", ".msk")

# How files start, for those whose suffix does not say what they are.
START_BYTES = 1024
IMAGE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|II[*+]\0|MM\0[*+]|GIF8[79]a|RIFF....WEBP|BM....\0{4}|P[1-6]\s+(#.*?\n)*\d+\s+\d"
    rb"|\0\0\0\x0cjP  |\xff\x4f\xff\x51|....ftyp(avi[fs]|hei[cx]|m[is]f1|crx )|.{128}DICM",
    re.S,
)
VIDEO_START = re.compile(
    rb"....ftyp(?!M4[AB])|\x1aE\xdf\xa3|RIFF....AVI |FLV\x01|0&\xb2u|\0\0\x01\xba"
    rb"|(?=.*\0)((.{4})?G.{187}){3}",  # a transport stream's packets
    re.S,
)
SOURCE_CODE = re.compile(rb"(?=.*[;{=<])[^\0]*", re.S)  # `.ts` is also the suffix of TypeScript


def find_inputs(inputs: Sequence[str | Path]) -> dict[str, Path]:
    """The images and videos that `inputs` name, each once. An input without any is a DataError.

    Among them are those that cannot be read, and the folders that cannot be listed: see `require_readable`.
    The values are absolute paths. The keys are relative to the folder that all inputs share.
    """
    files: list[Path] = []
    folders: list[Path] = []
    for given in inputs:
        path = Path(given).expanduser()
        found: list[Path] = []
        for match in _matches(path):
            if match.is_dir():
                folders.append(match)
                found += _files_under(match)
            else:
                folders.append(match.parent)
                found.append(match)

        if not found:
            fix = "give images, videos, folders, or globs such as 'photos/**/*.jpg'"
            if path.is_dir():
                raise DataError("there are no images in this folder, and no videos", given, fix)
            raise DataError("this is not a file, and as a glob it matches no image or video", given, fix)
        files += found

    root = shared_folder(folders)
    return {file.relative_to(root).as_posix(): file for file in files}


def is_video(path: Path) -> bool:
    """Whether an input is to be read as a video."""
    if VIDEO_SUFFIXES.fullmatch(path.suffix):
        return True
    if is_image(path) or FOREIGN_SUFFIXES.fullmatch(path.suffix):
        return False
    start = _start_of(path)
    if path.suffix.lower() == ".ts":
        return not SOURCE_CODE.fullmatch(start)
    return not IMAGE_START.match(start) and bool(VIDEO_START.match(start))


def require_readable(path: Path) -> None:
    """Raise a DataError for an input that is not worth opening."""
    if not os.path.exists(path):  # noqa: PTH110, which never raises
        raise DataError("there is no such file, or it is a link to one that is gone", path, "restore or remove it")
    if not path.is_file():  # reading a pipe could wait for ever
        raise DataError("this is a folder that cannot be listed, or no regular file", path, "check its permissions")
    if FOREIGN_SUFFIXES.fullmatch(path.suffix):
        raise DataError(f"detkit does not read {path.suffix} files", path, "export it as JPEG, PNG, TIFF or MP4")


def _is_input(path: Path) -> bool:
    """Whether it is a picture, or may hide some. A broken link without a suffix may have led to a folder."""
    if path.suffix.lower() in SIDECAR_SUFFIXES:
        return False
    if is_image(path) or FOREIGN_SUFFIXES.fullmatch(path.suffix) or is_video(path):
        return True
    if not os.access(path, os.R_OK):
        return not path.suffix
    return bool(IMAGE_START.match(_start_of(path)))


def _start_of(path: Path) -> bytes:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):  # noqa: PTH113, which never raises
        return b""
    with path.open("rb") as file:
        return file.read(START_BYTES)


def _matches(path: Path) -> list[Path]:
    """The path itself if it exists, whatever its suffix; or else what it matches as a glob."""
    if os.path.lexists(path):
        return [_absolute(path)]

    names = sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207
    matches = [_absolute(Path(name)) for name in names]
    return [match for match in matches if match.is_dir() or _is_input(match)]


def _files_under(top: Path) -> list[Path]:
    """The images and videos in a tree, without hidden ones and without an earlier prediction's overlays and id maps.

    A folder's own files come before those of its subfolders.
    """
    tree = walk(top, max_depth=MAX_DEPTH, skips_runs=False)
    for place, reason in tree.unread.items():
        log.warning("%s is not read: %s", printable(str(place)), reason)

    overlays = {file.parent / name for file in tree.files if file.name == PREDICTIONS for name in (OVERLAYS, ID_MAPS)}
    files = [file for file in tree.files if _is_input(file) and overlays.isdisjoint(file.parents)]
    unread = [place for place in tree.unread if os.path.isdir(place) or _is_input(place)]  # noqa: PTH112
    return sorted(files + unread, key=lambda file: (file.parent.parts, file.name))


def _absolute(path: Path) -> Path:
    """Unlike `Path.resolve`, this does not follow links."""
    return Path(os.path.normpath(path.absolute()))
