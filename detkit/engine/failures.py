"""Turns what torch and the system raise during a run into errors that say what to change."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from detkit.data.loading.batches import TrainingBatches
from detkit.distributed.world import World
from detkit.engine.checkpoint.failed_step import write_record
from detkit.engine.checkpoint.run_folder import run_output
from detkit.engine.micro_batching import micro_batchings
from detkit.engine.setup import RunSetup
from detkit.engine.step_loader import StepLoader
from detkit.engine.train_step import StepDoesNotFit
from detkit.errors import DetkitError, RunError, abridge, shell_quoted
from detkit.memory import is_out_of_memory
from detkit.structures.batch import Batch

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# Many of these failures are plain RuntimeErrors, so only their text identifies them.
DEVICE_ERROR = r"CUDA (driver )?error|HIP error|cuDNN error|CUBLAS_STATUS|CUDNN_STATUS|device-side assert"

MEMORY_FIX = "close other programs that use the memory, and --resume"
DEVICE_FIX = "run detkit doctor, and --resume with fast_paths=off, ops=portable and CUDA_LAUNCH_BLOCKING=1"
COMPILE_FIX = "it needs a C++ compiler, and Triton for a GPU; or turn it off"


@contextmanager
def explained(start: RunSetup, steps: StepLoader, world: World) -> Iterator[None]:
    """Raise a RunError in place of each known failure in the block, and let the others pass.

    If the memory or the device fails in a training step, its batches are saved for `detkit replay`.
    """
    try:
        yield
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        what = f"the run cannot be saved: {error.strerror}. What was saved before is intact"
        raise RunError(what, start.folder.path, "free some disk space, and --resume") from None
    except (RuntimeError, MemoryError) as error:
        explanation = _explain(error, start, steps.batches, world)
        if explanation is None:
            raise
        raise explanation from error


def _explain(error: Exception, start: RunSetup, batches: TrainingBatches, world: World) -> RunError | None:
    first_lines = str(error).strip().splitlines()[:2]
    text = " ".join(first_lines)[:300]
    step = world.step

    if is_out_of_memory(error):
        is_last_resort = isinstance(error, StepDoesNotFit)
        what = f"out of memory: {'the step cannot be split any further' if is_last_resort else text}"
        if step is None:
            return RunError(what, world.phase, MEMORY_FIX)
        return _with_record(what, _memory_fix(start, batches, world, is_last_resort), step, start, batches, world)

    if isinstance(error, torch.AcceleratorError) or re.search(DEVICE_ERROR, text):
        what = f"the device failed: {text}"
        if step is None:
            return RunError(what, world.phase, DEVICE_FIX)
        fix = f"if the replay passes, the data is not at fault: {DEVICE_FIX}"
        return _with_record(what, fix, step, start, batches, world)

    # The base class of torch.compile's errors has no public path. If its name changes, only the explanation is lost.
    if any(kind.__name__ == "TorchDynamoException" for kind in type(error).__mro__):
        return RunError(f"torch.compile failed: {text}", "train.compile", COMPILE_FIX)
    return None


def _with_record(what: str, fix: str, step: int, start: RunSetup, batches: TrainingBatches, world: World) -> RunError:
    """Save a failed step's batches, and return an error that says how to replay them."""
    rank = f"-rank-{world.rank}" if world.size > 1 else ""
    path = start.folder.path / f"failed-step-{step}{rank}.safetensors"
    try:
        recorded = _recent_batches(step, batches, world)
        run_output(start.folder.path).require_own([path])
        write_record(recorded, path)
    except (DetkitError, OSError, MemoryError) as error:
        return RunError(what, f"step {step}, whose batch could not be recorded ({error})", fix)

    failed = [batch for batch_step, batch in recorded if batch_step == step]
    where = f"step {step}, on {_describe(failed)}"
    command = f"detkit replay {shell_quoted(path)}"
    return RunError(what, where, f"{fix}\n  replay it on the CPU: {command}")


def _recent_batches(step: int, batches: TrainingBatches, world: World) -> list[tuple[int, Batch]]:
    """This rank's (step, batch) pairs, made anew, since nothing can be read from a failed device.

    A GPU reports a fault late, so the step before is included.
    """
    step_indices = range(max(step - 2, 0), step)  # counted from 0
    positions = batches.positions(step_indices, world.rank, world.size).ravel().tolist()
    return [(position // batches.parts + 1, batches[position]) for position in positions]


def _describe(batches: list[Batch]) -> str:
    images = abridge(name for batch in batches for name in batch.names)
    objects = sum(int(batch.targets.valid.sum()) for batch in batches)
    height, width = batches[0].images.shape[1:3]
    return f"{images} ({objects} objects, {width} x {height} px)"


def _memory_fix(start: RunSetup, batches: TrainingBatches, world: World, is_last_resort: bool) -> str:
    """Under SyncBN, or within the update, a run cannot split the step by itself."""
    config = start.config
    size_keys = "model.input.tiles.size" if config.model.input.tiles else "model.input.short_side and max_side"
    smaller = f"a lower {'augment.crop' if config.augment.crop else size_keys}"

    _, *leaner_ways = micro_batchings(config, world.size, batches.parts)
    if is_last_resort or not leaner_ways:
        return f"{MEMORY_FIX}; or --resume with {smaller}"
    way = leaner_ways[0]
    is_split = way.images < batches.images_each
    setting = f"train.accumulate={way.accumulate}" if is_split else "train.gradient_checkpointing=true"
    return f"--resume with {setting}, or {smaller}"
