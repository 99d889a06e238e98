"""What torchvision does in its turns."""

from collections.abc import Callable
from pathlib import Path

import torch
from torchvision.transforms import v2

from scripts.benchmark.workers import Work
from scripts.peers import plain


def steps(folder: Path, recipe: plain.Recipe) -> Callable[[int], Work]:
    model = torch.load(folder / "torchvision", recipe["device"], weights_only=False)
    step = plain.stepper(plain.never_resize(model).train(), recipe)

    def work(turn: int) -> Work:
        images, targets = torch.load(folder / f"lists{turn}")
        return lambda: step(0.0, *plain.on_device(images, targets, recipe["device"]))

    return work


def epochs(recipe: plain.Recipe, steps: int) -> Callable[[int], Work]:
    """The images are not padded and stacked, which torchvision leaves to the model."""
    images = plain.training_set(recipe, v2.Resize(recipe["sides"][0], max_size=recipe["sides"][1]))
    return lambda _: lambda: all([images[index] for index in batch] for batch in recipe["batches"][:steps])
