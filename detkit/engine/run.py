"""Puts a run's parts together on every rank, trains, and writes the report."""

import logging
from contextlib import ExitStack
from dataclasses import replace

import torch

from detkit.data.loading.batches import TrainingBatches
from detkit.data.loading.collate import training_padding
from detkit.data.loading.dataset import Source
from detkit.data.preparation import TrainingData
from detkit.distributed.world import World
from detkit.engine.checkpoint.checkpointer import Checkpointer
from detkit.engine.checkpoint.run_config import write_config
from detkit.engine.checkpoint.run_folder import REPORT, write_data_decisions
from detkit.engine.device import choose_device, describe_device
from detkit.engine.failures import explained
from detkit.engine.fast_step.step import GraphedStep, checked_buckets, has_few_sizes, wants_fast_paths
from detkit.engine.micro_batching import MemoryProbe, micro_batchings
from detkit.engine.schedule import Schedule
from detkit.engine.setup import RunSetup
from detkit.engine.step_loader import StepLoader
from detkit.engine.teacher import Distillation
from detkit.engine.time_limit import Stopwatch, TimeLimit
from detkit.engine.train_step import StepSettings, TrainStep, supervised
from detkit.engine.trainer import Trainer
from detkit.engine.writers import ROWS_FILE, build_writers, read_rows
from detkit.errors import Stopped, shell_quoted
from detkit.evaluation.evaluation import Evaluation
from detkit.evaluation.evaluator import Evaluator
from detkit.fast.precision import choose_precision
from detkit.memory import using_device
from detkit.ops.cpu.openmp import sharing_the_cores
from detkit.report.model_page import write_model_page
from detkit.weights.file import read_checkpoint

log = logging.getLogger(__name__)


def run_training(start: RunSetup, data: TrainingData, world: World, started_at: float) -> Evaluation:
    """Train from `start` to the end of the run. Call it on every rank.

    `started_at` is the `time.monotonic()` from which the run's time counts.
    Returns the best model's evaluation, which has no metrics without a validation split.
    """
    config = start.config
    folder = start.folder
    progress = start.progress
    splits = start.splits
    stopwatch = Stopwatch(started_at, progress.seconds)

    device = choose_device(config.device, world)
    world.use(device)
    batches = _training_batches(start, data, device, world)
    schedule = Schedule.of(config.train, splits.epoch_steps(config), progress.extended_at)

    steps = StepLoader(batches, progress, schedule.steps, device, config.data.workers, world)

    with explained(start, steps, world), using_device(device), ExitStack() as stack:
        # The steps seed the global generators, which the caller gets back as they were.
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.enter_context(sharing_the_cores(device))

        train_step = _build_train_step(start, data, steps, schedule, device, world)
        evaluator = _build_evaluator(start, data, train_step)
        evaluator.rehearse()  # a sanity check on one batch, so that a fault shows before any training
        train_step.model.train()
        if not progress.is_finished:
            _announce(start, schedule, train_step)

        trainer = Trainer(train_step, schedule, progress, evaluator, splits.has_val, data.val, stopwatch)
        if world.is_main:
            write_config(folder, config, start.config_file)
            write_data_decisions(folder, splits, config.data.train + config.data.val)
            trainer.writers = build_writers(folder.path, progress.logged_step, config)
            stack.callback(_close_writers, trainer)
            trainer.checkpointer = Checkpointer(folder, config, splits, train_step, progress)
            if minutes := schedule.config.max_minutes:
                trainer.time_limit = TimeLimit(minutes, schedule, stopwatch, evaluator)

        stack.callback(steps.close)
        try:
            trainer.run(steps)
        except Stopped:
            out = shell_quoted(folder.path.parent if config.train.fold else folder.path)
            log.warning("stopped; to continue: detkit train --resume --out %s", out)
            raise

        checkpointer = trainer.checkpointer
        evaluation = _best_evaluation(start, evaluator, checkpointer)
        if world.is_main:
            evaluation.warn_of_hidden_classes()
            scored_on = splits.truth.describe() + (", held out" if splits.is_held_out else "")
            write_report(start, evaluation, scored_on if splits.has_val else None, data.val)
        return replace(evaluation, metrics=world.from_main(lambda: checkpointer.best_metrics if checkpointer else {}))


def _close_writers(trainer: Trainer) -> None:
    for writer in trainer.writers:
        writer.close(trainer.progress.is_finished)


def _training_batches(start: RunSetup, data: TrainingData, device: torch.device, world: World) -> TrainingBatches:
    config = start.config
    sampler = start.splits.sampler(config)
    class_names = [category.name for category in start.splits.classes]
    micro_batches = world.size * config.train.accumulate  # in a step, over all ranks
    padding = training_padding(config, on_gpu=device.type == "cuda")
    return TrainingBatches(data.train, sampler, config, class_names, micro_batches, padding)


def _choose_precision(start: RunSetup, device: torch.device, world: World) -> str:
    setting = start.config.train.precision
    earlier = start.progress.precision
    precision = choose_precision(setting, device, world, earlier, start.config.model.bf16_on_cpu)
    if setting == "auto":
        if earlier not in (None, precision):
            log.warning("the run goes on in %s, since %s does not suit its devices now", precision, earlier)
        start.progress.precision = precision
    return precision


def _build_train_step(
    start: RunSetup, data: TrainingData, steps: StepLoader, schedule: Schedule, device: torch.device, world: World
) -> TrainStep:
    """Choose the precision, the micro-batches and the graphs, in that order, while the model is still on the CPU."""
    config = start.config
    has_steps_left = not start.progress.is_finished
    is_fast = has_steps_left and wants_fast_paths(config, schedule, device)
    benchmarks = is_fast and has_few_sizes(config, data.train.sizes)
    objective = Distillation(start.teacher) if start.teacher else supervised
    settings = StepSettings(config.train, _choose_precision(start, device, world), world, benchmarks, objective)

    ways = micro_batchings(config, world.size, start.progress.micro_batches)
    if has_steps_left and device.type == "cuda":
        probe = MemoryProbe(start.model, config, settings, device, steps.batches[0], data.train.sizes, data.val.sizes)
        ways = probe.fitting(ways)
    steps.split(ways)
    settings = ways[0].applied_to(settings)

    buckets = checked_buckets(start.model, config, settings, steps.batches, device) if is_fast else None
    world.wait_for_all()  # a check that hangs may outlast a step's time-out

    model = start.model.to(device)
    train_step = GraphedStep(model, settings, buckets) if buckets else TrainStep(model, settings)
    train_step.load_state_dict(start.train_step_state)
    start.train_step_state.clear()  # or a second copy would stay in memory for the whole run
    return train_step


def _build_evaluator(start: RunSetup, data: TrainingData, train_step: TrainStep) -> Evaluator:
    return Evaluator(
        train_step.eval_model,
        start.splits.truth,
        data.val,
        start.config,
        train_step.world,
        trained_in=train_step.settings.precision,
        free_memory=train_step.release_graphs,
    )


def _best_evaluation(start: RunSetup, evaluator: Evaluator, checkpointer: Checkpointer | None) -> Evaluation:
    """The best model's evaluation, on rank 0. One from before a resume is made again."""
    world = evaluator.world
    evaluation = checkpointer.best_evaluation if checkpointer else None

    if start.splits.has_val and world.from_main(lambda: evaluation is None):
        best = world.from_main(lambda: read_checkpoint(start.folder.best))
        evaluator.model.load_state_dict(best.tensors)
        return evaluator()
    return evaluation or Evaluation()


def _announce(start: RunSetup, schedule: Schedule, train_step: TrainStep) -> None:
    devices = describe_device(train_step.model.device)
    if train_step.world.size > 1:
        devices += f" and {train_step.world.size - 1} more"
    precision = str(train_step.dtype).removeprefix("torch.")

    log.info("schedule: %s", schedule.describe())
    log.info("training on %s in %s, into %s", devices, precision, start.folder.path)


def write_report(start: RunSetup, evaluation: Evaluation, scored_on: str | None, images: Source) -> None:
    """Write report.html, from the logged rows and the best model's `evaluation` on the `images`."""
    splits = start.splits
    facts = {"Weights": str(start.folder.best), "Trained on": splits.train.describe()}
    if splits.taught:
        facts["Also trained on"] = splits.taught.describe()
    if scored_on:
        facts["Scored on"] = scored_on
    facts |= splits.leaks

    rows = read_rows(start.folder.path / ROWS_FILE)
    page = start.folder.path / REPORT
    datasets = start.config.data.train + start.config.data.val
    write_model_page(page, facts, rows, evaluation, lambda index: images.sample(index).image, datasets)
