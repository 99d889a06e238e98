"""The training loop: step, save, evaluate, log."""

import logging
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any, Self

from tqdm import tqdm

from detkit.data.loading.dataset import Source
from detkit.engine.checkpoint.checkpointer import Checkpointer
from detkit.engine.monitor import Monitor, Throughput
from detkit.engine.optimizer import bn_running_stats
from detkit.engine.schedule import ENDLESS, Progress, Schedule
from detkit.engine.step_loader import StepLoader
from detkit.engine.time_limit import Stopwatch, TimeLimit
from detkit.engine.train_step import StepDoesNotFit, Streams, TrainStep
from detkit.engine.writers import LogEntry, Writer
from detkit.errors import DetkitError, RunError, as_detkit_error, stopped_by
from detkit.evaluation.evaluation import Evaluation
from detkit.evaluation.evaluator import Evaluator
from detkit.evaluation.metrics import ap_sum, headline
from detkit.progress import progress_bar
from detkit.report.pictures import sample_predictions

log = logging.getLogger(__name__)
FORECAST_AFTER = 5  # steps; the first ones are slow


@dataclass
class Trainer:
    """Takes a run from its `progress` to its end.

    Every rank runs one. Only rank 0 has a `checkpointer`, `writers`, a `time_limit` if one is set,
    and the steps' losses in its `progress`. The `evaluator` scores the `val_images`. Unless the run
    `has_val`, those are training images, which serve only to choose the score threshold.
    """

    train_step: TrainStep
    schedule: Schedule
    progress: Progress
    evaluator: Evaluator
    has_val: bool
    val_images: Source
    stopwatch: Stopwatch
    checkpointer: Checkpointer | None = None
    writers: Sequence[Writer] = ()
    time_limit: TimeLimit | None = None

    def __post_init__(self) -> None:
        self.world = self.train_step.world
        self.signals = DeferredSignals()
        self.monitor = Monitor(self.progress, self.world, self.train_step.dtype)
        self.throughput = Throughput(self.schedule.config.batch_size)
        self._saved_at = self.stopwatch.read()
        self._is_diverging = False  # at the latest save, which then wrote nothing
        self._first_step = self.progress.step
        self._has_forecast = False

    def run(self, steps: StepLoader) -> None:
        """Train on `steps`, which gives this process's micro-batches for each step that is left."""
        progress = self.progress
        if progress.is_finished:
            return

        with self.signals, self._progress_bar() as bar:
            self._begin(bar)
            while not progress.is_finished:
                self._step(steps, bar)
                stop_signal, is_save_due, evaluates = self._agree()

                # Saving comes first, so that a failure or a signal in an evaluation loses no training.
                if stop_signal or is_save_due or evaluates:
                    # An evaluation saves last.safetensors itself, with the score threshold that it finds.
                    self._save(with_last=bool(stop_signal) or not evaluates)
                if stop_signal:
                    raise stopped_by(stop_signal, by_all=True)
                evaluation = self._evaluate() if evaluates else None
                self._log(evaluation, bar)
            self._finish()

    def _begin(self, bar: tqdm) -> None:
        """Save a new run, so that a disk that is too small shows at once; or complete a resumed run's last step."""
        progress = self.progress
        if progress.step == 0:
            self._save(with_last=False)
        elif progress.logged_step < progress.step:
            # Where the time decides the length, only the last evaluation is certain to be paid for.
            is_due = progress.fitted_steps is None and self.schedule.evaluates(progress.step)
            self._log(self._evaluate() if is_due or self._is_last_step else None, bar)

        if self.time_limit:
            self.time_limit.begin(has_saved=progress.step == 0)

    def _step(self, steps: StepLoader, bar: tqdm) -> None:
        """Take the next step. If the memory runs out, repeat it in smaller micro-batches."""
        progress = self.progress
        step = progress.step + 1
        time_share = self.schedule.next_time_share(progress)
        while True:
            batches = self._load(steps)
            self.world.begin_step(step)
            try:
                metrics = self.train_step(batches, self.schedule.rate(step, time_share))
                break
            except StepDoesNotFit:
                del batches  # their memory is needed
                if not steps.make_room(self.train_step):
                    self._save_before_failing()
                    raise

        images = [tuple(name for batch in streams.values() for name in batch.names) for streams in batches]
        self.monitor.add(step, images, metrics)
        progress.step = step
        progress.time_share = time_share
        bar.total = self._known_steps
        bar.update()

    def _agree(self) -> tuple[int, bool, bool]:
        """Agree with the other ranks on what follows a step: a signal to stop for, a save, an evaluation.

        The same exchange brings rank 0's plan for the time limit to the others, which offer zeros.
        """
        progress = self.progress
        plan = self.time_limit.plan(progress) if self.time_limit else (0, False)
        is_late = self.stopwatch.read() - self._saved_at > 60 * self.schedule.config.save_every_minutes
        stop_signal, is_save_due, fitted_steps, skips = self.world.all_reduce_max(self.signals.received, is_late, *plan)

        progress.fitted_steps = fitted_steps or progress.fitted_steps
        evaluates = self._is_last_step or (self.schedule.evaluates(progress.step) and not skips)
        return stop_signal, bool(is_save_due), evaluates

    def _save(self, with_last: bool) -> None:
        """Save the resume state, and before it last.safetensors if `with_last`."""
        self.monitor.collect(self._is_last_step)
        if self.checkpointer:
            self.progress.seconds = self.stopwatch.read()
            if with_last:
                self.checkpointer.save_last()
            self.checkpointer.save_state()
        # This also waits for rank 0: no rank may stop before the state is whole.
        self._is_diverging = self.world.from_main(lambda: self.progress.is_diverging)
        self._saved_at = self.stopwatch.read()

    def _evaluate(self) -> Evaluation:
        """Score the model, and save it as the last and perhaps as the best."""
        self._forecast_once()
        self.world.begin(f"the evaluation after step {self.progress.step}")
        with self.throughput.paused():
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

    def _log(self, evaluation: Evaluation | None, bar: tqdm) -> None:
        """Write a row of the log if one is due, and decide whether the run has finished."""
        progress = self.progress
        if evaluation is None and not self.schedule.logs(progress.step):
            return

        self.monitor.collect()  # it waits for the device, so it comes before the speed is read
        if progress.step >= self._first_step + FORECAST_AFTER:
            self._forecast_once()
        rate = self.schedule.rate(progress.step, progress.time_share)
        metrics = {"epoch": self._epoch, "lr": rate, **self.monitor.pop_means(), **self.throughput.read()}
        if self.world.is_main:
            self._write(metrics, evaluation or Evaluation(), bar)

        progress.logged_step = progress.step
        progress.is_finished = self._is_last_step or self._stops_early()
        self.throughput.restart()
        if self.time_limit and evaluation is not None and progress.step > self._first_step:
            self.time_limit.note_evaluation()

    def _finish(self) -> None:
        if self.checkpointer:
            self.progress.seconds = self.stopwatch.read()
            self.checkpointer.save_finished()
        self.world.wait_for_all()
        if self.time_limit:
            self.time_limit.announce_end(self.progress)

    def _load(self, steps: StepLoader) -> list[Streams]:
        """The next step's micro-batches. If any rank cannot load its own, all save and stop.

        A deleted image or a dead worker does the model no harm, so no training need be lost.
        """
        failure = None
        try:
            with self.throughput.loading():
                batches = next(steps)
        except Exception as error:  # a user's Dataset can raise anything
            failure = error

        stop_signal, has_failed = self.world.all_reduce_max(self.signals.received, failure is not None)
        if not has_failed:
            return batches

        self._save_before_failing()
        if stop_signal:  # it was sent to the whole job, and has ended the workers
            raise stopped_by(stop_signal, by_all=True)
        failure = self._loading_error(failure)
        self._note_the_save(failure)
        raise failure

    def _loading_error(self, failure: Exception | None) -> Exception:
        """This rank's own `failure`, or else one that quotes another rank's. Call it on every rank."""
        quoted = None
        if failure is not None:
            cause = as_detkit_error(failure)
            what = f"rank {self.world.rank} cannot load step {self.progress.step + 1}: {cause.what}"
            quoted = RunError(what, cause.where, cause.fix)

        by_rank = self.world.gather(quoted)
        first = self.world.from_main(lambda: next(filter(None, by_rank)))
        return failure or first

    def _save_before_failing(self) -> None:
        if self.progress.step > self._first_step:
            self._save(with_last=True)

    def _note_the_save(self, error: Exception) -> None:
        """Add to an error that the run has been saved at this very step."""
        if self.progress.step == 0 or self._is_diverging:
            return
        note = f"the run is saved after step {self.progress.step}, so --resume loses nothing"
        if isinstance(error, DetkitError):
            error.fix = f"{error.fix}; {note}" if error.fix else note
        else:
            error.add_note(note)

    def _score(self) -> Evaluation:
        # Every rank scores the model that rank 0 saves.
        self.world.broadcast_(bn_running_stats(self.train_step.eval_model))
        with self.signals.interruptible():
            evaluation = self.evaluator()
        self.train_step.model.train()

        self.progress.threshold = evaluation.threshold
        self.progress.mask_quality = evaluation.mask_quality
        if not self.has_val:
            return replace(evaluation, metrics={}, losses={}, outcomes=None)
        self.progress.note_ap_sum(ap_sum(evaluation.metrics))
        return evaluation

    def _write(self, metrics: dict[str, float | None], evaluation: Evaluation, bar: tqdm) -> None:
        pictures = {}
        if evaluation.outcomes:
            threshold = evaluation.threshold or 0.0
            drawn = sample_predictions(evaluation.outcomes, threshold, self.val_images, evaluation.class_names)
            pictures = {f"predictions/{number}": picture for number, picture in enumerate(drawn, 1)}

        entry = LogEntry(self.progress.step, metrics, evaluation.flat(), pictures)
        for writer in self.writers:
            writer.write(entry)

        shown = {"loss": metrics["loss"], "img/s": metrics["images_per_second"], "data wait": metrics["data_wait"]}
        bar.set_postfix(shown, refresh=False)

    @property
    def _epoch(self) -> float:
        return self.progress.step / self.schedule.epoch_steps

    @property
    def _is_last_step(self) -> bool:
        return self.progress.step >= self.schedule.last_step(self.progress)

    @property
    def _known_steps(self) -> int | None:
        last_step = self.schedule.last_step(self.progress)
        return None if last_step == ENDLESS else last_step

    def _stops_early(self) -> bool:
        if not self.schedule.is_out_of_patience(self.progress):
            return False
        evaluations = self.progress.stale_evaluations
        log.info("stopping early: AP has not risen in %d evaluations", evaluations)
        return True

    def _announce_scores(self, evaluation: Evaluation, is_best: bool) -> None:
        if not evaluation.metrics:
            return
        message = headline(evaluation.metrics)
        if is_best:
            message += ", the best so far"
        if evaluation.losses:
            message += f"; validation loss {evaluation.losses['loss']:.3f}"
        log.info("epoch %.3g: %s", self._epoch, message)

    def _forecast_once(self) -> None:
        """Say how long the run will take, as soon as its speed is known. A time limit makes its own forecast."""
        images_per_second = self.throughput.read()["images_per_second"]
        if self._has_forecast or self.progress.fitted_steps or not images_per_second:
            return

        seconds = self.schedule.images_left(self.progress.step, self.evaluator.inputs) / images_per_second
        if minutes := self.schedule.config.max_minutes:
            seconds = min(seconds, 60 * minutes - self.stopwatch.read())
        log.info("expected time: %s", _describe_duration(seconds))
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


class DeferredSignals:
    """Holds Ctrl-C and SIGTERM back until the step has ended and the run is saved.

    Inside this context they only set `received`. A second Ctrl-C still raises.
    """

    def __init__(self) -> None:
        self.received = 0  # the signal's number
        self._is_deferring = True
        self._earlier_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other may handle signals
            for number in (signal.SIGINT, signal.SIGTERM):
                self._earlier_handlers[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Let a signal raise at once: for long work after a save, where stopping loses nothing."""
        self._is_deferring = False
        try:
            if self.received:
                raise stopped_by(self.received)
            yield
        finally:
            self._is_deferring = True

    def _handle(self, number: int, frame: FrameType | None) -> None:
        is_second_ctrl_c = number == signal.SIGINT and self.received == signal.SIGINT
        self.received = number
        if is_second_ctrl_c or not self._is_deferring:
            raise stopped_by(number)


def _describe_duration(seconds: float) -> str:
    """A rough duration in words, such as "about 12 minutes"."""
    if seconds <= 45:
        return "under a minute"
    if seconds < 90:
        return "about a minute"
    if seconds < 2 * 3600:
        return f"about {seconds / 60:.0f} minutes"
    return f"about {seconds / 3600:.1f} hours"
