"""Finds the state dict in a weight file, whatever it was saved with and wrapped in.

`.pth` and `.pkl` files are read without running any code that they name.
"""

import codecs
import io
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from detkit.errors import WeightsError, abridge
from detkit.weights.file import is_safetensors, read_safetensors
from detkit.weights.foreign.tensors import Tensors

ZIP_START = b"PK"  # `torch.save` has written zip files since PyTorch 1.6
LEGACY_PTH_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")  # what it wrote before
PICKLE_STARTS = (b"\x80", b"(d", b"}")  # protocols 2 and up, and a dict in protocols 0 and 1
LFS_POINTER_START = b"version https://git-lfs"

# Where a checkpoint with several sets of weights keeps the model's own.
MODEL_KEYS = ("model", "state_dict", "model_state_dict")
MAX_DICT_DEPTH = 2
MAX_MODULE_DEPTH = 16


class Inert:
    """Stands in for a pickled object of any class, and only keeps what the file gives it."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        self.state = state


class PickledArray(Inert):
    """Stands in for a NumPy array.

    NumPy's own classes are kept out, since an array of objects can point anywhere in memory.
    """

    def tensor(self) -> Tensor:
        """Copy the array into a tensor. Only floats, integers and booleans are accepted."""
        if self.state is None:  # pickle protocol 5
            data, dtype, shape, order = self.arguments[:4]
        else:
            shape, dtype, is_fortran, data = self.state[-4:]
            order = "F" if is_fortran else "C"

        # `dtype` is an Inert too. Its byte order and its name make a code such as "<f4".
        type_code = f"{dtype.state[1]}{dtype.arguments[0]}"
        if not re.fullmatch(r"[<>|=][fiub]\d", type_code):
            raise pickle.UnpicklingError(f"it holds an array of type {type_code}")

        if isinstance(data, str):  # pickled by Python 2
            data = data.encode("latin1")
        array = np.frombuffer(data, type_code).reshape(shape, order=order)
        native = array.astype(array.dtype.newbyteorder("="), order="C")
        return torch.from_numpy(native)


class _InertMapping:
    """Stands in for dict's subclasses: torch's unpickler puts items only into the plain kinds."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def load_pth(path: Path) -> object:
    """Load a file from `torch.save`, with `weights_only=True`.

    Training scripts save more than tensors: arguments, NumPy scores, whole modules. In a zip file,
    the format since PyTorch 1.6, those become Inert.
    """
    foreign_names: list[str] = []
    if zipfile.is_zipfile(path):
        foreign_names = torch.serialization.get_unsafe_globals_in_checkpoint(path)

    stand_ins: list[Any] = [(_stand_in_for(name), name) for name in foreign_names]
    with torch.serialization.safe_globals(stand_ins), path.open("rb") as file:
        return torch.load(file, map_location="cpu", weights_only=True)


def _stand_in_for(class_name: str) -> type:
    is_mapping = re.search(r"(?i)dict$|CfgNode$", class_name)
    return _InertMapping if is_mapping else Inert


class _ArrayUnpickler(pickle.Unpickler):
    """Loads a plain pickle, such as detectron2's model zoo has, with stand-ins for what arrays and tensors need."""

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on whatever it is handed. So it gets a new lambda each time,
        # and never a function that other code uses.
        package = module.partition(".")[0]
        match package, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "numpy", "_reconstruct" | "_frombuffer":
                return PickledArray
            case "numpy", "ndarray" | "dtype" | "scalar":
                return Inert
            case "_codecs", "encode":  # how protocol 2 spells bytes
                return lambda text, _encoding: codecs.encode(text, "latin1")
            case "torch", "_load_from_bytes":
                return lambda content: torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
            case "torch", "_rebuild_tensor_v2":
                return lambda *arguments: _rebuild_tensor(*arguments)
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, and detkit runs no code from a file")


def _rebuild_tensor(
    storage: Any, offset: int, shape: Sequence[int], stride: Sequence[int], _requires_grad: bool, _hooks: object
) -> Tensor:
    """Rebuild a pickled tensor. `as_strided` refuses one that reaches outside its storage."""
    flat = torch.empty(0, dtype=storage.dtype).set_(storage)
    return flat.as_strided(shape, stride, offset)


def read_state(path: Path) -> Tensors:
    """Read the state dict from a safetensors, `.pth` or `.pkl` file, without running its code.

    A prefix that all names share, such as DDP's `module.`, is removed. Raises a WeightsError if the
    file cannot be read, holds no tensors, or holds values that are not finite.
    """
    try:
        content = _load(path)
        state = _find_tensors(content)
    except WeightsError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        fix = "copy the file again if it is cut short; or save only the tensors, as torch.save(model.state_dict(), ...)"
        raise WeightsError(f"the weights cannot be read: {_reason(error)}", path, fix) from None

    if not state:
        found = f"the keys {abridge(content)}" if isinstance(content, dict) else f"a {type(content).__name__}"
        raise WeightsError(f"the file holds no named tensors, only {found}", path, "give a model's state dict")

    not_finite = [name for name, tensor in state.items() if not tensor.isfinite().all()]
    if not_finite:
        what = f"{abridge(not_finite, 3)} is not finite"
        raise WeightsError(what, path, "use a checkpoint from before the run diverged")
    return _without_prefix(state)


def describe(state: Tensors) -> str:
    """Summarise a state dict by its top-level modules, so that a user can recognise their file."""
    groups = []
    for name in state:
        modules = name.split(".")[:-1]
        groups.append(".".join(modules[:2]) or name)
    return f"{len(state)} tensors, in {abridge(dict.fromkeys(groups), 8)}"


def _load(path: Path) -> object:
    """Load a file in the format that its first bytes show, whatever its suffix."""
    with path.open("rb") as file:
        start = file.read(64)

    if is_safetensors(path):
        tensors, _ = read_safetensors(path)
        return tensors
    if start.startswith(ZIP_START) or LEGACY_PTH_MAGIC in start:
        return load_pth(path)
    if start.startswith(PICKLE_STARTS):
        with path.open("rb") as file:
            return _ArrayUnpickler(file, encoding="latin1").load()

    if start.startswith(LFS_POINTER_START):
        raise WeightsError("this is a Git LFS pointer, not the weights", path, "run git lfs pull")
    fix = "give a .safetensors, .pth or .pkl file"
    if not start:
        raise WeightsError("the weight file is empty", path, fix)
    raise WeightsError(f"this is not a weight file: it starts with {start[:32]!r}", path, fix)


def _reason(error: Exception) -> str:
    """Extract the cause from a loading error. torch's starts with advice to turn protection off."""
    message = str(error)
    refused_name = re.search(r"(?i)unsupported global:? (?:GLOBAL )?(\S+)", message)
    if refused_name:
        return f"it asks to run {refused_name[1]}, and detkit runs no code from a file"

    cause = message.rpartition("WeightsUnpickler error:")[2].strip()
    first_line = cause.partition("\n")[0]
    return first_line.partition(". ")[0]


def _find_tensors(content: object, depth: int = 0) -> Tensors:
    """Find the largest set of named tensors in nested dicts.

    A training checkpoint also holds others, such as the optimiser's state and the EMA's weights.
    """
    if isinstance(content, Inert):
        return _module_tensors(content)
    if not isinstance(content, dict) or depth > MAX_DICT_DEPTH:
        return {}

    # `max` takes the first of equally large sets, so the model's own keys come before the others.
    keys = sorted(content, key=lambda key: key not in MODEL_KEYS)
    candidates = [_tensor_entries(content)]
    candidates += [_find_tensors(content[key], depth + 1) for key in keys]
    return max(candidates, key=len)


def _tensor_entries(content: dict[object, object]) -> Tensors:
    """Take the tensors and arrays that a dict holds directly, under names."""
    tensors = {}
    for name, value in content.items():
        if not isinstance(name, str):
            continue
        if isinstance(value, Tensor):
            tensors[name] = value.detach()
        elif isinstance(value, PickledArray):
            tensors[name] = value.tensor()
    return tensors


def _module_tensors(module: object, depth: int = 0) -> Tensors:
    """Collect what `state_dict()` would give for a whole pickled module."""
    if depth > MAX_MODULE_DEPTH:
        raise ValueError("its modules contain themselves")
    if not isinstance(module, Inert) or not isinstance(module.state, dict):
        return {}

    # These keys are how every saved `nn.Module` is laid out in its file.
    attributes = module.state
    own = attributes.get("_parameters", {}) | attributes.get("_buffers", {})
    tensors = {name: value.detach() for name, value in own.items() if isinstance(value, Tensor)}
    for prefix, child in attributes.get("_modules", {}).items():
        for name, tensor in _module_tensors(child, depth + 1).items():
            tensors[f"{prefix}.{name}"] = tensor
    return tensors


def _without_prefix(state: Tensors) -> Tensors:
    """Remove what wrappers add to names: torch.compile's `_orig_mod.`, and any shared prefix."""
    state = {name.replace("_orig_mod.", ""): tensor for name, tensor in state.items()}
    while _has_shared_prefix(state):
        state = {name.partition(".")[2]: tensor for name, tensor in state.items()}
    return state


def _has_shared_prefix(state: Tensors) -> bool:
    first_parts = {name.partition(".")[0] for name in state}
    return len(first_parts) == 1 and all("." in name for name in state)
