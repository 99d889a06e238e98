"""Reads and writes detkit's weight file.

It is a safetensors file of plain tensors. Its metadata holds the config and the classes, so the
file alone rebuilds the model. People share it, so the config's paths are cut to their last names.
While it lies in its run's folder, the run's config.yaml has the whole ones.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from detkit.config.data import DataConfig
from detkit.config.resolver import read_config_file, validate_stored
from detkit.config.schema import Config
from detkit.config.source import Tree
from detkit.data.seen import NOTHING_SEEN, SeenImages
from detkit.data.shapes import SHAPES
from detkit.errors import ConfigError, DataError, WeightsError, require_known_format
from detkit.files import AtomicWrite, atomic_write
from detkit.sharing import is_hidden, recalled, shareable
from detkit.structures.category import Category

FORMAT_VERSION = 1
METADATA_KEY = "detkit"  # the metadata entry of a weight file
STATE_KEY = "detkit_resume"  # the metadata entry of a resume state
CONFIG = "config.yaml"  # in a run's folder
RESOLVED_CONFIG = "config.resolved.yaml"  # every setting, where config.yaml is the user's


@dataclass(frozen=True)
class Checkpoint:
    """The content of a weight file: a detector's state dict, and all that rebuilds the detector."""

    tensors: dict[str, Tensor]
    config: Config
    classes: tuple[Category, ...]
    metrics: dict[str, Any] = field(default_factory=dict)  # its scores, if it is a run's best
    threshold: float | None = None  # the score threshold that an evaluation has chosen
    anchors_are_assumed: bool = False  # another framework's file may not say which it was trained with
    seen: SeenImages = NOTHING_SEEN
    mask_quality: float | None = None  # the ratio of the thresholds with and without rescoring


def write_checkpoint(checkpoint: Checkpoint, path: Path, write: AtomicWrite = atomic_write) -> None:
    """Write a weight file atomically. Raises a WeightsError if a tensor is not finite."""
    header = {
        "format_version": FORMAT_VERSION,
        "config": shareable(checkpoint.config.model_dump(mode="json")),
        "classes": [category._asdict() for category in checkpoint.classes],
        "metrics": checkpoint.metrics,
        "threshold": checkpoint.threshold,
        "mask_quality": checkpoint.mask_quality,
        "seen": checkpoint.seen._asdict(),
    }
    tensors = finite_copies(checkpoint.tensors, path)
    write_safetensors(tensors, {METADATA_KEY: json.dumps(header)}, path, write)


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a whole weight file. Raises a WeightsError if it is missing or damaged."""
    tensors, metadata = read_safetensors(path)
    with _parsed_header(metadata, path) as header:
        classes = tuple(Category(row["id"], row["name"]) for row in header["classes"])
        config = validate_stored(_with_paths(header["config"], path))
        metrics = header.get("metrics", {})
        seen = SeenImages(**header.get("seen", {}))
        threshold, mask_quality = header.get("threshold"), header.get("mask_quality")
        return Checkpoint(tensors, config, classes, metrics, threshold, seen=seen, mask_quality=mask_quality)


def require_dataset(data: DataConfig, split: str, checkpoint: str | Path) -> None:
    """Raise a DataError that asks for `--data`, unless the dataset to use the weights on is there."""
    sources = data.val if split == "val" and data.val else data.train
    if not sources:
        raise DataError("the weights name no dataset", checkpoint, "give --data")
    for source in sources:
        if is_hidden(source):
            what = f"only the {CONFIG} of their run says where the weights' dataset {Path(source).name} is"
            raise DataError(what, checkpoint, "give --data, or use the weights in their run's folder")
        path = Path(source).expanduser().absolute()
        if source != SHAPES and not path.exists():
            raise DataError("the dataset does not exist", path, "give --data an annotation file or a dataset folder")


def read_metrics(path: Path) -> dict[str, Any]:
    """Read the metrics stored in a weight file, without its tensors.

    Only a run's best has any. Raises a WeightsError if the file is missing or damaged.
    """
    with _parsed_header(read_metadata(path), path) as header:
        return dict(header.get("metrics", {}))


def is_checkpoint(path: Path) -> bool:
    """Whether a file is one of detkit's weight files. A resume state raises a WeightsError."""
    if not is_safetensors(path):
        return False

    metadata = read_metadata(path)
    if STATE_KEY in metadata:
        fix = "use --resume, or the run's last.safetensors"
        raise WeightsError("this is a resume state, not a weight file", path, fix)
    return METADATA_KEY in metadata


def finite_copies(tensors: Mapping[str, Tensor], path: Path) -> dict[str, Tensor]:
    """Make tensors ready for `write_safetensors`: detached, on the CPU and contiguous.

    One that is so already shares its memory with the result. Raises a WeightsError that names
    `path`, where they were to be saved, if any value is not finite.
    """
    copies = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    for name, tensor in copies.items():
        if not _is_finite(tensor):
            what = f"{name} is not finite, so the weights were not saved"
            raise WeightsError(what, path, "lower the learning rate")
    return copies


def write_safetensors(
    tensors: dict[str, Tensor], metadata: dict[str, str], path: Path, write: AtomicWrite = atomic_write
) -> None:
    """Write contiguous CPU tensors to a safetensors file atomically, straight from their memory.

    The library's `save` copies all tensors first. Its `save_file` hides the operating system's
    errors, and gives a file that only its owner can read.
    """
    # With the widest types first, every tensor starts at a multiple of its element size.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())

    header: dict[str, Any] = {"__metadata__": metadata}
    offset = 0
    for name, tensor in ordered:
        header[name] = {
            "dtype": _dtype_name(tensor.dtype),
            "shape": tensor.shape,
            "data_offsets": (offset, offset + tensor.nbytes),
        }
        offset += tensor.nbytes

    header_bytes = json.dumps(header).encode()
    header_bytes += b" " * (-len(header_bytes) % 8)  # so that the data is aligned to 8 bytes
    with write(path) as temporary, temporary.open("wb") as file:
        file.write(len(header_bytes).to_bytes(8, "little"))
        file.write(header_bytes)
        file.writelines(as_bytes(tensor) for _, tensor in ordered)


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Read the tensors and the metadata of any safetensors file, or raise a WeightsError."""
    with _opened(path) as file:
        names = file.keys()
        tensors = {name: file.get_tensor(name) for name in names}
        return tensors, file.metadata() or {}


def read_metadata(path: Path) -> dict[str, str]:
    """As `read_safetensors`, without the tensors."""
    with _opened(path) as file:
        return file.metadata() or {}


def is_safetensors(path: Path) -> bool:
    """Whether, by its content, a file is in the safetensors format."""
    # It starts with the header's length in eight little-endian bytes, of which the last three are
    # zero for any real header. Then comes the header's JSON.
    with path.open("rb") as file:
        start = file.read(9)
    return start[5:] == b"\0\0\0{"


def as_bytes(tensor: Tensor) -> memoryview:
    """View the memory of a contiguous CPU tensor as bytes, without a copy."""
    return tensor.flatten().view(torch.uint8).numpy().data


def _with_paths(stored: Tree, weights: Path) -> Tree:
    """A weight file's settings, with the whole paths that the config beside it has for them."""
    for name in (RESOLVED_CONFIG, CONFIG):
        with suppress(ConfigError):  # it is missing, or another program's
            return recalled(stored, read_config_file(weights.resolve().with_name(name)).tree)
    return stored


def _is_finite(tensor: Tensor) -> bool:
    if tensor.numel() == 0:
        return True
    extremes = torch.stack(tensor.aminmax())  # a NaN anywhere shows in both
    return bool(extremes.isfinite().all())


def _dtype_name(dtype: torch.dtype) -> str:
    """Spell a type as safetensors does: F32, BF16, I64, U8, BOOL and so on."""
    name = str(dtype).removeprefix("torch.")
    return name.replace("float", "f").replace("uint", "u").replace("int", "i").upper()


@contextmanager
def _parsed_header(metadata: Mapping[str, str], path: Path) -> Iterator[dict[str, Any]]:
    """Parse detkit's metadata. If the block meets a missing or mistyped entry, report damage."""
    try:
        header = json.loads(metadata[METADATA_KEY])
        require_known_format(header["format_version"], FORMAT_VERSION, path)
        yield header
    except (ValueError, KeyError, TypeError) as error:
        what = f"the weights' header is damaged: {error!r}"
        raise WeightsError(what, path, "copy the file again") from None


@contextmanager
def _opened(path: Path) -> Iterator[safe_open]:
    """Open a safetensors file. A failure to open it, or to read in the block, is a WeightsError."""
    try:
        # The default maps the file. That refuses a path that is not UTF-8, and while a tensor
        # lived, Windows could not replace or delete the file.
        with safe_open(path, "pt", backend="pread") as file:
            yield file
    except (SafetensorError, OSError) as error:
        what = f"the weights cannot be read ({error})"
        raise WeightsError(what, path, "copy the file again: it is cut short or damaged") from None
