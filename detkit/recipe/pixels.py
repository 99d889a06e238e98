"""The rules that keep the pixels visible: which bands a model reads, and which values are black and white."""

import numpy as np

from detkit.config.model import InputConfig
from detkit.data.annotations import Annotations
from detkit.data.checks.pixels import labelled_spans
from detkit.data.pixel_range import DIM, Levels, Span, stated_levels
from detkit.recipe.choices import Repairs

WHITE, BLACK = "model.input.white_level", "model.input.black_level"


def repair_pixels(repairs: Repairs, config: InputConfig, splits: list[Annotations]) -> None:
    """`config` has what the user states, over the settings of the weights that training starts from."""
    if not repairs.user.get("model.weights"):
        _take_all_bands(repairs, splits)

    if repairs.set_by_user(WHITE):
        if config.black_level:
            repairs.choose({BLACK: 0}, "that of the weights goes with their white level")
    elif config.white_level != "per_image" and (spans := labelled_spans(splits)):
        _choose_levels(repairs, config, [span for _, span in spans])


def _take_all_bands(repairs: Repairs, splits: list[Annotations]) -> None:
    """The objects may show in any band, so a new model takes all, if the images agree on their number."""
    if repairs.set_by_user("model.input.channels", "model.input.use_bands", "model.input.extra_bands"):
        return
    images = [image.pixels for split in splits for image in split.images]
    count = images[0].stored_bands
    are_alike = all(image.stored_bands == count for image in images)
    # In a tile that is mostly without data, a band that is saved as alpha looks like transparency.
    if are_alike and np.mean([bool(image.band_finding) for image in images]) > 0.5:
        repairs.repair("many_bands", f"they have {count}", {"model.input.channels": count})


def _choose_levels(repairs: Repairs, config: InputConfig, spans: list[Span]) -> None:
    """One pair of levels keeps what brightness says about an object. But it must not leave many images dim."""
    low, high = min(span.low for span in spans), max(span.high for span in spans)
    cause = f"their values run from {low:g} to {high:g}"
    levels = Levels.covering(low, high)

    known = stated_levels(config, spans[0].is_float)
    is_within_known = known.black <= max(low, levels.black) and min(high, levels.white) <= known.white
    if is_within_known and levels.width > known.width / 2:
        levels = known
    if repairs.set_by_user(BLACK):
        levels = levels._replace(black=config.black_level)

    dim_share = np.mean([span.levels.width < DIM * levels.width for span in spans])
    if dim_share > 0.1 and not repairs.set_by_user(BLACK):
        repairs.repair("pixel_levels", f"{cause}, and {dim_share:.0%} use little of that", {WHITE: "per_image"})
    elif levels == known:  # stored all the same, so that `predict` takes a dark image for what it is
        repairs.choose({WHITE: levels.white}, cause)
    else:
        repairs.repair("pixel_levels", cause, {WHITE: levels.white, BLACK: levels.black})
