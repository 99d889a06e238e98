"""Custom parts: the base class of the heads, and how a class that the config names is built and checked.

A user's part is run once on a small input when it is built, and a user's losses are checked at each
step. So a mistake gives an error that names the part and its config key, before any training is lost.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import ClassVar, TypeVar

import torch
from torch import Tensor, nn

from detkit.config.importing import import_class, instantiate, require_subclass
from detkit.config.section import PartConfig
from detkit.errors import ConfigError, abridge
from detkit.models.layers import ParameterGroup, parameter_groups

HeadT = TypeVar("HeadT", bound="BaseHead")


class BaseHead(nn.Module):
    """A part of the detector that reads the feature pyramid and has losses."""

    CONFIG_KEY: ClassVar[str]  # its section of the config, such as "model.box_head"
    TAKES_CUSTOM_LAYERS: ClassVar[bool] = False  # whether its `type` may name layers, not a subclass

    def __init__(self) -> None:
        super().__init__()
        self.is_custom = False  # whether it is a user's subclass, whose losses are checked
        self._loss_names: dict[bool, set[str]] = {}  # in training mode, and in evaluation mode

    def parameter_groups(self) -> dict[nn.Parameter, ParameterGroup]:
        """Say how each parameter learns. A subclass may override it."""
        return parameter_groups(self)

    def checked(self, losses: dict[str, Tensor]) -> dict[str, Tensor]:
        """Pass on the result of `losses(...)`. A custom head's result is checked first."""
        if not self.is_custom:
            return losses

        self._require_scalars(losses)
        self._require_same_names(set(losses))
        zero = self._zero_from_every_parameter()
        return {name: loss + zero for name, loss in losses.items()}

    def _require_scalars(self, losses: object) -> None:
        if not isinstance(losses, Mapping) or not losses:
            found = "an empty dict" if isinstance(losses, Mapping) else _describe(losses)
            fix = "return a dict of scalar tensors by name, as super().losses(...) does"
            raise self._bad_losses(f"returned {found}", fix)

        for name, loss in losses.items():
            if not isinstance(name, str) or not name:
                raise self._bad_losses(f"returned a loss named {name!r}", "name each loss with a string")
            if not isinstance(loss, Tensor):
                fix = "return a scalar tensor, without .item() or float(), so that it has a gradient"
                raise self._bad_losses(f"returned {_describe(loss)} for {name!r}", fix)
            if loss.dim() != 0:
                fix = "reduce it to a scalar, for example with detkit.parts.masked_mean or .mean()"
                raise self._bad_losses(f"returned {_describe(loss)} for {name!r}", fix)

    def _require_same_names(self, names: set[str]) -> None:
        """The logs average each loss over steps and ranks, so none may come and go."""
        first_names = self._loss_names.setdefault(self.training, names)
        if names != first_names:
            changed = abridge(repr(name) for name in sorted(names ^ first_names))
            fix = "return every loss for every batch, as zero where there is nothing to learn"
            raise self._bad_losses(f"returned {changed} for some batches only", fix)

    def _zero_from_every_parameter(self) -> Tensor:
        """A zero that gives each parameter a gradient, so that all ranks update the same ones at every step."""
        sums = [parameter.sum() for parameter in self.parameters()]
        return torch.stack(sums).sum() * 0

    def _bad_losses(self, what: str, fix: str) -> ConfigError:
        return ConfigError(f"{type(self).__name__}.losses {what}", f"{self.CONFIG_KEY}.type", fix)


def _describe(value: object) -> str:
    if value is None:
        return "None"
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    return f"a Python {type(value).__name__}"


def build_head(standard: type[HeadT], config: PartConfig, *arguments: object) -> HeadT:
    """Build `standard(config, *arguments)`, or else the user's subclass of it that `config` names.

    If `config` names a class that is not a head, the standard head takes that as its layers.
    """
    head_class = _class_to_build(standard, config)
    if head_class is None:
        return standard(config, *arguments)  # type: ignore[call-arg]

    # A subclass has the standard layers, so it is given the standard head's config.
    standard_config = config.model_copy(update={"type": "standard", "options": {}})
    key = standard.CONFIG_KEY
    head: HeadT = instantiate(head_class, config, key, (standard_config, *arguments), extends=standard)
    if not hasattr(head, "config"):
        what = f"{config.type} does not call the __init__ of {standard.__name__}"
        raise ConfigError(what, f"{key}.type", "begin its __init__ with super().__init__(*args, **kwargs)")
    head.is_custom = True
    return head


def build_custom_module(config: PartConfig, key: str, *arguments: object) -> nn.Module:
    """Build a user's backbone, neck or layers of a head, as `Class(*arguments, **options)`."""
    module_class = import_class(config, key)
    require_subclass(module_class, nn.Module, config, key)
    _refuse_misplaced_head(module_class, config, key)
    return instantiate(module_class, config, key, arguments)


def _class_to_build(standard: type[BaseHead], config: PartConfig) -> type | None:
    """The user's subclass of `standard`, or None if the standard head is to be built."""
    if not config.is_own:
        return None

    key = standard.CONFIG_KEY
    custom_class = import_class(config, key)
    if issubclass(custom_class, standard):
        return custom_class

    _refuse_misplaced_head(custom_class, config, key)
    if not standard.TAKES_CUSTOM_LAYERS:
        what = f"{config.type} is not a subclass of {standard.__name__}"
        raise ConfigError(what, f"{key}.type", f"subclass detkit.parts.{standard.__name__}; see docs/models.md")
    return None


def _refuse_misplaced_head(custom_class: type, config: PartConfig, key: str) -> None:
    if issubclass(custom_class, BaseHead):
        right_key = custom_class.CONFIG_KEY
        what = f"{config.type} is a head for {right_key}, and cannot be used for {key}"
        fix = f"set {right_key}.type={config.type} instead, or see docs/models.md for what {key} takes"
        raise ConfigError(what, f"{key}.type", fix)


@contextmanager
def checking(part: nn.Module, key: str) -> Iterator[None]:
    """Turn what goes wrong inside the block into a ConfigError that names `part` and its `key`.

    The part is in evaluation mode meanwhile, so that BatchNorm learns nothing from the test input.
    """
    try:
        with torch.enable_grad():
            part.eval()
            yield
    except (RuntimeError, AssertionError, ValueError, TypeError, AttributeError, IndexError) as error:
        what = f"{type(part).__name__} fails on a test input: {error}"
        raise ConfigError(what, key, "see what it must take and give in docs/models.md") from error
    part.train()


def require_shapes(outputs: Sequence[Tensor], wanted: Sequence[Sequence[int]]) -> None:
    """Raise a ValueError, for `checking` to explain, unless these are the outputs' shapes."""
    found = ", ".join(str(list(output.shape)) for output in outputs)
    expected = ", ".join(str(list(shape)) for shape in wanted)
    if found != expected:
        raise ValueError(f"it gives {found}, and should give {expected}")


def used_parameters(part: nn.Module, outputs: Sequence[Tensor]) -> set[nn.Parameter]:
    """Find the trainable parameters of `part` that these outputs depend on."""
    parameters = [parameter for parameter in part.parameters() if parameter.requires_grad]
    sums = [output.sum() for output in outputs if output.requires_grad]
    if not parameters or not sums:
        return set()

    gradients = torch.autograd.grad(sums, parameters, retain_graph=True, allow_unused=True)
    pairs = zip(parameters, gradients, strict=True)
    return {parameter for parameter, gradient in pairs if gradient is not None}


def freeze_unused(part: nn.Module, outputs: Sequence[Tensor]) -> None:
    """Freeze the parameters that the outputs do not depend on, such as a leftover classifier's.

    Every trainable parameter must get a gradient at every step.
    """
    for parameter in set(part.parameters()) - used_parameters(part, outputs):
        parameter.requires_grad_(False)
