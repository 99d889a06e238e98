"""The training loop."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from tqdm import tqdm

from detkit.engine.monitor import Monitor
from detkit.engine.run_folder import RunFolder
from detkit.engine.schedule import Schedule
from detkit.engine.stepper import Stepper
from detkit.evaluation.evaluator import Evaluator
from detkit.evaluation.metrics import Metrics
from detkit.evaluation.table import headline
from detkit.structures.batch import Batch

log = logging.getLogger(__name__)


@dataclass
class Trainer:
    stepper: Stepper
    schedule: Schedule
    evaluator: Evaluator | None
    folder: RunFolder
    best: Metrics = field(default_factory=dict)

    def run(self, batches: Iterable[Batch]) -> None:
        model, schedule, monitor = self.stepper.model, self.schedule, Monitor()
        model.train()
        with tqdm(total=schedule.steps, desc="training", unit="step", dynamic_ncols=True, mininterval=1) as bar:
            for step, batch in enumerate(batches, 1):
                rate = schedule.rate(step)
                monitor.add(step, batch.names, self.stepper(batch, rate))
                bar.update()
                if schedule.logs(step):
                    figures = monitor.read(last=step == schedule.steps)
                    bar.set_postfix(loss=figures["loss"], refresh=False)
                    metrics = self._evaluate_and_save(step) if schedule.evaluates(step) else {}
                    self.folder.log(step, {"epoch": step / schedule.epoch_steps, "lr": rate, **figures}, metrics)

    def _evaluate_and_save(self, step: int) -> Metrics:
        model = self.stepper.model
        self.folder.save_last(model)
        with torch.compiler.set_stance("force_eager"):  # evaluation has too many shapes to be worth compiling
            metrics = self.evaluator() if self.evaluator else {}
        model.train()
        if is_best := _merit(metrics) >= _merit(self.best):
            self.best = metrics
            self.folder.save_best(model, metrics)
        if metrics:
            epoch = step / self.schedule.epoch_steps
            log.info("epoch %.3g: %s%s", epoch, headline(metrics), ", the best so far" if is_best else "")
        return metrics


def _merit(metrics: Metrics) -> float:
    """Box AP plus mask AP. Without a validation split it is always 0, so the best weights are the last."""
    return sum(figures["AP"] or 0 for figures in metrics.values())
