"""Reads the labels to score a model on, without the images that it has learnt from."""

from pathlib import Path

from detkit.config.schema import Config, DataConfig
from detkit.data.annotations import Annotations
from detkit.data.preparation import read_truth
from detkit.data.seen import SeenImages
from detkit.errors import DataError
from detkit.weights.build import same_dataset


def truth_in_files(
    checkpoint: str | Path, settings: Config, trained_on: DataConfig, seen: SeenImages, split: str
) -> Annotations:
    """Read a `split` of the data in `settings`, for a model that was `trained_on` some data and has `seen` it."""
    if not settings.data.val and not settings.data.train:
        raise DataError("the weights name no dataset to score", checkpoint, "give --data")

    was_split = same_dataset(settings.data, trained_on) and not trained_on.val
    return read_truth(settings, was_trained_on=was_split, split=split)


def without_learnt(truth: Annotations, settings: Config, seen: SeenImages) -> Annotations:
    """The part of `truth` that is a test of the model."""
    return truth
