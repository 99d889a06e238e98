"""Builds a detector with the weights that its config names."""

from collections.abc import Sequence
from pathlib import Path

import torch

from detkit.config.schema import Config
from detkit.errors import WeightsError
from detkit.models.detector import Detector
from detkit.structures.category import Category
from detkit.weights.backbone import load_backbone
from detkit.weights.file import Checkpoint, read_checkpoint


def initial_model(config: Config, classes: Sequence[Category]) -> Detector:
    """The model that training starts from."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.train.seed)
        model = Detector(config.model, classes)
    if config.model.weights:
        model.load_state_dict(read_checkpoint(Path(config.model.weights)).tensors)
    elif config.model.backbone.weights:
        load_backbone(model.backbone, config.model.backbone.weights)
    return model


def restore_model(checkpoint: Checkpoint, config: Config) -> Detector:
    """The trained model, ready to detect. Strict: every tensor must be there and fit."""
    model = Detector(config.model, checkpoint.classes)
    try:
        model.load_state_dict(checkpoint.tensors)
    except RuntimeError as error:
        raise WeightsError(str(error)) from None
    return model.eval()
