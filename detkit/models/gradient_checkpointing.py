"""Two ways to keep fewer activations for the backward pass.

Frozen layers keep none. With gradient checkpointing, a module keeps only its input, and runs again
in the backward pass.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Self

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def no_grad_while_frozen(*modules: nn.Module) -> torch.set_grad_enabled:
    """A context like `torch.no_grad`, unless a user's training loop has unfrozen one of the modules."""
    parameters = (parameter for module in modules for parameter in module.parameters())
    return torch.set_grad_enabled(torch.is_grad_enabled() and any(one.requires_grad for one in parameters))


def run_checkpointed(module: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`, which runs the layers of `module`, without keeping its activations.

    Unlike torch's plain `checkpoint`, the second run leaves BatchNorm's running statistics alone.
    """

    def forward_and_recompute_contexts() -> tuple[Any, Any]:
        return nullcontext(), _frozen_statistics(module)

    # torch.compile cannot trace these contexts, so it must leave the call to eager mode. As a
    # decorator, `disable` would import the compiler in every run.
    run = torch.compiler.disable(checkpoint) if torch.compiler.is_compiling() else checkpoint
    return run(function, *args, use_reentrant=False, context_fn=forward_and_recompute_contexts, **kwargs)


class CheckpointedBlock(nn.Module):
    """Takes the place of a backbone's block, and runs it with gradient checkpointing.

    It is a proxy that shares all of the block's attributes, and does not hold the block as a child.
    So parameters keep their names, and the code around the block, which may be timm's or a user's,
    sees no difference. timm's `set_grad_checkpointing` would not do: it updates BatchNorm's
    statistics twice, and in a feature extractor it recomputes a whole stage at once, which saves
    less memory.
    """

    __slots__ = ("_block",)  # outside the shared attributes
    _block: nn.Module

    def __init__(self, block: nn.Module) -> None:
        object.__setattr__(self, "__dict__", vars(block))
        object.__setattr__(self, "_block", block)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # Not `self._block(...)`: the block's hooks are shared too, so they would run twice.
        return run_checkpointed(self._block, self._block.forward, *args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        self._block.train(mode)
        return self

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes `isinstance` true of the block's class too, since a backbone may branch on that."""
        return type(self._block)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._block, name)

    def __reduce__(self) -> tuple[type, tuple[nn.Module]]:
        return CheckpointedBlock, (self._block,)


def checkpoint_blocks(module: nn.Module) -> bool:
    """Turn gradient checkpointing on for the blocks in `module` that learn, and say if it has any blocks.

    A block is an innermost member of a sequence that is made of several layers. In any usual
    backbone, these are the residual blocks.
    """
    is_sequence = isinstance(module, nn.Sequential | nn.ModuleList)
    has_blocks = False
    for name, child in module.named_children():
        if checkpoint_blocks(child):
            has_blocks = True
        elif is_sequence and _is_made_of_layers(child):
            has_blocks = True
            learns = any(parameter.requires_grad for parameter in child.parameters())
            if learns and not isinstance(child, CheckpointedBlock):
                module.add_module(name, CheckpointedBlock(child))
    return has_blocks


def _is_made_of_layers(module: nn.Module) -> bool:
    # A convolution may hold its norm, and is still one layer.
    if isinstance(module, nn.Conv2d | nn.Sequential | nn.ModuleList):
        return False
    if type(module).forward is nn.Module.forward:  # a mere container, such as a ModuleDict
        return False
    return any(list(child.parameters()) for child in module.children())


@contextmanager
def _frozen_statistics(module: nn.Module) -> Iterator[None]:
    """Keep BatchNorm from counting the same images twice."""
    momenta = {norm: norm.momentum for norm in module.modules() if isinstance(norm, nn.BatchNorm2d)}
    for norm in momenta:
        norm.momentum = 0.0
    try:
        yield
    finally:
        for norm, momentum in momenta.items():
            norm.momentum = momentum
