"""The run's clock, and `train.max_minutes`: how many more steps and which evaluations there is time for.

While the stated steps fit into the limit, it changes nothing, so the run is bit for bit the one
without a limit. Once they do not fit, or if none are stated, the time decides the run's length.
"""

import logging
import math
from time import monotonic

from detkit.engine.schedule import SETTLING_STEPS, VALIDATION_COST, Progress, Schedule
from detkit.evaluation.evaluator import Evaluator

log = logging.getLogger(__name__)
LEAST_STEPS = 3  # even if there is no time for them
EVALUATION_SHARE = 0.05  # of the time, for the evaluations before the last
REPORT_SECONDS = 2.0  # for the report and the exit, which cannot be measured beforehand
GRACE = 0.02  # of the limit; the stated steps may overrun it by this much before they are cut
SAMPLED_BATCHES = 8  # to time an evaluation without making one; a sixth of a small split


class Stopwatch:
    """Counts from `started_at`, a `time.monotonic()`, on top of a resumed run's `earlier_seconds`."""

    def __init__(self, started_at: float, earlier_seconds: float = 0.0) -> None:
        self._zero = started_at - earlier_seconds

    def read(self) -> float:
        """The run's seconds so far."""
        return monotonic() - self._zero


class TimeLimit:
    """Times the steps and evaluations, and decides after each step how the run goes on.

    Only rank 0 has one, so only its clock counts.
    """

    def __init__(self, minutes: float, schedule: Schedule, stopwatch: Stopwatch, evaluator: Evaluator) -> None:
        self._limit = 60 * minutes
        self._setting = f"train.max_minutes={minutes:g}"
        self._schedule = schedule
        self._stopwatch = stopwatch
        self._evaluator = evaluator
        self._validation_steps = evaluator.inputs / schedule.config.batch_size

        self._ready_at = stopwatch.read()  # the end of the set-up
        self._now = self._ready_at  # the end of the latest step or evaluation
        self._evaluated_at = 0.0

        self._totals = [0.0]  # the seconds of the first 0, 1, 2, ... steps since the start or the resume
        self._save_seconds = 0.0
        self._measured_evaluation: float | None = None
        self._skipped_evaluations = 0
        self._has_forecast = False

    def begin(self, has_saved: bool) -> None:
        """Note that the steps begin. `has_saved` says that the time since the set-up went into one save."""
        seconds = self._lap()
        if has_saved:
            self._save_seconds = 2 * seconds  # an evaluation saves the state, and then the weights

    def plan(self, progress: Progress) -> tuple[int, bool]:
        """Time the step that has just ended.

        Returns the steps that the run has time for in all, or 0 if its length stays as it is, and
        whether to skip the evaluation that is due.
        """
        self._totals.append(self._totals[-1] + self._lap())  # with its loading, and any save or log row before it
        step = progress.step
        if step >= self._schedule.last_step(progress):
            return 0, False

        self._time_a_sample_once()
        if progress.fitted_steps is None and self._stated_steps_may_fit(step):
            return 0, False

        seconds = self._seconds_left - REPORT_SECONDS
        is_due = self._schedule.evaluates(step)
        skips = is_due and not self._has_time_to_evaluate()
        self._skipped_evaluations += skips
        if self._timed_steps == 1 < step:  # the slow first step after a resume must not end the run
            return 0, skips
        if is_due and not skips:
            seconds -= self._evaluation_seconds

        # There is always one more step, since only the last one has the final learning rate.
        steps = max(step + round(seconds / self._step_seconds), step + 1, LEAST_STEPS)
        steps = min(steps, self._schedule.steps)
        self._forecast_once(steps)
        return steps, skips

    def note_evaluation(self) -> None:
        """Note the end of the evaluation, with its saves, that followed the latest step."""
        self._measured_evaluation = self._lap()
        self._evaluated_at = self._now

    def announce_end(self, progress: Progress) -> None:
        """Say how many steps fitted, and where the time went if it was too short."""
        if not self._timed_steps:
            return
        step = progress.step
        if step == progress.fitted_steps:
            message = f"fitted {step} steps ({step / self._schedule.epoch_steps:.3g} epochs) into {self._setting}"
            if self._skipped_evaluations:
                message += f"; evaluations skipped to save time: {self._skipped_evaluations}"
            log.info("%s", message)

        now = self._stopwatch.read()
        has_hardly_trained = step == progress.fitted_steps == LEAST_STEPS < self._schedule.steps
        if has_hardly_trained or now > 1.1 * self._limit:
            log.warning(
                "%s was too short: %.0f s had passed by the end of the set-up, a step took %.2g s and "
                "the last evaluation %.0f s, so the run has taken %.0f s for %d steps; "
                "raise train.max_minutes, or use a smaller model or fewer validation images",
                self._setting,
                self._ready_at,
                self._step_seconds,
                self._evaluation_seconds,
                now,
                step,
            )

    @property
    def _timed_steps(self) -> int:
        return len(self._totals) - 1

    @property
    def _step_seconds(self) -> float:
        """The mean over the later half of the steps, which forgets a slow start and evens out saves."""
        half = self._timed_steps // 2
        mean = (self._totals[-1] - self._totals[half]) / (self._timed_steps - half)
        return max(mean, 1e-6)  # a coarse clock may not have ticked

    @property
    def _evaluation_seconds(self) -> float:
        if self._measured_evaluation is not None:
            return self._measured_evaluation
        return VALIDATION_COST * self._validation_steps * self._step_seconds + self._save_seconds

    @property
    def _seconds_left(self) -> float:
        """Until the last evaluation must begin."""
        return self._limit - self._now - self._evaluation_seconds

    def _lap(self) -> float:
        """The seconds since the last lap."""
        before, self._now = self._now, self._stopwatch.read()
        return self._now - before

    def _time_a_sample_once(self) -> None:
        """If no evaluation has been timed by half-time, time a few of its batches: the end depends on it."""
        if self._measured_evaluation is not None:
            return
        batches = self._evaluator.batches_per_rank
        sampled = min(SAMPLED_BATCHES, math.ceil(batches / 6))
        is_half_time = self._timed_steps > 1 and self._seconds_left <= self._now
        # A sample makes a late run later. But early on, slow first steps may have inflated the guess.
        cost = min(self._evaluation_seconds * sampled / batches, self._now)
        if is_half_time and self._now + cost < self._limit:
            self._evaluator.sample(sampled)
            self._measured_evaluation = self._lap() * batches / sampled + self._save_seconds

    def _stated_steps_may_fit(self, step: int) -> bool:
        """Whether `train.epochs` or `train.max_steps` may still end the run in time.

        A run that fits must not be touched, so a slow start gets the benefit of the doubt. The first
        steps are not judged unless the time is running out. After them, the machine is allowed to
        become up to twice as fast, and less so as the time passes.
        """
        if not self._schedule.has_stated_length:
            return False
        has_time_to_settle = self._limit - self._now > self._now - self._ready_at
        if self._timed_steps == 1 or (self._timed_steps <= SETTLING_STEPS and has_time_to_settle):
            return True

        # Later evaluations do not count, since they can still be skipped when their turn comes.
        needed = (self._schedule.steps - step) * self._step_seconds
        if self._schedule.evaluates(step):
            needed += self._evaluation_seconds
        speed_up = max(2 - self._now / self._limit, 1)
        return needed / speed_up <= self._seconds_left + GRACE * self._limit

    def _has_time_to_evaluate(self) -> bool:
        """Whether the time since the last evaluation has earned another, and the final one is not close."""
        earned = EVALUATION_SHARE * (self._now - self._evaluated_at)
        return self._evaluation_seconds <= min(earned, self._seconds_left / 3)

    def _forecast_once(self, steps: int) -> None:
        if self._timed_steps > SETTLING_STEPS and not self._has_forecast:
            stated = f" of the {self._schedule.steps}" if self._schedule.has_stated_length else ""
            log.info("at this speed, about %d%s steps fit into %s", steps, stated, self._setting)
            self._has_forecast = True
