"""`train.folds`: a model on all the images, and then one for each fold, whose pooled detections give its scores."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import get_args

from detkit.config.resolver import ConfigResolver
from detkit.config.source import ConfigSource
from detkit.data.interop.own_dataset import OwnDatasets
from detkit.data.preparation import TrainingData
from detkit.distributed.launch import Launch
from detkit.distributed.world import World
from detkit.engine.checkpoint.checkpointer import write_metrics
from detkit.engine.checkpoint.run_folder import RunFolder, claim_folder, fold_folder, run_output
from detkit.engine.run import run_training, write_report
from detkit.engine.setup import RunSetup, set_up
from detkit.evaluation.evaluation import Evaluation
from detkit.evaluation.metrics import Kind
from detkit.weights.file import read_checkpoint, write_checkpoint

log = logging.getLogger(__name__)


def run_folds(
    whole: RunSetup, own: OwnDatasets | None, world: World, launches: Sequence[Launch], started_at: float
) -> Evaluation:
    """Take the run on all images, and each fold's, to its end. Call it on every rank."""
    train = whole.config.train
    assert train.folds
    if minutes := train.for_one_model().max_minutes:
        message = "train.max_minutes=%g leaves %.3g minutes for each of the %d folds, and for the model on all images"
        log.info(message, train.max_minutes, minutes, train.folds)

    with ExitStack() as stack:
        folders = {}

        def claim_all() -> None:  # so that a file in the way shows before any training
            for fold in range(1, (train.folds or 0) + 1):
                path = fold_folder(whole.folder.path, fold)
                has_begun = whole.folder.resumes and RunFolder(path, resumes=True).config.exists()
                folders[fold] = stack.enter_context(claim_folder(path, None, has_begun, launches))

        def set_up_fold(fold: int) -> RunSetup:
            log.info("fold %d of %d", fold, train.folds)
            settings = whole.config.model_dump(mode="json")
            settings["allow_imports"] = list(whole.config.allow_imports)
            settings["train"]["fold"] = fold
            resolver = ConfigResolver(ConfigSource.of(settings, "the run on all images"))
            return set_up(resolver, folders[fold], own, world)

        world.from_main(claim_all)
        data = TrainingData.of(whole.splits, whole.config, own)
        run_training(whole, data, world, started_at)

        evaluations = []
        for fold in range(1, train.folds + 1):
            started_at = time.monotonic()
            start = world.from_main(partial(set_up_fold, fold))
            evaluations.append(run_training(start, TrainingData.of(start.splits, start.config, own), world, started_at))
        return world.from_main(lambda: _pool(whole, data, evaluations))


def _pool(whole: RunSetup, data: TrainingData, evaluations: Sequence[Evaluation]) -> Evaluation:
    """Score all folds' detections together, and give the model on all images those scores and their threshold."""
    truth = whole.splits.pooled
    assert truth is not None
    truth = truth.with_categories(truth.first_ids()).with_skeleton(whole.config.model.skeleton)
    results = [result for one in evaluations if one.outcomes for result in one.outcomes.results]
    kinds = [kind for kind in get_args(Kind) if any(kind in one.metrics for one in evaluations)]
    pooled = Evaluation.of(truth, results, kinds, whole.config.model)
    pooled = replace(pooled, class_names=evaluations[0].class_names)

    folder, output = whole.folder, run_output(whole.folder.path)
    for path in (folder.last, folder.best):
        weights = replace(read_checkpoint(path), metrics=pooled.metrics, threshold=pooled.threshold)
        write_checkpoint(weights, path, output.atomic_write)
    write_metrics(pooled.metrics, output)

    pooled.warn_of_hidden_classes()
    scored_on = f"{truth.describe()}, each by the one of {len(evaluations)} fold models that did not learn from it"
    write_report(whole, pooled, scored_on, data.train)
    return replace(pooled, outcomes=None)
