"""Knows which files in a folder are detkit's, and refuses to replace or delete any other.

A hidden list in the folder has a row for each file that was written, with its checksum. The row
is added just before the file takes its name, so a kill leaves no file that the list lacks.
"""

import hashlib
import json
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from detkit.errors import OutputError, abridge, require_known_format
from detkit.files import atomic_write, partial_files

FORMAT_VERSION = 1
LIST = ".detkit-outputs.jsonl"
DIGITS = 16  # of a checksum, in a row
ROW_START = b'{"format_version": '


class Output:
    """The files that one job writes under `folder`. Threads may share it.

    A file is the job's own if the same job wrote it and nobody has changed it since. `job` is a
    verb, or comes from `job_name`. About a file that is not listed, such as a report or a
    resume state, `recognises` is asked. `flag` is the option that chooses another place.
    """

    def __init__(
        self, folder: Path, job: str, recognises: Callable[[Path], bool] | None = None, flag: str = "--out"
    ) -> None:
        self.folder = folder
        self._job = job
        self._recognises = recognises
        self._flag = flag
        self._lock = threading.Lock()
        self._listed: defaultdict[str, set[tuple[str, str]]] = defaultdict(set)  # name -> (job, checksum)
        self._read_list()

    def owns(self, path: Path) -> bool:
        """Whether there is a file at `path` that this job may replace or delete."""
        if path.is_symlink() or not path.is_file():
            return False
        versions = self._listed.get(self._name(path))
        if versions:
            return (self._job, checksum(path)[:DIGITS]) in versions
        return self._recognises is not None and self._recognises(path)

    def listed(self) -> list[Path]:
        """The paths that this job has written, now or before. They may be gone or changed."""
        names = [name for name in self._listed if self._job in self._jobs_of(name)]
        return [self.folder / name for name in names]

    def claim(self, paths: Iterable[Path]) -> None:
        """Raise an OutputError unless all `paths` are free or its own. Call it before the work.

        What a killed process left half written of them is removed.
        """
        wanted = set(paths)
        folders = {path.parent for path in wanted}
        for folder in sorted({self.folder, *folders}):
            self._require_folder(folder)
        self.require_own(sorted(wanted))

        for folder in folders:
            for partial, target in partial_files(folder).items():
                if target in wanted:
                    partial.unlink(missing_ok=True)

    def require_own(self, paths: Iterable[Path], harm: str = "overwrite") -> None:
        """Raise an OutputError for those of `paths` that exist and are not its own."""
        others = [path for path in paths if os.path.lexists(path) and not self.owns(path)]
        if others:
            raise self.refusal(others, harm)

    def refusal(self, paths: list[Path], harm: str = "overwrite") -> OutputError:
        """The error that says whose the first of `paths` is."""
        jobs = self._jobs_of(self._name(paths[0]))
        if self._job in jobs:
            whose = "that was changed after detkit wrote it"
        elif jobs:
            whose = "that another detkit command wrote, or this one from other inputs"
        else:
            whose = "that is not known as this command's own, unchanged output"
        fix = f"choose another {self._flag}, or move {'them' if paths[1:] else 'it'} away"
        return OutputError(f"this would {harm} a file {whose}", abridge(paths), fix)

    @contextmanager
    def atomic_write(self, path: Path) -> Iterator[Path]:
        """As `files.atomic_write`, but the file is listed, and replaces only one of its own."""
        with atomic_write(path) as temporary:
            yield temporary
            self.require_own([path])
            self._add_row(self._name(path), checksum(temporary)[:DIGITS])

    def write_bytes(self, path: Path, content: bytes) -> None:
        with self.atomic_write(path) as temporary:
            temporary.write_bytes(content)

    def write_text(self, path: Path, text: str) -> None:
        """Write UTF-8. Characters that it cannot hold are written as escapes."""
        self.write_bytes(path, text.encode(errors="backslashreplace"))

    def remove(self, paths: Iterable[Path]) -> None:
        """Delete those of `paths` that are its own, and leave the others."""
        for path in paths:
            if self.owns(path):
                path.unlink()

    def _name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def _jobs_of(self, name: str) -> set[str]:
        return {job for job, _ in self._listed.get(name, ())}

    def _require_folder(self, folder: Path) -> None:
        for path in (folder, *folder.parents):
            if os.path.lexists(path) and not path.is_dir():
                what = "this would overwrite a file, where a folder is needed"
                raise OutputError(what, path, f"choose another {self._flag}, or move it away")

    def _read_list(self) -> None:
        path = self.folder / LIST
        if not os.path.lexists(path):
            return
        if not path.is_file() or not are_rows(path, ROW_START):
            raise self.refusal([path])

        for line in path.read_bytes().splitlines():
            try:
                row = json.loads(line)
                require_known_format(row["format_version"], FORMAT_VERSION, path)
                name = Path(row["file"])
                if not name.anchor and ".." not in name.parts:  # the folder may be a stranger's
                    self._listed[row["file"]].add((row["job"], row["sha256"]))
            except (ValueError, KeyError, TypeError):  # a kill or a full disk has cut it short
                continue

    def _add_row(self, name: str, digits: str) -> None:
        row = {"format_version": FORMAT_VERSION, "file": name, "job": self._job, "sha256": digits}
        with self._lock, (self.folder / LIST).open("ab") as file:
            file.write(b"\n" + json.dumps(row).encode())  # the row before may be cut short
            if name in self._listed:
                # Or after a power cut the new file could look like an edit of the old one.
                file.flush()
                os.fsync(file.fileno())
            self._listed[name].add((self._job, digits))


def job_name(verb: str, *inputs: str | Path) -> str:
    """Name a verb on its inputs, so that it does not replace the results for other inputs."""
    paths = [Path(given).expanduser() for given in inputs]
    names = [os.path.realpath(path) if os.path.exists(path) else str(path) for path in paths]  # noqa: PTH110
    digest = hashlib.sha256(json.dumps(names).encode()).hexdigest()
    return f"{verb} {digest[:8]}"


def starts_with(path: Path, start: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(start)) == start


def are_rows(path: Path, start: bytes) -> bool:
    """Whether each line of a log begins with `start`, as far as a crash has left it whole."""
    lines = path.read_bytes().replace(b"\0", b"").splitlines()
    return all(start.startswith(line[: len(start)]) for line in lines)


def checksum(path: Path) -> str:
    """A file's SHA-256, in hex."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
