"""Unpacks a `.zip` of a dataset into the cache, once, however many processes ask for it.

`ZipFile.extractall` would not do: it silently renames unsafe entries, garbles UTF-8 names that lack
their flag, and leaves half a file behind when it is killed.
"""

import hashlib
import logging
import lzma
import re
import shutil
import stat
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path, PurePosixPath
from zipfile import ZipFile, ZipInfo

from filelock import FileLock

from detkit.cache import cache_path
from detkit.data.limits import MAX_ARCHIVE_BYTES, MAX_ARCHIVE_ENTRIES
from detkit.errors import IS_WINDOWS, DataError, abridge, printable

log = logging.getLogger(__name__)

Members = dict[PurePosixPath, ZipInfo]  # an archive's files and folders, by where they go

ENCRYPTED_FLAG = 0x1
UTF8_NAME_FLAG = 0x800
# bzip2 is left out: zipfile can expand a few bytes of it to gigabytes in memory before it checks the size.
METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA)
METHOD_NAMES = {9: "Deflate64", 12: "bzip2", 93: "Zstandard", 95: "XZ", 98: "PPMd"}
# Windows refuses names with these characters, with a dot or space at the end, or that are a device's.
NOT_ON_WINDOWS = re.compile(r'[<>:"|?*\x00-\x1f]|[. ]$|^(con|prn|aux|nul|com[1-9]|lpt[1-9])(\.|$)', re.IGNORECASE)
DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, UnicodeError)

BY_HAND = "unpack it yourself, and give detkit the folder"
ELSEWHERE = "free some space, or set DETKIT_CACHE to a writable folder with room"


def unpack(path: Path) -> Path:
    """Return a folder in the cache, named as the archive at `path` is, that holds all its files.

    The same archive gives the same folder, and only what is missing there is written.
    Raises a DataError if the archive cannot be unpacked whole and safely.
    """
    with _open(path) as archive:
        members = _list_members(archive, path)
        name = path.stem.lstrip(".") or "archive"
        folder = cache_path("archives", _digest(name, members), name).absolute()
        try:
            if _missing(members, folder):  # checked without the lock, so that a read-only cache works
                _fill(folder, archive, members, path)
        except OSError as error:
            what = f"the archive cannot be unpacked into {folder}: {error.strerror or error}"
            raise DataError(what, path, f"{ELSEWHERE}; or {BY_HAND}") from None

    log.info("%s is unpacked in %s", path, folder)
    return folder


def _open(path: Path) -> ZipFile:
    try:
        return ZipFile(path)
    except OSError as error:
        what = f"the archive cannot be opened: {error.strerror or error}"
        raise DataError(what, path, "check its path and permissions") from None
    except NotImplementedError as error:
        raise DataError(f"detkit does not read this kind of archive: {error}", path, BY_HAND) from None
    except DAMAGE as error:
        with path.open("rb") as file:
            start = file.read(16)
        if start.startswith(b"PK"):
            what = f"the archive is cut short or damaged ({error})"
            raise DataError(what, path, "download or copy it again") from None
        what = f"this is not a zip archive: it starts with {start!r}"
        fix = f"download it again; or, if it is an archive of another kind, {BY_HAND}"
        raise DataError(what, path, fix) from None


def _list_members(archive: ZipFile, path: Path) -> Members:
    """The entries to unpack. Raises a DataError for any that cannot be, before anything is written."""
    if path.with_suffix(".z01").exists():
        raise DataError("the archive is the last of several parts (.z01 and on)", path, BY_HAND)
    _require_within_limits(archive.infolist(), path)

    members: Members = {}
    for entry in archive.infolist():
        place = PurePosixPath(_name(entry).replace("\\", "/").lstrip("/"))
        is_macos_metadata = "__MACOSX" in place.parts or place.name.startswith("._")
        if is_macos_metadata or not place.parts:
            continue
        _require_safe_and_readable(entry, place, path)
        if members.setdefault(place, entry).CRC != entry.CRC:
            what = f"the archive holds two different files named {printable(str(place))}"
            raise DataError(what, path, BY_HAND)

    if all(_is_folder(entry) for entry in members.values()):
        raise DataError("the archive holds no files", path, "make or download it again")
    _warn_of_legacy_names(members, path)
    return members


def _require_within_limits(entries: list[ZipInfo], path: Path) -> None:
    if len(entries) > MAX_ARCHIVE_ENTRIES:
        what = f"the archive has {len(entries):,} entries, and the limit is {MAX_ARCHIVE_ENTRIES:,}"
        raise DataError(what, path, BY_HAND)

    size = sum(entry.file_size for entry in entries)
    if size > MAX_ARCHIVE_BYTES:
        what = f"the archive unpacks to {_gib(size)}, and the limit is {_gib(MAX_ARCHIVE_BYTES)}"
        raise DataError(what, path, BY_HAND)


def _require_safe_and_readable(entry: ZipInfo, place: PurePosixPath, path: Path) -> None:
    shown = printable(str(place))
    if any(part == ".." or re.match("[A-Za-z]:", part) for part in place.parts):
        what = f"the archive's entry {shown} leads outside its folder"
        raise DataError(what, path, "make the archive again from inside the dataset's folder")

    if IS_WINDOWS and any(NOT_ON_WINDOWS.search(part) for part in place.parts):
        what = f"the archive's entry {shown} has a name that Windows does not allow"
        raise DataError(what, path, "rename it, in the labels too, and make the archive again; or use WSL")

    if stat.S_ISLNK(entry.external_attr >> 16):  # the upper half is the Unix mode
        what = f"the archive's entry {shown} is a symbolic link, and detkit unpacks none"
        raise DataError(what, path, f"pack the files that the links point to; or {BY_HAND}")

    if entry.flag_bits & ENCRYPTED_FLAG:
        raise DataError("the archive is encrypted with a password", path, BY_HAND)

    if entry.compress_type not in METHODS:
        method = METHOD_NAMES.get(entry.compress_type, f"method {entry.compress_type}")
        raise DataError(f"the archive is compressed with {method}, which detkit does not read", path, BY_HAND)


def _name(entry: ZipInfo) -> str:
    """An entry's path. macOS and Linux write UTF-8 without saying so, which zipfile reads as CP437."""
    if not entry.flag_bits & UTF8_NAME_FLAG:
        with suppress(UnicodeError):
            return entry.filename.encode("cp437").decode()
    return entry.filename


def _warn_of_legacy_names(members: Members, path: Path) -> None:
    """An archive does not say which code page its names are in, so they may come out garbled."""
    unflagged = [entry for entry in members.values() if not entry.flag_bits & UTF8_NAME_FLAG]
    not_ascii = [entry for entry in unflagged if not entry.orig_filename.isascii()]
    legacy = [entry.filename for entry in not_ascii if _name(entry) == entry.orig_filename]
    if legacy:
        message = "%s has names that are not UTF-8, and are read as CP437: %s. If they look wrong, %s"
        log.warning(message, path, abridge(legacy, 3), BY_HAND)


def _is_folder(entry: ZipInfo) -> bool:
    return entry.filename.endswith(("/", "\\"))


def _digest(name: str, members: Members) -> str:
    """Identifies an archive by its entries' names, sizes and checksums, which are quick to read."""
    listing = sorted((str(place), entry.file_size, entry.CRC) for place, entry in members.items())
    return hashlib.sha256(ascii((name, listing)).encode()).hexdigest()[:16]


def _missing(members: Members, folder: Path) -> Members:
    """The members that `folder` lacks. One that was edited there is neither used nor overwritten."""
    missing = {}
    for place, entry in members.items():
        try:
            size = (folder / place).stat().st_size
        except FileNotFoundError:
            missing[place] = entry
            continue
        if size != entry.file_size and not _is_folder(entry):
            what = "a file was changed after it was unpacked, and no longer matches its archive"
            fix = f"delete it, to have it unpacked again; or move {folder} out of the cache, and give that"
            raise DataError(what, folder / place, fix)
    return missing


def _fill(folder: Path, archive: ZipFile, members: Members, path: Path) -> None:
    """Write what `folder` lacks. A new folder is removed again if that fails."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.parent / ".lock"):
        missing = _missing(members, folder)  # another process may have unpacked it meanwhile
        needed = sum(entry.file_size for entry in missing.values())
        free = shutil.disk_usage(folder.parent).free
        if needed > free:
            what = f"unpacking the archive takes {_gib(needed)}, and {folder.parents[1]} has {_gib(free)} free"
            raise DataError(what, path, ELSEWHERE)

        is_new = not folder.exists()
        try:
            for place, entry in missing.items():
                _write_member(archive, entry, folder / place, folder.parent / ".part")
        except (DataError, OSError):
            if is_new:
                shutil.rmtree(folder, ignore_errors=True)
            raise
        finally:
            (folder.parent / ".part").unlink(missing_ok=True)


def _write_member(archive: ZipFile, entry: ZipInfo, target: Path, temporary: Path) -> None:
    """Write one entry, so that it appears whole or not at all."""
    if _is_folder(entry):
        target.mkdir(parents=True, exist_ok=True)
        return

    shown = printable(_name(entry))
    if target.exists():  # the disk may treat "a.jpg" and "A.jpg" as one name
        what = f"the archive's entry {shown} would replace another of its entries"
        raise DataError(what, archive.filename, "rename one of them, and make the archive again")

    try:
        # zipfile stops at the size that the entry states, so a false size cannot get past the limits.
        with archive.open(entry) as packed, temporary.open("wb") as unpacked:
            shutil.copyfileobj(packed, unpacked)
            if unpacked.tell() != entry.file_size:
                raise EOFError("it is shorter than the archive states")
    except (*DAMAGE, NotImplementedError) as error:
        what = f"the archive is damaged at its entry {shown}: {error}"
        raise DataError(what, archive.filename, "download or copy it again") from None

    target.parent.mkdir(parents=True, exist_ok=True)
    temporary.replace(target)


def _gib(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB"
