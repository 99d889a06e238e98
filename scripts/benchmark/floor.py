"""The least time that some work could take: its FLOPs at the rate of a large matrix product."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch


def count_flops(work: Callable[[], object]) -> int:
    """Of matrix products and convolutions, as they are carried out."""
    from torch.utils.flop_counter import FlopCounterMode

    def product(_: Any, left: Any, right: Any, **__: Any) -> int:
        return 2 * math.prod(left) * right[-1]

    in_place = {torch.ops.aten.addmm_: product, torch.ops.aten.baddbmm_: product}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        work()
    return counter.get_total_flops()


def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOPs a second, in the best of some tries."""
    side = 8192 if device.type == "cuda" else 2048
    matrix, seconds = torch.randn(side, side, device=device, dtype=dtype), []
    product = torch.empty_like(matrix)
    for _ in range(20):
        start = time.perf_counter()
        torch.mm(matrix, matrix, out=product)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * side**3 / min(seconds)
