"""The training loop."""

import logging
import time
from collections.abc import Iterator, Sequence

import numpy as np
from tqdm import tqdm

from detkit.data.loading.dataset import Source
from detkit.engine.checkpoint.checkpointer import Checkpointer
from detkit.engine.metrics.monitor import Monitor
from detkit.engine.metrics.pace import Pace, describe_duration
from detkit.engine.metrics.writers import LogEntry, Writer
from detkit.engine.optim.ema import bn_running_stats
from detkit.engine.optim.schedule import ENDLESS, Schedule
from detkit.engine.optim.time_budget import SETTLING_STEPS, Fit
from detkit.engine.progress import Progress
from detkit.engine.signals import DeferredSignals
from detkit.engine.step_loader import StepLoader
from detkit.engine.stopwatch import Stopwatch
from detkit.engine.time_limit import TimeLimit
from detkit.engine.train_step import StepDoesNotFit, TrainStep
from detkit.errors import DetkitError, RunError, as_detkit_error, stopped_by
from detkit.evaluation.evaluation import Evaluation
from detkit.evaluation.evaluator import Evaluator
from detkit.evaluation.metrics import ap_sum
from detkit.evaluation.table import headline
from detkit.progress import progress_bar
from detkit.report.pictures import sample_predictions
from detkit.structures.batch import Batch

log = logging.getLogger(__name__)
FORECAST_AFTER = 5  # steps; the first ones are slow


class Trainer:
    """Takes a run from its `progress` to its end: step, checkpoint, evaluate, log.

    Every rank runs one. Only rank 0 has a `checkpointer`, `writers`, a `time_limit` if one is set,
    and the steps' losses in its `progress`. `evaluator` is None without a validation split, whose
    images are `val_images`.
    """

    def __init__(
        self,
        train_step: TrainStep,
        schedule: Schedule,
        progress: Progress,
        evaluator: Evaluator | None,
        val_images: Source,
        checkpointer: Checkpointer | None,
        writers: Sequence[Writer],
        stopwatch: Stopwatch,
        time_limit: TimeLimit | None,
    ) -> None:
        self.train_step = train_step
        self.schedule = schedule
        self.progress = progress
        self.evaluator = evaluator
        self.val_images = val_images
        self.checkpointer = checkpointer
        self.writers = writers
        self.stopwatch = stopwatch
        self.time_limit = time_limit

        self.world = train_step.world
        self.signals = DeferredSignals()
        self.monitor = Monitor(progress, self.world, train_step.dtype)
        self.pace = Pace(schedule.config.batch_size)
        self._saved_at = time.monotonic()
        self._is_diverging = False  # at the latest checkpoint, which then saved nothing
        self._first_step = progress.step
        self._has_forecast = False
        # The latest step's, since a fit may change the schedule before that step is logged.
        self._lr = schedule.rate(progress.step) if progress.step else 0.0

    def run(self, steps: StepLoader) -> None:
        """Train on `steps`, which gives this process's micro-batches for each step that is left."""
        progress = self.progress
        if progress.is_finished:
            return

        with self.signals, self._progress_bar() as bar:
            if progress.step == 0:
                self._checkpoint(with_last=False)  # a disk that is too small shows now
            elif progress.logged_step < progress.step:
                self._evaluate_and_log(bar)  # the state was saved before this

            if not progress.is_finished:
                self._train(steps, bar)
            self._save_finished()

        if self.time_limit:
            self.time_limit.announce_end(self.schedule, progress.step)

    def _train(self, steps: StepLoader, bar: tqdm) -> None:
        if self.time_limit:
            self.time_limit.begin(has_saved=self.progress.step == 0)

        timed_steps = self.pace.timed(steps)
        while not self.progress.is_finished:
            try:
                self._step(self._load(timed_steps))
            except StepDoesNotFit:
                if steps.make_room(self.train_step):
                    continue
                self._save_before_failing()
                raise
            signal, is_save_due = self._agree()
            bar.total = self._known_steps
            bar.update()
            if signal:
                self._checkpoint(with_last=True)
                raise stopped_by(signal, by_all=True)

            # Saving comes first, so that a failure or a signal in an evaluation loses no training.
            if self.schedule.evaluates(self.progress.step):
                # `_evaluate` saves last.safetensors, once it has chosen the score threshold.
                self._checkpoint(with_last=False)
            elif is_save_due:
                self._checkpoint(with_last=True)

            self._evaluate_and_log(bar)
            if self.time_limit and self.schedule.evaluates(self.progress.step):
                self.time_limit.note_evaluation()

    def _agree(self) -> tuple[int, int]:
        """Any rank's signal, and whether a save is due: all must save and stop at the same step.

        The same exchange brings rank 0's fit of the schedule to the others, which offer zeros.
        """
        step = self.progress.step
        own_fit = self.time_limit.fit(self.schedule, step) if self.time_limit else Fit()
        agreed = self.world.all_reduce_max(self.signals.received, self._is_save_due(), *own_fit)
        signal, is_save_due, steps, skips_evaluation = agreed

        if steps:
            is_settled = step > self._first_step + SETTLING_STEPS
            self.schedule = self.schedule.fitted(step, steps, bool(skips_evaluation), is_settled)
            self.schedule.store_fit(self.progress)
        return signal, is_save_due

    def _load(self, steps: Iterator[Sequence[Batch]]) -> Sequence[Batch]:
        """The next step's micro-batches. If any rank cannot load its own, all save and stop.

        A deleted image or a dead worker does the model no harm, so no training need be lost.
        """
        failure = None
        try:
            batches = next(steps)
        except Exception as error:  # a user's Dataset can raise anything
            failure = error

        signal, has_failed = self.world.all_reduce_max(self.signals.received, failure is not None)
        if not has_failed:
            return batches

        self._save_before_failing()
        if signal:  # it was sent to the whole job, and has ended the workers
            raise stopped_by(signal, by_all=True)
        failure = self._loading_error(failure)
        self._note_the_save(failure)
        raise failure

    def _save_before_failing(self) -> None:
        if self.progress.step > self._first_step:
            self._checkpoint(with_last=True)

    def _loading_error(self, failure: Exception | None) -> Exception:
        """This rank's own `failure`, or else one that quotes another rank's. Call it on all."""
        quoted = None
        if failure is not None:
            cause = as_detkit_error(failure)
            what = f"rank {self.world.rank} cannot load step {self.progress.step + 1}: {cause.what}"
            quoted = RunError(what, cause.where, cause.fix)

        by_rank = self.world.gather(quoted)
        first = self.world.from_main(lambda: next(filter(None, by_rank)))
        return failure or first

    def _note_the_save(self, error: Exception) -> None:
        """Add to an error that the run has been saved at this very step."""
        if self.progress.step == 0 or self._is_diverging:
            return
        note = f"the run is saved after step {self.progress.step}, so --resume loses nothing"
        if isinstance(error, DetkitError):
            error.fix = f"{error.fix}; {note}" if error.fix else note
        else:
            error.add_note(note)

    def _step(self, batches: Sequence[Batch]) -> None:
        step = self.progress.step + 1
        self.world.begin_step(step)
        self._lr = self.schedule.rate(step)
        train_metrics = self.train_step(batches, self._lr)
        self.monitor.add(step, [batch.names for batch in batches], train_metrics)
        self.progress.step = step

    def _checkpoint(self, with_last: bool) -> None:
        """Save the resume state, and before it last.safetensors if `with_last`."""
        self.monitor.collect(is_last=self.progress.step == self.schedule.steps)
        if self.checkpointer:
            self._flush_writers()
            if with_last:
                self.checkpointer.save_last()
            self.progress.seconds = self.stopwatch.read()
            self.checkpointer.save_state()
        # This also waits for rank 0: no rank may stop before the state is whole.
        self._is_diverging = self.world.from_main(lambda: self.progress.is_diverging)
        self._saved_at = time.monotonic()

    def _evaluate_and_log(self, bar: tqdm) -> None:
        """Evaluate and log if this step calls for it, and decide whether the run has finished."""
        step = self.progress.step
        if not self.schedule.logs(step):  # a step that evaluates also logs
            return

        train_metrics = self._training_metrics()
        self._forecast_once(train_metrics["images_per_second"])
        evaluation = self._evaluate() if self.schedule.evaluates(step) else Evaluation()
        self._log(train_metrics, evaluation, bar)

        self.progress.logged_step = step
        self.progress.is_finished = step >= self.schedule.steps or self._stops_early()
        self.pace.restart()

    def _evaluate(self) -> Evaluation:
        """Score the model, and save it as the last and perhaps as the best."""
        self.world.begin(f"the evaluation after step {self.progress.step}")
        try:
            evaluation = self._score()
        except DetkitError as error:
            self._note_the_save(error)
            raise
        finally:
            if self.checkpointer:  # the weights are of use even if scoring fails or is interrupted
                self.checkpointer.save_last()

        if self.checkpointer:
            is_best = self.checkpointer.save_if_best(evaluation)
            self._announce_scores(evaluation, is_best)
        return evaluation

    def _score(self) -> Evaluation:
        if self.evaluator is None:
            return Evaluation()

        # Every rank scores the model that rank 0 saves.
        self.world.broadcast_(bn_running_stats(self.train_step.eval_model))
        with self.signals.interruptible():
            evaluation = self.evaluator()
        self.train_step.model.train()

        self.progress.note_ap_sum(ap_sum(evaluation.metrics))
        self.progress.threshold = evaluation.threshold
        return evaluation

    def _log(self, train_metrics: dict[str, float | None], evaluation: Evaluation, bar: tqdm) -> None:
        if not self.world.is_main:
            return

        entry = LogEntry(self.progress.step, train_metrics, evaluation.flat(), self._pictures(evaluation))
        for writer in self.writers:
            writer.write(entry)

        shown = {
            "loss": train_metrics["loss"],
            "img/s": train_metrics["images_per_second"],
            "data wait": train_metrics["data_wait"],
        }
        bar.set_postfix(shown, refresh=False)

    def _save_finished(self) -> None:
        if self.checkpointer:
            self._flush_writers()
            # A run resumed with less patience may stop between evaluations, with its weights unsaved.
            if not self.schedule.evaluates(self.progress.step):
                self.checkpointer.save_last()
            self.progress.seconds = self.stopwatch.read()
            self.checkpointer.save_finished()
        self.world.wait_for_main()

    def _flush_writers(self) -> None:
        """A state says which rows have been logged, so they must reach the disk before it does."""
        for writer in self.writers:
            writer.flush()

    @property
    def _epoch(self) -> float:
        return self.progress.step / self.schedule.epoch_steps

    @property
    def _known_steps(self) -> int | None:
        return None if self.schedule.steps == ENDLESS else self.schedule.steps

    def _is_save_due(self) -> bool:
        return time.monotonic() - self._saved_at > 60 * self.schedule.config.save_every_minutes

    def _stops_early(self) -> bool:
        if not self.schedule.is_out_of_patience(self.progress):
            return False
        evaluations = self.progress.stale_evaluations
        log.info("stopping early: AP has not risen in %d evaluations", evaluations)
        return True

    def _training_metrics(self) -> dict[str, float | None]:
        """The mean losses and the speed since the last row of the log."""
        self.monitor.collect()
        return {
            "epoch": self._epoch,
            "lr": self._lr,
            **self.monitor.pop_means(),
            **self.pace.read(),
        }

    def _pictures(self, evaluation: Evaluation) -> dict[str, np.ndarray]:
        """The predictions on a few validation images."""
        if not evaluation.outcomes:
            return {}
        threshold = evaluation.threshold or 0.0
        pictures = sample_predictions(evaluation.outcomes, threshold, self.val_images, evaluation.class_names)
        return {f"predictions/{number}": picture for number, picture in enumerate(pictures, 1)}

    def _announce_scores(self, evaluation: Evaluation, is_best: bool) -> None:
        if not evaluation.metrics:
            return
        message = headline(evaluation.metrics)
        if is_best:
            message += ", the best so far"
        if evaluation.losses:
            message += f"; validation loss {evaluation.losses['loss']:.3f}"
        log.info("epoch %.3g: %s", self._epoch, message)

    def _forecast_once(self, images_per_second: float | None) -> None:
        """Say how long the run will take, as soon as its speed is known."""
        step = self.progress.step
        has_warmed_up = step >= self._first_step + FORECAST_AFTER
        if self._has_forecast or self.schedule.is_fitted or not images_per_second:
            return
        if not (has_warmed_up or self.schedule.evaluates(step)):
            return

        validation_images = self.evaluator.inputs if self.evaluator else 0
        seconds = self.schedule.images_left(step, validation_images) / images_per_second
        if minutes := self.schedule.config.max_minutes:
            seconds = min(seconds, 60 * minutes - self.stopwatch.read())
        log.info("expected time: %s", describe_duration(seconds))
        self._has_forecast = True

    def _progress_bar(self) -> tqdm:
        return progress_bar(
            "training",
            total=self._known_steps,
            initial=self.progress.step,
            unit="step",
            dynamic_ncols=True,
            mininterval=1,
            disable=not self.world.is_main,
        )
