"""Matrix products by oneDNN, on the CPUs where that is faster.

PyTorch multiplies float32 matrices with Intel's MKL, which leaves AVX-512 unused on AMD's CPUs and runs at half
their speed. Its other library, oneDNN, gets the products only if it is allowed to round to bfloat16. It takes up
that offer only on CPUs with AMX, so on the others the products stay float32.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import torch


def fast_products(device: torch.device) -> AbstractContextManager[None]:
    return _onednn_allowed() if device.type == "cpu" and is_faster() else nullcontext()


@cache
def is_faster() -> bool:
    cpu = getattr(torch.cpu, "get_capabilities", dict)()  # an older torch cannot tell
    is_candidate = cpu.get("cpu_name", "").startswith("AMD") and cpu.get("avx512_bf16") and not cpu.get("amx_bf16")
    return bool(is_candidate) and _keeps_every_bit()


def _keeps_every_bit() -> bool:
    """In case a later CPU or oneDNN does round."""
    matrices = torch.full((2, 256, 256), 1 + 2**-20, dtype=torch.float32, device="cpu")
    identity = torch.ones_like(matrices[..., 0]).diag_embed()
    with _onednn_allowed(), torch.autocast("cpu", enabled=False):
        return torch.equal(matrices @ identity, matrices) and torch.equal(matrices[0] @ identity[0], matrices[0])


@contextmanager
def _onednn_allowed() -> Iterator[None]:
    products = torch.backends.mkldnn.matmul
    if products.fp32_precision != "none":  # chosen by the user, or by another thread, which will put it back
        yield
        return
    products.fp32_precision = "bf16"
    try:
        yield
    finally:
        products.fp32_precision = "none"
