"""Finds the state dict in a weight file, whatever it was saved with and wrapped in."""

import re
from collections import Counter
from pathlib import Path

from torch import Tensor

from detkit.errors import WeightsError, abridge
from detkit.weights.file import is_safetensors, read_safetensors
from detkit.weights.foreign.pickles import Inert, PickledArray, load_pkl, load_pth
from detkit.weights.foreign.tensors import Tensors

OLD_PTH_MARK = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
# Where a checkpoint with several sets of weights keeps the model's own.
USUAL_KEYS = ("model", "state_dict", "model_state_dict")
MAX_DEPTH = 16


def read_state(path: Path) -> Tensors:
    """The tensors by name, without a prefix that all of them share, such as DDP's `module.`."""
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
    if bad := [name for name, tensor in state.items() if not tensor.isfinite().all()]:
        raise WeightsError(f"{abridge(bad, 3)} is not finite", path, "use a checkpoint from before the run diverged")
    return _without_prefix(state)


def describe(state: Tensors) -> str:
    """A summary for someone who has to recognise their file."""
    groups = Counter(".".join(name.split(".")[:-1][:2]) or name for name in state)
    return f"{len(state)} tensors, in {abridge(groups, 8)}"


def _load(path: Path) -> object:
    with path.open("rb") as file:
        start = file.read(64)
    if is_safetensors(path):
        return read_safetensors(path)[0]
    if start.startswith(b"PK") or OLD_PTH_MARK in start:
        return load_pth(path)
    if start.startswith((b"\x80", b"(d", b"}")):
        return load_pkl(path)
    if start.startswith(b"version https://git-lfs"):
        raise WeightsError("this is a Git LFS pointer, not the weights", path, "run git lfs pull")
    what = f"this is no weight file: it starts with {start[:32]!r}" if start else "the weight file is empty"
    raise WeightsError(what, path, "give a .safetensors, .pth or .pkl file")


def _reason(error: Exception) -> str:
    """torch's message starts with the advice to turn its protection off."""
    cause = re.search(r"(?i)unsupported global:? (?:GLOBAL )?(\S+)", str(error))
    if cause:
        return f"it asks to run {cause[1]}, and detkit runs no code from a file"
    return str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0].partition(". ")[0]


def _find_tensors(content: object, depth: int = 0) -> Tensors:
    """The largest set of named tensors in nested dicts. Checkpoints also hold optimisers and averages."""
    if isinstance(content, Inert):
        return _module_tensors(content)
    if not isinstance(content, dict) or depth > 2:
        return {}
    own = {
        name: value.detach() if isinstance(value, Tensor) else value.tensor()
        for name, value in content.items()
        if isinstance(name, str) and isinstance(value, Tensor | PickledArray)
    }
    inner = sorted(content, key=lambda key: key not in USUAL_KEYS)
    return max([own, *(_find_tensors(content[key], depth + 1) for key in inner)], key=len)


def _module_tensors(module: object, depth: int = 0) -> Tensors:
    """What `state_dict()` would give for a whole pickled module."""
    state = module.state if isinstance(module, Inert) and isinstance(module.state, dict) else {}
    if depth > MAX_DEPTH:
        raise ValueError("its modules contain themselves")
    own = state.get("_parameters", {}) | state.get("_buffers", {})
    tensors = {name: value.detach() for name, value in own.items() if isinstance(value, Tensor)}
    for prefix, child in state.get("_modules", {}).items():
        tensors |= {f"{prefix}.{name}": tensor for name, tensor in _module_tensors(child, depth + 1).items()}
    return tensors


def _without_prefix(state: Tensors) -> Tensors:
    state = {name.replace("_orig_mod.", ""): tensor for name, tensor in state.items()}  # from torch.compile
    while len({name.partition(".")[0] for name in state}) == 1 and all("." in name for name in state):
        state = {name.partition(".")[2]: tensor for name, tensor in state.items()}
    return state
