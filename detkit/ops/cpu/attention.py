"""Attention in bfloat16 on a CPU, where PyTorch's own kernel is no faster than in float32."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

QUERIES_AT_ONCE = 512  # so that their weights stay in the cache


def fast_attention(device: torch.device) -> AbstractContextManager[object]:
    """A context in which plain `scaled_dot_product_attention` is `attention_by_head`, where that is faster."""
    is_bfloat16 = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
    if device.type == "cpu" and is_bfloat16 and not torch.is_grad_enabled() and not torch.compiler.is_compiling():
        return _ByHead()
    return nullcontext()


def attention_by_head(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """`softmax(Q K^T / sqrt(C)) V` as two matrix products for each head. All are [B, heads, N, C]."""
    queries = queries * queries.shape[-1] ** -0.5
    heads = zip(queries.flatten(0, 1), keys.flatten(0, 1), values.flatten(0, 1), strict=True)
    rows = [(part @ key.T).softmax(-1) @ value for query, key, value in heads for part in query.split(QUERIES_AT_ONCE)]
    return torch.cat(rows).view(queries.shape)


class _ByHead(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention and len(args) == 3:
            is_plain = not any(isinstance(option, Tensor) or option for option in kwargs.values())
            if is_plain:
                return attention_by_head(*args)
        return function(*args, **kwargs)
