"""Fits inference into the device's memory."""

import logging
import sys
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from detkit.errors import RunError
from detkit.memory import describe_memory, unless_out_of_memory
from detkit.models.detector import Detector
from detkit.structures.batch import Batch

log = logging.getLogger(__name__)
T = TypeVar("T")


class MemoryFitter:
    """Runs work on a model's images, in as large parts as fit. Use it inside `using_device`.

    `free_memory` is the last resort when one image does not fit, and says whether it freed any.
    """

    def __init__(self, model: Detector, free_memory: Callable[[], bool] | None = None) -> None:
        self._model = model
        self._free_memory = free_memory
        self._most_pixels = sys.maxsize  # in a part, so that it holds for images of other sizes too

    def in_parts(self, work: Callable[[Batch], T], batch: Batch) -> list[T]:
        """The results for consecutive parts of `batch`, which are halved whenever the memory runs out."""
        images, height, width, _ = batch.images.shape
        results: list[T] = []
        done = 0
        while done < images:
            count = min(images - done, max(1, self._most_pixels // (height * width)))
            on_part = partial(work, batch if count == images else batch.select(range(done, done + count)))
            result = unless_out_of_memory(on_part) if count > 1 else self.one_image(on_part, f"{width} x {height} px")
            if result is None:
                self._most_pixels = count // 2 * height * width
                memory = describe_memory(self._model.device)
                log.info("%d images at once do not fit in %s; going on with %d", count, memory, count // 2)
            else:
                results.append(result)
                done += count
        return results

    def one_image(self, work: Callable[[], T], size: str) -> T:
        """The result of work that cannot be split. Raises a RunError if it does not fit."""
        while (result := unless_out_of_memory(work)) is None:
            if not (self._free_memory and self._free_memory()):
                what = f"one image does not fit in {describe_memory(self._model.device)}"
                raise RunError(what, f"an input of {size}", self._fix())
        return result

    def _fix(self) -> str:
        if self._model.config.input.tiles:
            fix = "lower model.input.tiles.size"
        else:
            fix = "lower model.input.short_side and model.input.max_side"
        if self._model.device.type == "cuda":
            return f"close other programs that use the GPU, set device=cpu, or {fix}"
        return f"close other programs, or {fix}"
