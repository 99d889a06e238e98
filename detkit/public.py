"""Checks the arguments of public functions against their annotations.

pydantic's `validate_call` would not do: strict, it refuses NumPy's numbers; lax, it takes "no" for False.
Either way it gives one error for each member of a union.
"""

import inspect
import os
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence, Set, Sized
from functools import wraps
from numbers import Integral, Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, ParamSpec, Protocol, TypeVar, Union, get_args, get_origin

from typing_extensions import TypeIs

from detkit.errors import DetkitError, abridge
from detkit.system_errors import explained_system_errors

P = ParamSpec("P")
T = TypeVar("T")


class DatasetLike(Protocol):
    """A user's (image, target) pairs by index, with a length: a torch Dataset, or just a list."""

    def __getitem__(self, index: int, /) -> Any: ...


# The types that serve for an annotation: NumPy's numbers do, and a flag may be 0, 1 or None.
STAND_INS: dict[Any, Any] = {int: Integral, float: Real, bool: Integral | NoneType}
WORDS = {
    "str": "a string",
    "Path": "a path",
    "bool": "True or False",
    "int": "a whole number",
    "float": "a number",
    "Mapping": "a dict",
    "device": "a torch.device",
    "Module": "a model",
    "ndarray": "an array",
    "Image": "a Pillow image",
    "DatasetLike": "a Dataset of (image, target) pairs with a length (not its loader)",
}


class _WrongType(Exception):
    """A value does not suit its annotation."""


def public(function: Callable[P, T]) -> Callable[P, T]:
    """Make a function raise a DetkitError for an argument of a wrong type, or a fault of a disk.

    It receives any os.PathLike as a Path, and any iterable as a list, where its annotations ask for those.
    """
    signature = inspect.signature(function)

    @wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            call = signature.bind(*args, **kwargs)
        except TypeError as error:
            advice = '; a setting goes into overrides=["KEY=VALUE"]' if "overrides" in signature.parameters else ""
            raise TypeError(f"{function.__name__}({', '.join(signature.parameters)}): {error}{advice}") from None

        for name, value in call.arguments.items():
            try:
                call.arguments[name] = _conform(value, signature.parameters[name].annotation)
            except _WrongType:
                raise _argument_error(function.__name__, signature, name, value) from None

        with explained_system_errors():
            return function(*call.args, **call.kwargs)

    return checked


def is_dataset(value: Any) -> TypeIs[DatasetLike]:
    """Whether a value is a DatasetLike. A plain container is one only if it holds a pair."""
    if not isinstance(value, Sized) or not hasattr(value, "__getitem__"):
        return False

    items: Any = value.values() if isinstance(value, dict) else value
    is_array = hasattr(value, "__array__")
    if is_array and getattr(value, "ndim", None) == 0:
        return False
    if is_array or isinstance(value, str | bytes | bytearray | list | tuple | range | dict):
        return any(isinstance(item, tuple | list) for item in items)
    return True


def _conform(value: Any, annotation: Any) -> Any:
    """`value` as the annotation asks for it. Raises _WrongType."""
    kinds = _alternatives(annotation)
    if DatasetLike in kinds and is_dataset(value):
        return value
    if Path in kinds and isinstance(value, os.PathLike):
        return Path(os.fsdecode(value))

    classes = [get_origin(kind) or kind for kind in kinds]
    accepted = tuple(STAND_INS.get(kind, kind) for kind in classes if kind not in (DatasetLike, Sequence))
    if isinstance(value, accepted):
        return value

    is_scalar = getattr(value, "ndim", None) == 0  # such as np.True_, or a tensor's `max()`
    if is_scalar and isinstance(value.item(), accepted):
        return value.item()

    is_one_thing = is_scalar or (isinstance(value, str | bytes | Mapping) and len(value) > 0)
    if Sequence not in classes or is_one_thing or not isinstance(value, Iterable):
        raise _WrongType
    (item_annotation,) = get_args(kinds[classes.index(Sequence)])
    items = [_conform(item, item_annotation) for item in value]
    # A set is not given an order by chance: where order matters, the function refuses it.
    return value if isinstance(value, Set) else items


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _argument_error(function: str, signature: inspect.Signature, name: str, value: object) -> DetkitError:
    found = f"of type {type(value).__name__}"
    if isinstance(value, str | bytes | Real | NoneType):
        found = f"{reprlib.repr(value)}, {found}"
    elif isinstance(value, list | tuple) and value:
        found += f", with items of type {abridge(dict.fromkeys(type(item).__name__ for item in value))}"

    fix = f"give {_in_words(signature.parameters[name].annotation)}"
    data = signature.parameters.get("data")
    if data and DatasetLike in _alternatives(data.annotation) and is_dataset(value):
        fix += "; pass a Dataset as data=..."
    return DetkitError(f"`{name}` is {found}", f"the call of {function}", fix)


def _in_words(annotation: Any) -> str:
    kinds = _alternatives(annotation)
    phrases = []
    for kind in kinds:
        if kind is NoneType or (kind is str and Path in kinds):
            continue
        if get_origin(kind) is Sequence:
            phrases.append(f"a list (each item {_in_words(get_args(kind)[0])})")
        else:
            phrases.append(WORDS.get(kind.__name__, f"a {kind.__name__}"))
    return ", or ".join(phrases)
