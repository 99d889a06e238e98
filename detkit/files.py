"""Reading text as users save it, and writing files so that a crash never leaves half of one."""

import os
import re
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from detkit.errors import DataError, abridge
from detkit.system_errors import is_disk_fault

RUNS = Path("runs")
SHARED_MEMORY = Path("/dev/shm")
# GB18030 includes GBK. With more code pages to choose from, chardet misreads short lists of names in these.
ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "gb18030")

AtomicWrite = Callable[[Path], AbstractContextManager[Path]]  # `atomic_write`, or an Output's


def read_text(path: Path) -> str:
    """Read a text file in any of `ENCODINGS`. Raises OSError or UnicodeError."""
    return decode_text(path.read_bytes())


def decode_text(raw: bytes, errors: str = "strict") -> str:
    """Decode text in any of `ENCODINGS`, without its byte order mark. Raises UnicodeError if it is not text."""
    return raw.decode(encoding_of(raw), errors)


def encoding_of(raw: bytes) -> str:
    """The name of the encoding that chardet detects. Raises UnicodeError if the bytes are not text."""
    import chardet  # here, because it takes a tenth of a second that `--help` can do without

    encoding = chardet.detect(raw, include_encodings=ENCODINGS, max_bytes=sys.maxsize)["encoding"]
    if encoding is None:
        raise UnicodeError("its bytes are not UTF-8, UTF-16, UTF-32, Windows-1252 or GBK text; save it as UTF-8")
    return encoding


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` once the block has ended without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}.part")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        if is_disk_fault(error) and error.filename in (None, str(temporary)):
            error.filename = str(path)  # a failed write names no file
        raise
    finally:
        temporary.unlink(missing_ok=True)


def partial_files(folder: Path) -> dict[Path, Path]:
    """The temporary files of `atomic_write` in `folder`, each with its final path."""
    partials = {}
    for path in folder.glob(".*.part"):
        if match := re.fullmatch(r"\.(.+)\.[0-9a-f]{32}\.part", path.name):
            partials[path] = folder / match[1]
    return partials


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 file atomically. Characters that UTF-8 cannot hold are written as escapes."""
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_bytes(path: Path, content: bytes) -> None:
    """Write a file atomically, and create its folder if it is missing."""
    with atomic_write(path) as temporary:
        temporary.write_bytes(content)


def new_run_folder(name: str) -> Path:
    """The first path among runs/NAME, runs/NAME-2, ... that does not exist. It is not created."""
    path = RUNS / name
    number = 1
    while path.exists():
        number += 1
        path = RUNS / f"{name}-{number}"
    return path


def shared_folder(paths: Sequence[Path]) -> Path:
    """The deepest path that all these absolute ones start with. On Windows there may be none."""
    try:
        return Path(os.path.commonpath(paths))
    except ValueError:
        drives = sorted({path.drive for path in paths})
        what = "the files are on different drives, so they cannot be named from one folder"
        raise DataError(what, abridge(drives), "give those of one drive at a time, or move them") from None
