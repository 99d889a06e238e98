"""Fits a config to its data, in the same way for `train`, `check` and `preview`.

The data is read with `reading_config`, and then `fit_to_data` adds the settings that depend on it.
"""

from detkit.config.model import ModelConfig
from detkit.config.resolver import ConfigResolver
from detkit.config.schema import Config
from detkit.config.validation import validate_each_key
from detkit.data.checks.inspection import Inspection
from detkit.recipe.choices import Machine, Repairs
from detkit.recipe.pixels import repair_pixels
from detkit.recipe.rules import choose_recipe
from detkit.recipe.safety import choose_safe_settings
from detkit.recipe.survey import Survey


def reading_config(resolver: ConfigResolver) -> Config:
    """A config to read the data with. It refuses a faulty setting at once, since reading can take minutes."""
    if not resolver.leaves_the_recipe_open:
        return resolver.resolve()

    settings = resolver.merged()
    validate_each_key(settings)
    reading = resolver.stated.only("device", "data", "train.teacher", "model.keypoint_head")
    reading = reading.over(settings.only("model.input"))
    reading.remove("model.input.short_side", "model.input.max_side")  # one of them may wait for the other
    return ConfigResolver(reading).resolve()


def fit_to_data(
    resolver: ConfigResolver, inspection: Inspection, machine: Machine, trained: ModelConfig | None = None
) -> tuple[ConfigResolver, list[str]]:
    """Add the recipe, if the config leaves it open, and what keeps the labels true. Also returns the recipe's reasons.

    The `inspection` has read a training split without errors, and gets the repairs as findings.
    `trained` is the model in the user's `model.weights`.
    """
    splits = inspection.repaired
    # First the pixels, since the recipe may look at images.
    pixels = Repairs(resolver.stated, inspection.findings)
    repair_pixels(pixels, inspection.config.model.input, list(splits.values()))
    resolver = resolver.with_chosen(pixels.chosen)
    inspection.config = reading_config(resolver)

    data = Survey.of(splits["train"], *splits.values(), read=None if inspection.labels_only else inspection.pixels)

    explanations = []
    if data and resolver.leaves_the_recipe_open:
        choices = choose_recipe(resolver.stated, data, machine, trained)
        resolver, explanations = resolver.with_chosen(choices.chosen), choices.explanations

    safe = choose_safe_settings(resolver.stated, resolver.resolve(), splits, data, inspection.findings)
    return resolver.with_chosen(safe), explanations
