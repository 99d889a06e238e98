"""`train.teacher`: a trained model gives a new one its heads, and features to imitate on every image.

For the images in `data.unlabelled` it gives labels too; see labelling/unlabelled.py.
"""

import logging
import os
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from detkit.config.schema import Config
from detkit.data.preparation import Splits
from detkit.engine.train_step import LABELLED, Streams
from detkit.errors import WeightsError, abridge
from detkit.models.detector import Detector
from detkit.structures.category import match_names
from detkit.weights.build import restore_model
from detkit.weights.file import Checkpoint
from detkit.weights.transfer import transfer

log = logging.getLogger(__name__)
FEATURE_WEIGHT = float(os.environ.get("FW", 2))


@dataclass(frozen=True)
class Distillation:
    """The usual objective, and one more loss: how far the feature pyramid is from the `teacher`'s."""

    teacher: Detector  # in evaluation mode; it follows the student to its device

    def __call__(self, model: Detector, streams: Streams, static: bool) -> dict[str, Tensor]:
        batch = streams[LABELLED]
        pyramid = model.features(batch)
        if not FEATURE_WEIGHT:
            return model.losses(pyramid, batch, static)
        if self.teacher.device != model.device:
            self.teacher.to(model.device)
        with torch.no_grad():
            wanted = self.teacher.features(batch)

        distances = [_distance(own, other) for own, other in zip(pyramid.maps, wanted.maps, strict=True)]
        return model.losses(pyramid, batch, static) | {"teacher": FEATURE_WEIGHT * torch.stack(distances).mean()}


def _distance(own: Tensor, wanted: Tensor) -> Tensor:
    """The squared error of two maps [B, C, h, w] in the channels that both have, as a share of the teacher's variance.

    So every level, and every teacher, weighs the same.
    """
    channels = min(own.shape[1], wanted.shape[1])
    own, wanted = own[:, :channels].float(), wanted[:, :channels].float()
    return F.mse_loss(own, wanted) / wanted.var().clamp(min=1e-6)


def build_teacher(weights: Checkpoint, config: Config, splits: Splits) -> Detector:
    """The teacher of a run, on the CPU, with its classes spelt as the data's. Raises an error if it cannot teach."""
    source = str(config.train.teacher)
    own_names = [category.name for category in weights.classes]
    names = [category.name for category in splits.classes]
    matches = match_names(own_names, names)
    if not matches:
        what = f"the teacher's classes ({abridge(own_names)}) are not the data's ({abridge(names)})"
        fix = "give a teacher that was trained on these classes, or set data.rename_classes.DATA_NAME=TEACHER_NAME"
        raise WeightsError(what, source, fix)
    if unknown := [name for label, name in enumerate(names) if label not in matches]:
        log.warning("the teacher does not know these classes, so only your labels teach them: %s", abridge(unknown))

    bands, own_bands = config.model.input.bands, weights.config.model.input.bands
    if bands != own_bands:
        what = f"the teacher takes images of {own_bands} bands, and this model {bands}"
        raise WeightsError(what, source, "give a teacher that was trained on such images")

    spellings = {own_label: splits.classes[label] for label, own_label in matches.items()}
    classes = tuple(spellings.get(label, category) for label, category in enumerate(weights.classes))
    settings = weights.config.model_copy(update={"ops": config.ops, "allow_imports": config.allow_imports})
    return restore_model(replace(weights, classes=classes), settings, source).requires_grad_(False)


def inherit_heads(weights: Checkpoint, model: Detector) -> None:
    """Start a new model from all that fits of the teacher's neck and heads (Kang et al., 2021).

    They are of use from the first step, since the model learns to give them the features that they know.
    """
    if weights.config.model.neck.channels != model.config.neck.channels or os.environ.get("NOINH"):
        return
    own_parts = ("backbone.", "normalise.", "neck.laterals.")  # these depend on the backbone
    tensors = {name: tensor for name, tensor in weights.tensors.items() if not name.startswith(own_parts)}
    fresh = model.state_dict()
    has_head = {name.partition(".")[0] for name in tensors}
    kept = {name: fresh[name] for name in fresh if name.startswith(own_parts) or name.partition(".")[0] not in has_head}
    transfer(replace(weights, tensors=tensors | kept), model, "the teacher")
