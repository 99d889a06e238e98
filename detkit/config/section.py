"""What all sections of the schema share: their base classes, common types, and their error."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from detkit.errors import suggest

Norm = Literal["none", "frozen_bn", "bn", "gn"]
Fraction = Annotated[float, Field(ge=0, le=1)]
Text = Annotated[str, Field(min_length=1)]


def _as_path(given: object, validate_text: ValidatorFunctionWrapHandler) -> str:
    """Python holds a path's bytes that are not UTF-8 as surrogates, which pydantic's text refuses."""
    return given if isinstance(given, str) and given else validate_text(given)


PathText = Annotated[Text, WrapValidator(_as_path)]


def as_list(given: object) -> object:
    """One text stands for a list of one, and null for an empty list."""
    if isinstance(given, str):
        return [given]
    return given or ()


Paths = Annotated[tuple[PathText, ...], BeforeValidator(as_list)]


class Section(BaseModel):
    """A group of settings. It is immutable, and refuses unknown keys, NaN and infinity."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
    )


class Contradiction(ValueError):
    """Raised by a section's validator for settings that cannot hold together.

    `keys` name them, relative to that section. `validate` turns this into a ConfigError that says
    where each was set.
    """

    def __init__(self, what: str, keys: tuple[str, ...], fix: str) -> None:
        super().__init__(what)
        self.keys = keys
        self.fix = fix


IMPORT_PATH = r"[^\W\d]\w*(\.\w+)*[.:]\w+"


def is_import_path(kind: object) -> bool:
    """Whether a `type` looks like `module:Class` or `module.Class`."""
    return isinstance(kind, str) and re.fullmatch(IMPORT_PATH, kind) is not None


class PartConfig(Section):
    """A section whose `type` is a `BUILT_IN` name, or the import path of a user's class."""

    BUILT_IN: ClassVar[tuple[str, ...]] = ()

    type: Text
    """The import path of [a custom class](models.md#your-own-parts), like `my_parts:Blur`."""
    options: dict[Text, Any] = Field(default_factory=dict)
    """Keyword arguments for a custom class."""

    @property
    def is_own(self) -> bool:
        """Whether `type` names a custom class."""
        return self.type not in self.BUILT_IN

    @model_validator(mode="after")
    def _names_a_class(self) -> Self:
        if self.is_own and not is_import_path(self.type):
            fix = "give an import path, like my_parts:MyClass"
            if self.BUILT_IN:
                nearest = suggest(self.type, self.BUILT_IN).rstrip("?")
                fix = f"{nearest}; or {fix}"
            raise Contradiction(f"there is no part of type {self.type!r}", ("type",), fix)

        if self.options and not self.is_own:
            raise Contradiction("options are for a class of your own", ("options", "type"), "leave them out")
        return self
