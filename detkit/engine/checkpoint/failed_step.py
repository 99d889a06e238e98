"""The file that holds the batches on which a device failed, for `detkit replay`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from detkit.errors import RunError, require_known_format
from detkit.sharing import shareable_names
from detkit.structures.batch import Batch, Extras, PackedMasks, Targets
from detkit.weights.file import read_safetensors, write_safetensors

FORMAT_VERSION = 1
RECORD_KEY = "detkit_batches"


def write_record(batches: Sequence[tuple[int, Batch]], path: Path) -> None:
    """Save (step, batch) pairs. The batches are on the CPU."""
    tensors = {}
    rows = []
    for number, (step, batch) in enumerate(batches):
        for name, tensor in batch.tensors().items():
            tensors[f"{number}/{name}"] = tensor.contiguous()
        rows.append({"step": step, "names": shareable_names(batch.names), "seed": int(batch.seed)})

    header = json.dumps({"format_version": FORMAT_VERSION, "batches": rows})
    write_safetensors(tensors, {RECORD_KEY: header}, path)


def read_record(path: Path) -> list[tuple[int, Batch]]:
    """The (step, batch) pairs in a failed-step-N.safetensors. Any other file raises an error."""
    fix = "give a run's failed-step-N.safetensors"
    if not path.is_file():
        raise RunError("there is no such file", path, fix)

    tensors, metadata = read_safetensors(path)
    try:
        header = json.loads(metadata[RECORD_KEY])
        require_known_format(header["format_version"], FORMAT_VERSION, path)
        rows = enumerate(header["batches"])
        return [(row["step"], _batch(tensors, number, row)) for number, row in rows]
    except (KeyError, ValueError, TypeError):
        raise RunError("this file is not a record of a failed step", path, fix) from None


def _batch(tensors: dict[str, Tensor], number: int, row: dict[str, Any]) -> Batch:
    """The inverse of `Batch.tensors`, for the batch with this `number` in the file."""

    def take(prefix: str) -> dict[str, Any]:
        names = [name for name in tensors if name.startswith(prefix)]
        return {name.removeprefix(prefix): tensors.pop(name) for name in names}

    # The longest prefixes come first, so that a shorter one gets only what is left.
    masks = PackedMasks(**take(f"{number}/targets.masks."))
    extras = Extras(take(f"{number}/targets.extras."))
    targets = Targets(**take(f"{number}/targets."), masks=masks, extras=extras)
    return Batch(**take(f"{number}/"), targets=targets, names=tuple(row["names"]), seed=row["seed"])
