"""Rank 0's work before a run: the config, the checks on the data and the model, in that order."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from detkit.config.importing import require_allowed
from detkit.config.resolver import ConfigResolver
from detkit.config.schema import Config
from detkit.config.shipped import shipped_folder
from detkit.config.source import ConfigSource
from detkit.data.checks.inspection import Inspection
from detkit.data.interop.own_dataset import OwnDatasets
from detkit.data.preparation import Splits, accept_training_data, read_training_data
from detkit.data.seen import NOTHING_SEEN
from detkit.data.shapes import SHAPES
from detkit.data.transforms.augmentation import Augmentation
from detkit.distributed.world import World
from detkit.engine.checkpoint import resuming
from detkit.engine.checkpoint.run_config import read_config, with_saved_settings
from detkit.engine.checkpoint.run_folder import RunFolder, claim_data_decisions
from detkit.engine.checkpoint.state_file import State
from detkit.engine.device import choose_device, warn_of_unseen_gpu
from detkit.engine.schedule import Progress, Schedule
from detkit.engine.teacher import Teacher
from detkit.errors import ConfigError, DataError
from detkit.models.detector import Detector
from detkit.recipe.choices import CHOSEN, Machine
from detkit.recipe.fitting import fit_to_data, reading_config
from detkit.weights.build import (
    initial_model,
    named_weights,
    open_weights,
    resolve_with_weights,
    restore_model,
    with_trained_settings,
)
from detkit.weights.file import Checkpoint

log = logging.getLogger(__name__)
WEIGHTS_KEYS = ("model.weights", "model.backbone.weights", "model.backbone.cnn_weights", "train.teacher")
PATH_KEYS = ("data.train", "data.val", "data.unlabelled", "data.images", "data.names", *WEIGHTS_KEYS)


@dataclass(frozen=True)
class RunSetup:
    """All that a rank needs to start or resume training.

    Rank 0 makes it and sends it to the others. So they read neither labels nor weights, and need
    not see the run's folder.
    """

    folder: RunFolder
    config: Config
    splits: Splits
    model: Detector  # on the CPU
    progress: Progress = field(default_factory=Progress)
    train_step_state: dict[str, Tensor] = field(default_factory=dict)  # empty in a new run
    config_file: ConfigSource = field(default_factory=ConfigSource)  # the folder's, as it was read
    teacher: Detector | None = None  # whose features the model imitates; on the CPU


def set_up(resolver: ConfigResolver, folder: RunFolder, own: OwnDatasets | None, world: World) -> RunSetup:
    """Resolve a run's config, check its data, and build or restore its model. For rank 0.

    `resolver` holds what the user states, and `own` the user's Datasets, if they take the place of files.
    """
    state = None
    config_file = read_config(folder)
    if folder.resumes:
        state = resuming.newest_state(folder)
        resolver = with_saved_settings(resolver, folder, state.weights.config if state else None, config_file)
    _make_paths_absolute(resolver.user)
    _make_paths_absolute(resolver.saved_run)

    if state:
        config = resuming.resumed_config(resolver, folder, state)
        choose_device(config.device, world)
        weights, inspection = None, read_training_data(config, own)
    else:
        config, weights, inspection = settle_new_run(resolver, own, world)
    warn_of_unseen_gpu(config.device)
    _check_batch_size(config, world)

    if config.train.folds and own and "val" in inspection.written:
        raise ConfigError("folds are made of one Dataset", "train.folds", "leave `val` out, or join it with `data`")
    teacher_weights = open_weights(config.train.teacher) if config.train.teacher else None
    splits = accept_splits(inspection, config, state.weights if state else weights, teacher_weights)
    config = splits.completed(config)
    if config.train.folds and not state:
        _check_folds_are_unseen(splits, config, [weights, teacher_weights])
    _check_against_data(config, splits, folder)
    claim_data_decisions(folder, splits)

    if state:
        setup = _resumed_setup(folder, config, splits, state)
    else:
        setup = RunSetup(folder, config, splits, initial_model(config, splits.classes, weights))
    if teacher_weights:
        teacher = Teacher.of(teacher_weights, config, splits)
        if not state and not config.model.weights:
            teacher.pass_heads_to(setup.model)
        if config.data.unlabelled:
            splits = teacher.with_unlabelled(setup.splits, config, inspection, folder, state, world)
            setup = replace(setup, splits=splits)
        # A trained detector's heads know features of their own, which imitating another's would spoil.
        setup = replace(setup, teacher=None if config.model.weights else teacher.model)
    return replace(setup, config_file=config_file)


def _resumed_setup(folder: RunFolder, config: Config, splits: Splits, state: State) -> RunSetup:
    resuming.check_data(splits, folder, state)
    splits = replace(splits, classes=list(state.weights.classes))  # in the model's order
    model = restore_model(state.weights, config, f"the resume state in {folder.path}")

    schedule = Schedule.of(config.train, splits.epoch_steps(config))
    progress = resuming.resumed_progress(schedule, splits, folder, state)
    resuming.set_aside_damaged(folder, state)
    return RunSetup(folder, config, splits, model, progress, state.train_step)


def settle_new_run(
    resolver: ConfigResolver, own: OwnDatasets | None, world: World
) -> tuple[Config, Checkpoint | None, Inspection]:
    """Read a new run's data, and fit its config to that. Also returns the weights that it starts from, if any."""
    weights = named_weights(resolver.merged())
    trained = weights.config.model if weights else None
    resolver = with_trained_settings(resolver, weights)

    reading = reading_config(resolver)
    device = choose_device(reading.device, world)  # a missing GPU shows before the data is checked
    inspection = read_training_data(reading, own)
    if inspection.findings.errors():
        inspection.compare()  # which may find their cause, such as a misspelt class in the config
        inspection.findings.refuse_errors()

    gpu_gib = torch.cuda.get_device_properties(device).total_memory / 2**30 if device.type == "cuda" else None
    resolver, explanations = fit_to_data(resolver, inspection, Machine(gpu_gib, world.size), trained)
    for explanation in explanations:
        log.info("%s", explanation)
    config, weights = resolve_with_weights(resolver, weights)
    _check_optimiser(config, resolver.merged())

    levels = {"white_level", "black_level"}
    if own and config.model.input.model_dump(include=levels) != reading.model.input.model_dump(include=levels):
        # An item is known by a hash of its scaled pixels.
        findings, inspection = inspection.findings, read_training_data(config, own)
        inspection.findings = findings
    return config, weights, inspection


def accept_splits(
    inspection: Inspection, config: Config, start: Checkpoint | None, teacher: Checkpoint | None = None
) -> Splits:
    """The splits of a run that starts from these weights, which bring classes and images that they have learnt.

    A teacher passes on what it has learnt, so its images are no test of the model either.
    """
    seen = (start.seen if start else NOTHING_SEEN).also_learnt(teacher.seen if teacher else NOTHING_SEEN)
    return accept_training_data(inspection, config, start.classes if start else (), seen)


def _check_folds_are_unseen(splits: Splits, config: Config, sources: Sequence[Checkpoint | None]) -> None:
    learnt = sum(weights.seen.were_learnt(splits.train).sum() for weights in sources if weights)
    if learnt and not config.data.allow_leaks:
        what = "the folds would score images that the first weights or the teacher have learnt from"
        raise DataError(what, "model.weights, train.teacher", "leave those out, or train without folds")


def _check_batch_size(config: Config, world: World) -> None:
    train = config.train
    micro_batches = world.size * train.accumulate
    if train.batch_size % micro_batches:
        raise ConfigError(
            f"a step's {train.batch_size} images cannot be split evenly among {world.size} processes",
            "train.batch_size",
            f"it counts the images of all processes, so make it a multiple of {micro_batches}",
        )

    normalised_together = train.batch_size // micro_batches
    if train.sync_bn:
        normalised_together *= world.size
    if config.model.backbone.norm == "bn" and normalised_together == 1:
        raise ConfigError(
            "BatchNorm cannot learn its statistics from one image at a time",
            "model.backbone.norm, train.batch_size, train.accumulate",
            "use larger micro-batches, train.sync_bn=true with several processes, frozen_bn, or gn",
        )


def _check_optimiser(config: Config, settings: ConfigSource) -> None:
    """timm's a1 weights do not train with SGD. Only a user who names them too may try."""
    weights = config.model.backbone.weights or ""
    origin = settings.origin("model.backbone.weights") or ""
    is_detkits_choice = origin.startswith((CHOSEN, str(shipped_folder())))
    if ".a1" in weights and is_detkits_choice and config.train.optimizer.type == "sgd" and not config.model.weights:
        fix = f"use adamw, or set model.backbone.weights={weights.partition('.')[0]}.tv_in1k"
        raise ConfigError(f"{weights} is known not to train with SGD", "train.optimizer.type", fix)


def _check_against_data(config: Config, splits: Splits, folder: RunFolder) -> None:
    require_allowed(config.augment, config.allow_imports, str(folder.path))
    # It is built only to raise its errors, which are the config's, before the model is built.
    class_names = [category.name for category in splits.classes]
    Augmentation(config.augment, config.model.input, class_names, config.model.keypoint_names)

    if config.train.patience and not splits.has_val:
        what = "early stopping needs a validation split"
        raise ConfigError(what, "train.patience", "give data.val, or unset it")


def _make_paths_absolute(source: ConfigSource) -> None:
    """The saved config must find its data and its weights from any folder."""
    for key in PATH_KEYS:
        given = source.get(key)
        if given:
            source.set(key, _absolute(given, key), source.origin(key) or "")


def _absolute(given: object, key: str) -> object:
    if isinstance(given, list):
        return [_absolute(one, key) for one in given]
    if not isinstance(given, str) or given in ("", SHAPES) or "://" in given:
        return given

    path = Path(given).expanduser()
    is_path = key.startswith("data.") or path.is_file()  # weights may also be a name on a hub
    return str(path.absolute()) if is_path else given
