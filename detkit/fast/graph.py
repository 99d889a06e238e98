"""CUDA graphs and `cudnn.benchmark`: the two ways to gain from shapes that come again and again.

A graph repeats the same kernels, with the same numbers as arguments, on the same memory. So its
function takes no arguments: it reads tensors that outlive it, and whatever changes between calls
is copied into those.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

T = TypeVar("T")
Shape = tuple[int, ...]  # of a batch's images: [B, H, W, C]


class GraphPool:
    """CUDA graphs on the current GPU. They share one memory pool, so they must run one after another."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()  # the default stream cannot be captured
        self._pool = torch.cuda.graph_pool_handle()
        self._warmed_up: set[Hashable] = set()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Any]] = {}

    def run(self, key: Hashable, function: Callable[[], T]) -> T:
        """Do the work of `function` once. A key's first call warms up, its second captures, and the rest replay.

        The next call with any key may overwrite the result, so copy what must last.
        """
        if key not in self._warmed_up:
            self._warmed_up.add(key)
            return self._warm_up(function)

        if key not in self._graphs:
            graph = torch.cuda.CUDAGraph()
            # In the default mode, the loader's pinning thread or NCCL's watchdog could spoil a capture.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                result = function()  # a capture runs nothing
            self._graphs[key] = (graph, result)

        graph, result = self._graphs[key]
        graph.replay()
        return result

    def _warm_up(self, function: Callable[[], T]) -> T:
        """Libraries cannot set themselves up during a capture, and cuBLAS does so for each stream."""
        main_stream = torch.cuda.current_stream()
        self._stream.wait_stream(main_stream)
        try:
            with torch.cuda.stream(self._stream):
                return function()
        finally:
            main_stream.wait_stream(self._stream)


@contextmanager
def cudnn_benchmark(is_wanted: bool) -> Iterator[None]:
    """Let cuDNN time its algorithms for the new shapes in this block, which must span the backward pass.

    Two runs could then choose differently, so it stays off if the user has asked for determinism.
    """
    cudnn = torch.backends.cudnn
    if not is_wanted or cudnn.benchmark or cudnn.deterministic or torch.are_deterministic_algorithms_enabled():
        yield
        return
    cudnn.benchmark = True
    try:
        yield
    finally:
        cudnn.benchmark = False
