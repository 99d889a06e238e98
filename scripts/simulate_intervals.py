"""How often AP's 95% interval covers the true AP, for a made-up detector.

    python -m scripts.simulate_intervals

The true AP is that of a very large split. Some images are harder than others, and some are crowded.
"""

import numpy as np

from detkit.evaluation.bootstrap import Resampled, weighted_aps
from detkit.evaluation.scoring import Matches

IOUS = np.linspace(0.5, 0.95, 10)
POPULATION = 20_000
CASES = ((13, 1), (30, 1), (30, 3), (87, 3), (50, 18), (200, 18), (1000, 3))  # images and classes


def main() -> None:
    for images, classes in CASES:
        print(f"{images} images, {classes} classes: {coverage(images, classes, trials=400):.1%}", flush=True)


def coverage(images: int, classes: int, trials: int) -> float:
    """The share of `trials` splits whose interval holds the true AP."""
    random = np.random.default_rng(0)
    true_ap = _ap(_draw_split(POPULATION, classes, random), POPULATION)

    covered = 0
    for _ in range(trials):
        matches = _draw_split(images, classes, random)
        interval = Resampled.of(matches, images).interval(_ap(matches, images))
        covered += interval is not None and interval.low <= true_ap <= interval.high
    return covered / trials


def _ap(matches: Matches, images: int) -> float:
    return weighted_aps(matches, np.ones((1, images), np.float32)).item()


def _draw_split(images: int, classes: int, random: np.random.Generator) -> Matches:
    """Each object has one detection, whose IoU and score fall with its image's difficulty. More are false."""
    difficulty = random.beta(2, 5, images)
    object_images = np.repeat(np.arange(images), random.geometric(0.25, images))
    object_classes = random.integers(classes, size=len(object_images))
    ious = 1 - difficulty[object_images] * random.gamma(3, 0.25, len(object_images))
    false_images = np.repeat(np.arange(images), random.poisson(8 * difficulty))

    all_ious = np.concatenate([ious, np.zeros(len(false_images))])
    is_matched = all_ious[:, None] >= IOUS
    return Matches(
        scores=all_ious + random.normal(0, 0.3, len(all_ious)),
        images=np.concatenate([object_images, false_images]),
        classes=np.concatenate([object_classes, random.integers(classes, size=len(false_images))]),
        is_matched=is_matched,
        is_ignored=np.zeros_like(is_matched),
        object_images=object_images,
        object_classes=object_classes,
    )


if __name__ == "__main__":
    main()
