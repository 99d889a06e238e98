"""The resume state's file: tensors and JSON in safetensors, under one checksum.

A state is saved before its step's evaluation. If the run then finishes, a small file beside the
state, step-N.finished.json, holds the final progress, and the tensors need no second write.
Without that file the state is still whole, and a resume repeats the evaluation.
"""

import json
import logging
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from detkit.config.resolver import validate_stored
from detkit.data.annotations import Fingerprint
from detkit.data.seen import SeenImages
from detkit.engine.schedule import Progress
from detkit.errors import WeightsError, require_known_format
from detkit.files import write_text
from detkit.sharing import portable
from detkit.structures.category import Category
from detkit.weights.file import (
    STATE_KEY,
    Checkpoint,
    as_bytes,
    finite_copies,
    read_metadata,
    read_safetensors,
    write_safetensors,
)

log = logging.getLogger(__name__)
FORMAT_VERSION = 2
MODEL_PREFIX = "model/"


@dataclass(frozen=True)
class State:
    """All that a run needs to continue exactly as if it had never stopped."""

    weights: Checkpoint  # those that are being trained, not their EMA
    train_step: dict[str, Tensor]  # its state_dict
    progress: Progress
    data: dict[str, Fingerprint]  # by split


def write_state(state: State, path: Path) -> str:
    """Save a state, and return its checksum. Raises a WeightsError if a tensor is not finite."""
    weights = {MODEL_PREFIX + name: tensor for name, tensor in state.weights.tensors.items()}
    tensors = finite_copies(weights | state.train_step, path)
    header = json.dumps(
        {
            "format_version": FORMAT_VERSION,
            "config": portable(state.weights.config.model_dump(mode="json")),
            "classes": state.weights.classes,
            "progress": asdict(state.progress),
            "data": state.data,
            "seen": state.weights.seen._asdict(),
        }
    )
    checksum = _checksum(tensors, header)

    write_safetensors(tensors, {STATE_KEY: header, "checksum": checksum}, path)
    return checksum


def mark_finished(path: Path, state_checksum: str, progress: Progress) -> None:
    """Give the state at `path` the progress with which its run has finished."""
    fields = asdict(progress)
    content = {"progress": fields, "checksum": _progress_checksum(fields, state_checksum)}
    write_text(finished_file(path), json.dumps(content) + "\n")


def read_state(path: Path) -> State:
    """Read a state, with the final progress if it has one. Raises a WeightsError if damaged."""
    tensors, metadata = read_safetensors(path)
    checksum = _checksum(tensors, metadata.get(STATE_KEY, ""))
    if metadata.get("checksum") != checksum:
        raise WeightsError("its checksum does not match", path)
    header = json.loads(metadata[STATE_KEY])
    require_known_format(header["format_version"], FORMAT_VERSION, path)

    names = [name for name in tensors if name.startswith(MODEL_PREFIX)]
    weights = {name.removeprefix(MODEL_PREFIX): tensors.pop(name) for name in names}

    if header["format_version"] == 1:  # its run goes on with the pixels that it had; `predict` does see alpha
        header["config"]["model"]["input"]["extra_bands"] = "ignore"
    config = validate_stored(header["config"])
    classes = tuple(Category(*row) for row in header["classes"])
    progress = _read_final_progress(path, checksum) or _progress(header["progress"])
    seen = SeenImages(**header.get("seen", {}))
    return State(Checkpoint(weights, config, classes, seen=seen), tensors, progress, _fingerprints(header))


def read_fingerprints(path: Path) -> dict[str, Fingerprint]:
    """A state's `data`, without its tensors; nothing if it is damaged."""
    with suppress(WeightsError, ValueError, KeyError, TypeError):
        return _fingerprints(json.loads(read_metadata(path)[STATE_KEY]))
    return {}


def finished_file(state_path: Path) -> Path:
    """Where `mark_finished` writes."""
    return state_path.with_suffix(".finished.json")


def _fingerprints(header: dict[str, Any]) -> dict[str, Fingerprint]:
    return {split: Fingerprint(*row) for split, row in header["data"].items()}


def _progress(fields: dict[str, Any]) -> Progress:
    """Read a stored progress. Each field that only format 1 has is migrated here."""
    fields = dict(fields)
    if "half precision" in (fields.pop("fast_paths", None) or ()):  # that meant bfloat16 on a CPU
        fields["precision"] = "bf16"

    # Format 1 spread the learning rate's curve, from an anchor on it, evenly over the steps to `fitted_steps`.
    fields.pop("skipped_evaluation", None)
    anchor_step = fields.pop("anchor_step", 0)
    anchor_share = fields.pop("anchor_fraction", 0.0)
    if fields.get("fitted_steps") and "time_share" not in fields:
        done = (fields["step"] - anchor_step) / (fields["fitted_steps"] - anchor_step)
        fields["time_share"] = anchor_share + (1 - anchor_share) * done
    return Progress(**fields)


def _read_final_progress(state_path: Path, state_checksum: str) -> Progress | None:
    path = finished_file(state_path)
    if not path.is_file():
        return None

    with suppress(ValueError, KeyError, TypeError):
        content = json.loads(path.read_bytes())
        if content["checksum"] == _progress_checksum(content["progress"], state_checksum):
            return _progress(content["progress"])
    log.warning("%s is damaged, so the last evaluation is repeated", path)
    return None


def _checksum(tensors: Mapping[str, Tensor], header: str) -> str:
    """safetensors notices a file that is cut short, but not a changed byte."""
    checksum = zlib.crc32(header.encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        checksum = zlib.crc32(as_bytes(tensor), checksum)
    return f"{checksum:08x}"


def _progress_checksum(fields: dict[str, Any], state_checksum: str) -> str:
    """It covers the state's checksum too, so the progress fits no other state."""
    return _checksum({}, state_checksum + json.dumps(fields))
