"""Reads `.pth` and `.pkl` files without running anything that they name."""

import codecs
import io
import pickle
import re
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch


class Inert:
    """Stands in for an object of any class, and keeps only the state that the file gives it."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        self.state = state


class _InertMapping:
    """For dict's subclasses: torch's unpickler puts items only into the plain kinds."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def load_pth(path: Path) -> object:
    """Training scripts save more than tensors: arguments, NumPy scores, whole modules. Those become Inert."""
    others = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
    stand_ins = [(_InertMapping if re.search(r"(?i)dict$|CfgNode$", name) else Inert, name) for name in others]
    with torch.serialization.safe_globals([*stand_ins]), path.open("rb") as file:
        return torch.load(file, map_location="cpu", weights_only=True)


def load_pkl(path: Path) -> object:
    """A plain pickle of containers and arrays, as detectron2's zoo has them. An array becomes a PickledArray."""
    with path.open("rb") as file:
        return _ArrayUnpickler(file, encoding="latin1").load()


class PickledArray(Inert):
    """NumPy's own classes are kept out, since an array of objects can point anywhere in memory."""

    def tensor(self) -> torch.Tensor:
        if self.state is None:  # pickle protocol 5
            data, dtype, shape, order = self.arguments[:4]
        else:
            shape, dtype, is_fortran, data = self.state[-4:]
            order = "F" if is_fortran else "C"
        if not re.fullmatch(r"[<>|=][fiub]\d", code := f"{dtype.state[1]}{dtype.arguments[0]}"):
            raise pickle.UnpicklingError(f"it holds an array of type {code}")
        return _tensor(data.encode("latin1") if isinstance(data, str) else data, code, shape, order)


def _tensor(data: Any, code: str, shape: Any, order: Any) -> torch.Tensor:
    array = np.frombuffer(data, code).reshape(shape, order=order)
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        match module.partition(".")[0], name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "numpy", "_reconstruct" | "_frombuffer":
                return PickledArray
            case "numpy", "ndarray" | "dtype" | "scalar":
                return Inert
            case "_codecs", "encode":  # how protocol 2 spells bytes
                return lambda text, _: codecs.encode(text, "latin1")
            case "torch", "_rebuild_tensor_v2":
                return lambda *arguments: torch._utils._rebuild_tensor_v2(*arguments)
            case "torch", "_load_from_bytes":
                return lambda content: torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, and detkit runs no code from a file")
