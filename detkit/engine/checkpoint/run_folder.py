"""A run's folder: the names of its files, which of them are detkit's, and the lock that keeps other runs out."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import yaml
from filelock import FileLock, Timeout

from detkit.config.resolver import dump_tree
from detkit.data.formats.coco import is_written_coco, write_coco
from detkit.data.preparation import Splits
from detkit.distributed.launch import Launch
from detkit.engine.checkpoint.failed_step import RECORD_KEY
from detkit.engine.writers import ROWS_FILE
from detkit.errors import DetkitError, RunError
from detkit.files import RUNS, new_run_folder, partial_files, write_text
from detkit.outputs import Output, are_rows, starts_with
from detkit.report.page import is_report
from detkit.sharing import path_from, shareable_text
from detkit.weights.file import CONFIG, METADATA_KEY, RESOLVED_CONFIG, STATE_KEY, read_metadata, read_metrics

APPLIED_CONFIG = "resume/applied-config.yaml"  # what the user's config.yaml said at the last start
BEST = "best.safetensors"
LAST = "last.safetensors"
BEST_METRICS = "metrics.json"
REPORT = "report.html"
HELD_OUT = "held_out.json"
DROPPED = "dropped.txt"
LOCK = ".detkit.lock"
LOCK_SECONDS = 2  # a killed run's loader workers hold its lock for a moment
LAUNCHES = ".launches"  # the ids of the torchrun commands that are writing to the folder

STATES = "resume/step-*.safetensors"
FINISHED_STATES = "resume/step-*.finished.json"
FAILED_STEPS = "failed-step-*.safetensors"
METADATA_KEYS = {BEST: METADATA_KEY, LAST: METADATA_KEY, STATES: STATE_KEY, FAILED_STEPS: RECORD_KEY}

# What any run may write, beside its config.yaml and its states.
RUN_FILES = (BEST, LAST, ROWS_FILE, BEST_METRICS, REPORT, RESOLVED_CONFIG, APPLIED_CONFIG, LAUNCHES)


@dataclass(frozen=True)
class RunFolder:
    """Where a run's files are, and whether it `resumes` from those that are there already."""

    path: Path
    resumes: bool

    @property
    def config(self) -> Path:
        return self.path / CONFIG

    @property
    def best(self) -> Path:
        return self.path / BEST

    @property
    def last(self) -> Path:
        return self.path / LAST

    def state(self, step: int) -> Path:
        """The path of the resume state after a step."""
        return self.path / "resume" / f"step-{step:07}.safetensors"

    def states(self) -> list[Path]:
        """The resume states that exist, the newest first."""
        paths = [path for path in self.path.glob(STATES) if re.fullmatch(r"step-[0-9]+", path.stem)]
        return sorted(paths, key=self.step_of, reverse=True)

    @staticmethod
    def step_of(state: Path) -> int:
        return int(state.stem.removeprefix("step-"))


def fold_folder(run: Path, fold: int) -> Path:
    """The run folder of a fold, counted from 1."""
    return run / f"fold-{fold}"


@contextmanager
def claim_folder(
    out: str | Path | None, name: str | None, resume: bool, launches: Sequence[Launch]
) -> Iterator[RunFolder]:
    """Choose a run's folder, make it, and hold its lock for the length of the block.

    The folder is `out`; or else a new one of runs/NAME, runs/NAME-2, ...; or, to resume, the
    latest of those. If torchrun has restarted one of the `launches`, their run resumes by itself.
    Raises an error if another run is using the folder, or if a run or a file of the user's would
    be overwritten.
    """
    folder = _choose(out, name, resume, launches)
    path = folder.path
    if path.is_file():
        raise RunError("the run folder is a file", path, "choose another --out")

    new_folders = [one for one in (path, *path.parents) if not one.exists()]
    path.mkdir(parents=True, exist_ok=True)
    try:
        with _lock(path):
            _claim_files(folder)
            write_text(path / LAUNCHES, "\n".join({launch.id for launch in launches}))
            yield folder
    finally:
        _remove_if_unused(new_folders)


def _choose(out: str | Path | None, name: str | None, resume: bool, launches: Sequence[Launch]) -> RunFolder:
    candidates = [Path(out).expanduser()] if out else [config.parent for config in RUNS.glob(f"*/{CONFIG}")]

    # A restart resumes only its own launch's run: the first attempt may have failed because the
    # folder was another's.
    if any(launch.has_restarted for launch in launches):
        for path in candidates:
            if _was_claimed_by(launches, path):
                return RunFolder(path, resumes=True)

    if out:
        return RunFolder(candidates[0], resume)

    named = [path for path in candidates if name is None or _is_run_of(name, path)]
    if resume and named:
        return RunFolder(max(named, key=_last_start), resumes=True)
    return RunFolder(new_run_folder(name or "train"), resume)


def _last_start(path: Path) -> float:
    configs = (path / CONFIG, path / RESOLVED_CONFIG)
    return max(config.stat().st_mtime for config in configs if config.exists())


def _was_claimed_by(launches: Sequence[Launch], path: Path) -> bool:
    if not (path / LAUNCHES).is_file():
        return False
    ids = (path / LAUNCHES).read_text("utf-8", errors="replace").split()
    return any(launch.id in ids for launch in launches)


def _is_run_of(name: str, path: Path) -> bool:
    """Whether the folder is NAME, NAME-2, ..."""
    without_number = path.name.rstrip("0123456789")[:-1]
    return name in (path.name, without_number)


def _claim_files(folder: RunFolder) -> None:
    """Refuse what the run must not replace, and clear away what a killed one left half written."""
    output = run_output(folder.path)
    paths = [folder.path / name for name in RUN_FILES]
    if not folder.resumes:
        _refuse_to_overwrite_a_run(folder, output)
        paths += [folder.config, *folder.states()]
    elif not folder.config.is_file():  # a file is read, and stays as it is if it is the user's
        paths.append(folder.config)
    finished_states = folder.path.glob(FINISHED_STATES) if not folder.states() else ()
    output.claim([*paths, *finished_states])

    for place in (folder.path, folder.path / "resume"):
        for half_written, target in partial_files(place).items():
            if any(target.match(pattern) for pattern in (CONFIG, "resume/step-*", FAILED_STEPS)):
                half_written.unlink()


def _refuse_to_overwrite_a_run(folder: RunFolder, output: Output) -> None:
    """A run that ended before it had saved any training is no loss, and simply starts again."""
    trained_states = [path for path in folder.states() if path != folder.state(0)]
    for path in (folder.best, folder.last, *trained_states):
        if output.owns(path):
            fix = "choose another --out, or add --resume to continue that run"
            raise RunError(f"this would overwrite an earlier run's {path.name}", folder.path, fix)


def _lock(path: Path) -> AbstractContextManager[object]:
    """The system frees the lock when its process dies, so it is never stale."""
    try:
        return FileLock(path / LOCK).acquire(LOCK_SECONDS)
    except Timeout:
        raise RunError("another run is writing to this folder", path, "stop it, or choose another --out") from None


def _remove_if_unused(new_folders: list[Path]) -> None:
    """A run that was refused leaves no folder behind. The run's own comes first in the list."""
    if not new_folders:
        return
    with suppress(OSError):
        entries = list(new_folders[0].iterdir())
        if any(entry.name not in (LOCK, LAUNCHES) for entry in entries):
            return
        for entry in entries:
            entry.unlink()
        for folder in new_folders:
            folder.rmdir()


def run_output(folder: Path) -> Output:
    """The owner of the files of the run in `folder`.

    Resume states, failed steps, the report and the log are not in the outputs list, since they are
    large or grow. They are recognised by their content. So are the other files where the list is
    missing, because such a run must still resume: it may have been copied without its hidden files.
    """
    return Output(folder, "train", partial(_is_run_file, folder))


def _is_run_file(folder: Path, path: Path) -> bool:
    with suppress(DetkitError, ValueError, KeyError, yaml.YAMLError):
        return _is_known_by_content(path) or (_has_saved(folder) and _is_as_written(folder, path))
    return False


def _is_known_by_content(path: Path) -> bool:
    """Whether the content alone shows that a run wrote the file."""
    for pattern, key in METADATA_KEYS.items():
        if path.match(pattern):
            return key in read_metadata(path)
    if path.match(FINISHED_STATES):
        return starts_with(path, b'{"progress": {')
    if path.name == REPORT:
        return is_report(path)
    if path.name == LAUNCHES:
        return _all_lines_match(path, rb"[^/]*/\d+/[^/]*")
    return path.name == ROWS_FILE and path.stat().st_size == 0


def _has_saved(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in (STATES, BEST, LAST))


def _is_as_written(folder: Path, path: Path) -> bool:
    """Whether a file has the form that a run gives it. Outside a run that would prove little."""
    if path.name == ROWS_FILE:
        return are_rows(path, b'{"step": ')
    if path.name == HELD_OUT:
        return is_written_coco(path)
    if path.name == DROPPED:
        return _all_lines_match(path, rb"[a-z_]+: .*")

    text = path.read_text(encoding="utf-8")
    if path.name == BEST_METRICS:
        return json.loads(text) in map(read_metrics, folder.glob("best*.safetensors"))
    if path.name == CONFIG and ((folder / RESOLVED_CONFIG).exists() or not text.startswith("version: ")):
        return False
    return path.suffix == ".yaml" and text == dump_tree(yaml.safe_load(text))


def _all_lines_match(path: Path, pattern: bytes) -> bool:
    return all(re.fullmatch(pattern, line) for line in path.read_bytes().splitlines())


def claim_data_decisions(folder: RunFolder, splits: Splits) -> None:
    """Raise an error if a file of the user's is where `write_data_decisions` will write."""
    is_needed = {DROPPED: bool(splits.dropped), HELD_OUT: splits.is_held_out}
    run_output(folder.path).claim(folder.path / name for name in is_needed if is_needed[name])


def write_data_decisions(folder: RunFolder, splits: Splits, datasets: Sequence[str]) -> None:
    """Write dropped.txt and held_out.json, if records were dropped or images were held out."""
    output = run_output(folder.path)
    if not folder.resumes:  # an attempt that failed may have had other data
        output.remove([folder.path / DROPPED, folder.path / HELD_OUT])

    if splits.dropped:
        lines = "".join(f"{line}\n" for line in splits.dropped)
        output.write_text(folder.path / DROPPED, shareable_text(lines, datasets))

    if splits.is_held_out:
        images = splits.truth.images
        names = [path_from(folder.path, image.path) if image.path else image.file_name for image in images]
        write_coco(splits.truth, names, folder.path / HELD_OUT, output.atomic_write)
