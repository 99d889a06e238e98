"""What all parts of the schema share."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

Norm = Literal["none", "frozen_bn", "bn", "gn"]
Fraction = Annotated[float, Field(ge=0, le=1)]
Text = Annotated[str, Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class Contradiction(ValueError):
    """Settings that cannot hold together. `keys` name them, from the section that raises this."""

    def __init__(self, what: str, keys: tuple[str, ...], fix: str) -> None:
        super().__init__(what)
        self.keys, self.fix = keys, fix
