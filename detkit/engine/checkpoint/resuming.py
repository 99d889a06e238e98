"""Finds the state that a run resumes from, and shows or refuses what has changed since."""

import itertools
import logging
import os
from collections.abc import Iterator
from typing import Any

from detkit.config.resolver import ConfigResolver
from detkit.config.schema import Config
from detkit.config.train import TrainConfig
from detkit.data.annotations import Fingerprint
from detkit.data.preparation import Splits
from detkit.data.shapes import SHAPES
from detkit.engine.checkpoint.run_folder import RunFolder
from detkit.engine.checkpoint.state_file import State, read_state
from detkit.engine.schedule import Progress, Schedule
from detkit.errors import RunError, WeightsError, abridge
from detkit.sharing import portable

log = logging.getLogger(__name__)
# The keys that a resume cannot change, each with its fix.
FIXED_KEYS = {
    "train.batch_size": "to save memory, raise train.accumulate, which keeps the batch size",
    "train.optimizer.type": "set it back",
    "train.folds": "set it back",
    "train.fold": "set it back",
}


def newest_state(folder: RunFolder) -> State | None:
    """The run's newest whole resume state, or None if the run has not got as far as saving.

    Raises a RunError if the run has trained, but no state is left.
    """
    states = folder.states()
    for path in states:
        try:
            return read_state(path)
        except WeightsError as error:
            log.warning("%s is damaged, so the state before it is tried: %s", path, error.what)

    where = folder.path / "resume"
    if states:
        raise RunError("every resume state is damaged", where, _new_run_fix(folder))
    if folder.best.exists() or folder.last.exists():
        raise RunError("the run has weights, but no resume state", where, _new_run_fix(folder))
    log.warning("%s has nothing to resume, so the run starts from its first step", folder.path)
    return None


def set_aside_damaged(folder: RunFolder, state: State) -> None:
    """Rename the states that are newer than `state` to *.damaged, since their steps come again."""
    step = state.progress.step
    for path in folder.states():
        if folder.step_of(path) > step:
            suffixes = itertools.chain([".damaged"], (f".damaged-{number}" for number in itertools.count(2)))
            names = map(path.with_suffix, suffixes)
            path.rename(next(name for name in names if not os.path.lexists(name)))


def resumed_config(resolver: ConfigResolver, folder: RunFolder, state: State) -> Config:
    """Resolve the config, and warn of each key that differs from the state's, or refuse it."""
    config = resolver.resolve()
    saved_tree = portable(state.weights.config.model_dump(mode="json"))
    for key, old, new in _differences(saved_tree, portable(config.model_dump(mode="json"))):
        if key in FIXED_KEYS:
            what = f"{key} cannot change from {old} to {new} in the middle of a run"
            where = resolver.merged().origin(key) or key
            raise RunError(what, where, f"{FIXED_KEYS[key]}; or {_new_run_fix(folder)}")
        log.warning("changed since the run was saved: %s was %s, and is now %s", key, old, new)
    return config


def check_data(splits: Splits, folder: RunFolder, state: State) -> None:
    """Refuse other classes than the state's, and warn of other images or labels."""
    saved_classes = {category.name for category in state.weights.classes}
    classes = {category.name for category in splits.classes}
    if classes != saved_classes:
        added = abridge(sorted(classes - saved_classes))
        removed = abridge(sorted(saved_classes - classes))
        what = f"the classes have changed: added [{added}], removed [{removed}]"
        raise RunError(what, splits.train.path, _new_run_fix(folder))

    for split in ("train", "val"):
        if _has_changed(split, splits, state):
            change = _describe_change(state.data.get(split), splits.fingerprints.get(split))
            if state.weights.config.train.folds:  # an image could move to a fold that has learnt from it
                raise RunError(f"the data of the folds has changed; {change}", folder.path, "start a new run")
            log.warning("changed since the run was saved: the %s split; %s", split, change)


def resumed_progress(schedule: Schedule, splits: Splits, folder: RunFolder, state: State) -> Progress:
    """The progress to continue with. A finished run stays so, unless `schedule` is now longer."""
    progress = state.progress
    step = progress.step
    if step > schedule.steps:
        what = f"the run has taken {step} steps, and is now set to only {schedule.steps}"
        raise RunError(what, folder.path, "raise train.epochs or train.max_steps")

    if _length(schedule.config) != _length(state.weights.config.train.for_one_model()):
        _refit(schedule, progress)
    if progress.is_finished and (limit := _reached_limit(schedule, progress)):
        log.warning("the run finished at step %d; to extend it, resume with a higher %s", step, limit)
        return progress

    if _has_changed("val", splits, state):
        _forget_best(folder, progress)

    length = _describe_length(schedule, progress)
    if progress.is_finished:
        log.info("extending the finished run from %d steps to %s; the learning rate warms up again", step, length)
        progress.extended_at = step
        progress.is_finished = False
    else:
        log.info("resuming %s after step %d of %s", folder.path, step, length)
    return progress


def _has_changed(split: str, splits: Splits, state: State) -> bool:
    old, new = state.data.get(split), splits.fingerprints.get(split)
    data = state.weights.config.data
    if old and new and {*data.train, *data.val} == {SHAPES}:
        # Each machine draws these itself, and OpenCV rounds a few pixels differently on each kind of CPU.
        return (old.images, old.objects) != (new.images, new.objects)
    return old != new


def _length(config: TrainConfig) -> tuple[float | None, ...]:
    return config.epochs, config.max_steps, config.max_minutes


def _refit(schedule: Schedule, progress: Progress) -> None:
    """The run has been given another length, so the time that it has used is another share of it."""
    minutes = schedule.config.max_minutes
    goes_by_time = progress.fitted_steps is not None or not schedule.has_stated_length
    progress.time_share = min(progress.seconds / (60 * minutes), 1) if minutes and goes_by_time else 0.0
    progress.fitted_steps = None


def _reached_limit(schedule: Schedule, progress: Progress) -> str | None:
    """The setting that keeps a finished run from going on, if any does."""
    if progress.step == schedule.steps:
        return "train.epochs or train.max_steps"

    minutes = schedule.config.max_minutes
    if minutes and (progress.step == progress.fitted_steps or progress.seconds >= 60 * minutes):
        return f"train.max_minutes than the {progress.seconds / 60:.3g} minutes that it has used"
    return "train.patience" if schedule.is_out_of_patience(progress) else None


def _describe_length(schedule: Schedule, progress: Progress) -> str:
    minutes = schedule.config.max_minutes
    if not minutes:
        return str(schedule.steps)
    timed = f"as many as fit into train.max_minutes={minutes:g} ({progress.seconds / 60:.3g} minutes are used)"
    return f"{schedule.steps}, or {timed}" if schedule.has_stated_length else timed


def _forget_best(folder: RunFolder, progress: Progress) -> None:
    """Scores on the old validation split do not compare with those on the new one."""
    progress.best_merit = None
    progress.stale_evaluations = 0

    set_aside = folder.path / f"best-until-step-{progress.step}.safetensors"
    if folder.best.is_file() and not set_aside.exists():
        folder.best.replace(set_aside)
        log.warning("scores on the old validation split do not compare, so its best weights are now %s", set_aside)


def _describe_change(old: Fingerprint | None, new: Fingerprint | None) -> str:
    before = old.describe() if old else "nothing"
    now = new.describe() if new else "nothing"
    if before == now:
        return f"it has other images or labels, though still {before}"
    return f"it was {before}, and is now {now}"


def _new_run_fix(folder: RunFolder) -> str:
    return f"start a new run in another --out, from model.weights={folder.last}"


def _differences(old: Any, new: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    """The dotted key, the old value and the new one, wherever two trees of settings differ."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            inner_key = f"{key}.{name}" if key else name
            yield from _differences(old.get(name), new.get(name), inner_key)
    elif old != new:
        yield key, old, new
