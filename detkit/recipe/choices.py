"""What the rules of a recipe work with: the machine, its budget, and the settings chosen so far."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from detkit.config.resolver import ConfigResolver
from detkit.config.sizes import SIZE, size_settings
from detkit.config.source import ConfigSource, as_override
from detkit.config.validation import all_keys
from detkit.data.findings import Findings

CHOSEN = "chosen from the data"  # the origin of such a setting, in messages


class Machine(NamedTuple):
    """The device that a run trains on, and the number of processes, each with one such device."""

    gpu_memory: float | None  # GiB; None on a CPU
    processes: int = 1


class Budget(NamedTuple):
    """What a device can afford. Sizes are in pixels."""

    short_sides: tuple[int, int]  # the least and the most
    small_object_side: int  # the side to which the small objects are scaled
    crop: int  # the side of the largest training crop
    tile: int  # the side of a tile of a large image
    images_seen: int  # in a whole run, counted in crops of the largest size
    epochs: tuple[int, int]  # the least and the most
    minutes: int | None = None  # after which a slow machine ends the run anyway


class Choices:
    """The user's settings, and those that the rules have chosen so far. Keys are dotted.

    Together they are no valid Config until the last rule has run, so `get` validates one key at a time.
    """

    def __init__(self, user: ConfigSource) -> None:
        self.user = user
        self.chosen = ConfigSource()
        self.explanations: list[str] = []
        self._fields = all_keys()

    def choose(self, settings: Mapping[str, Any], reason: str) -> str:
        """Take the settings that neither the user nor the size has set. Returns those as KEY=VALUE texts."""
        size = size_settings(self.merged().get(SIZE), self.user)
        taken = {key: value for key, value in settings.items() if not self.set_by_user(key) and not size.has(key)}
        for key, value in taken.items():
            self.chosen.set(key, value, CHOSEN)
        overrides = " ".join(as_override(key, value) for key, value in taken.items())
        if taken:
            self.explanations.append(f"chose {overrides}\n    because {reason}")
        return overrides

    def set_by_user(self, *keys: str) -> bool:
        """Whether the user has set any of these keys, something under one, or a section above one to null."""
        return any(self.user.origin(key) or self._is_in_a_null_section(key) for key in keys)

    def merged(self) -> ConfigSource:
        return ConfigResolver(self.user, chosen=self.chosen).merged()

    def has(self, key: str) -> bool:
        """Whether the user or a rule has set a key or a section to anything but null."""
        return self.merged().get(key) is not None

    def get(self, key: str, fallback: Any = None) -> Any:
        """A key's value as its type in the schema. If it is unset, `fallback` or else the schema's default.

        An invalid value counts as unset here. It is refused, with its origin, when the config is resolved.
        """
        field = self._fields[key]
        value = self.merged().get(key)
        if value is not None:
            annotation: Any = Annotated[field.annotation, field]
            with suppress(ValidationError):
                return TypeAdapter(annotation, config={"allow_inf_nan": False}).validate_python(value)
        return field.default if fallback is None else fallback

    def _is_in_a_null_section(self, key: str) -> bool:
        section = key
        while "." in section:
            section = section.rpartition(".")[0]
            if section in self.user.origins and self.user.get(section) is None:
                return True
        return False


class Repairs(Choices):
    """Choices that are reported as findings."""

    def __init__(self, user: ConfigSource, findings: Findings) -> None:
        super().__init__(user)
        self.findings = findings

    def repair(self, code: str, cause: str, settings: Mapping[str, Any]) -> bool:
        """Take those settings that the user has not set. Returns whether there were any."""
        if overrides := self.choose(settings, cause):
            self.findings.add(code, f"{cause}, so {overrides}")
        return bool(overrides)
