"""`train.teacher`: a trained model gives a new one its heads, and features to imitate on every image.

For the images in `data.unlabelled` it gives labels too; see labelling/unlabelled.py.
"""

import copy
import logging
import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from detkit.config.schema import Config
from detkit.data.checks.inspection import Inspection
from detkit.data.preparation import Splits
from detkit.data.seen import NOTHING_SEEN
from detkit.distributed.world import World
from detkit.engine.checkpoint.run_folder import RunFolder, run_output
from detkit.engine.checkpoint.state_file import State
from detkit.engine.device import move_to_device
from detkit.engine.schedule import Schedule
from detkit.engine.train_step import LABELLED, Streams
from detkit.errors import WeightsError, abridge
from detkit.inference.backend import ImageDetector, TorchBackend, inference_batch_size
from detkit.inference.predictor import assemble
from detkit.inference.runner import RunnerSettings
from detkit.inference.tta import TTASettings
from detkit.labelling import unlabelled
from detkit.models.crowds import Growth
from detkit.models.detector import Detector
from detkit.sharing import portable
from detkit.structures.category import match_names
from detkit.structures.threshold import FALLBACK_THRESHOLD
from detkit.weights.build import restore_model
from detkit.weights.file import Checkpoint
from detkit.weights.transfer import transfer

log = logging.getLogger(__name__)
FEATURE_WEIGHT = 6
LABELLING_SHARE = 0.25  # of a time limit, for labelling the unlabelled images


@dataclass(frozen=True)
class Distillation:
    """The usual objective, and one more loss: how far the feature pyramid is from the `teacher`'s."""

    teacher: Detector  # in evaluation mode; it follows the student to its device

    def __call__(self, model: Detector, streams: Streams, static: bool) -> dict[str, Tensor]:
        batch = streams[LABELLED]
        pyramid = model.features(batch)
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


@dataclass(frozen=True)
class Teacher:
    """The file `train.teacher`, and its model: on the CPU, and with its classes spelt as the data's."""

    weights: Checkpoint
    model: Detector

    @classmethod
    def of(cls, weights: Checkpoint, config: Config, splits: Splits) -> "Teacher":
        """Raises a WeightsError if these weights cannot teach this run."""
        source = str(config.train.teacher)
        if config.model.weights and not config.data.unlabelled:
            what = "a run that starts from a trained detector learns from a teacher only through unlabelled images"
            raise WeightsError(what, source, "give data.unlabelled; or train a new model, as with --config nano")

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
        return cls(weights, restore_model(replace(weights, classes=classes), settings, source).requires_grad_(False))

    def pass_heads_to(self, model: Detector) -> None:
        """Start a new model from all that fits of the neck and the heads (Kang et al., 2021).

        They are of use from the first step, since the model learns to give them the features that they know.
        """
        if self.model.config.neck.channels != model.config.neck.channels:
            return
        own_parts = ("backbone.", "normalise.", "neck.laterals.")  # these depend on the backbone
        passed = {name: tensor for name, tensor in self.weights.tensors.items() if not name.startswith(own_parts)}
        kept = {name: tensor for name, tensor in model.state_dict().items() if name.startswith(own_parts)}
        transfer(replace(self.weights, tensors=passed | kept), model, "the teacher")

    def with_unlabelled(
        self,
        splits: Splits,
        config: Config,
        inspection: Inspection,
        folder: RunFolder,
        state: State | None,
        world: World,
    ) -> Splits:
        """Add the images of `data.unlabelled`, and label them. A resumed run keeps the labels that it had."""
        output, labels = run_output(folder.path), folder.path / unlabelled.LABELS
        output.claim([labels])

        is_unchanged = (
            state and state.data == splits.fingerprints and _sources(state.weights.config) == _sources(config)
        )
        if not (is_unchanged and labels.exists()):
            schedule = Schedule.of(config.train, splits.epoch_steps(config))
            images = unlabelled.find_unlabelled(inspection, output)
            order = np.random.default_rng(config.train.seed).permutation(len(images))
            images = [images[index] for index in order[: schedule.steps * config.train.batch_size]]  # all that it draws
            seconds = LABELLING_SHARE * 60 * (schedule.config.max_minutes or math.inf)
            threshold = self.weights.threshold or FALLBACK_THRESHOLD
            unlabelled.write_labels(images, self._detector(config, world), threshold, seconds, output)

        taught = unlabelled.read_labels(folder.path, config, [category.name for category in splits.classes])
        return replace(splits, taught=taught, seen=splits.seen.also_learnt(NOTHING_SEEN.after(taught, None)))

    def _detector(self, config: Config, world: World) -> ImageDetector:
        """A copy on the run's device, which detects as `predict` would."""
        model = copy.deepcopy(self.model)
        move_to_device(model, config.device, world)
        batch_size = inference_batch_size(config, model.device)
        backend = TorchBackend(model, RunnerSettings.of(config), batch_size, growth=Growth(True, True))
        return assemble(backend, TTASettings.of(self.weights.config, model.classes))


def _sources(config: Config) -> object:
    """The paths that the teacher's labels come from, as a resume state spells them."""
    return portable({"data": {"unlabelled": [*config.data.unlabelled]}, "train": {"teacher": config.train.teacher}})
