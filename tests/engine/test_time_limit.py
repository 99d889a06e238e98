"""The time limit and the schedule on a simulated clock. The loop is the Trainer's, without a model."""

from dataclasses import asdict, dataclass, field

import numpy as np
import pytest

from detkit.config.resolver import load_config
from detkit.engine.checkpoint import state_file
from detkit.engine.schedule import VALIDATION_COST, Progress, Schedule
from detkit.engine.time_limit import LEAST_STEPS, REPORT_SECONDS, TimeLimit

LIMIT = 120
EPOCH_STEPS = 30
SCHEDULES = ["train.schedule.type=cosine", "train.schedule.type=step"]


def schedule_of(*overrides):
    return Schedule.of(load_config("mask_rcnn_r18_small", overrides).train, EPOCH_STEPS)


@dataclass
class Run:
    """Its times are seconds at full speed, which `slowness(now)` multiplies. It is its own stopwatch and evaluator."""

    overrides: tuple = ()
    set_up: float = 8
    step: float = 0.4
    first_steps: tuple = ()  # their extra seconds
    evaluation: float = 3
    guess_error: float = 2  # of the evaluation's time, as it is guessed from the number of images
    slowness: object = lambda now: 1

    progress: Progress = field(default_factory=Progress)
    rates: list = field(default_factory=list)
    evaluated: list = field(default_factory=list)

    batches_per_rank = 80

    def spend(self, seconds):
        self.progress.seconds += seconds * self.slowness(self.progress.seconds)

    def read(self):
        return self.progress.seconds

    def sample(self, batches):
        self.spend(self.evaluation * batches / self.batches_per_rank)

    def go(self, stop_at=None):
        progress = self.progress
        schedule = schedule_of("train.max_minutes=2", *self.overrides)
        self.inputs = self.guess_error * self.evaluation / self.step * schedule.config.batch_size / VALIDATION_COST
        self.spend(self.set_up)
        limit = TimeLimit(LIMIT / 60, schedule, stopwatch=self, evaluator=self)
        limit.begin(has_saved=False)
        extras = iter(self.first_steps)
        jitter = np.random.default_rng(0)

        while progress.step not in (schedule.last_step(progress), stop_at):
            progress.time_share = schedule.next_time_share(progress)
            step = progress.step = progress.step + 1
            self.rates.append(schedule.rate(step, progress.time_share))
            self.spend(self.step * jitter.uniform(0.8, 1.2) + next(extras, 0))
            fitted_steps, skips = limit.plan(progress)
            progress.fitted_steps = fitted_steps or progress.fitted_steps
            if step == schedule.last_step(progress) or (schedule.evaluates(step) and not skips):
                self.evaluated.append(step)
                self.spend(self.evaluation)
                limit.note_evaluation()
        limit.announce_end(progress)
        return self

    def assert_on_time_and_decayed(self):
        assert self.progress.seconds + REPORT_SECONDS == pytest.approx(LIMIT, rel=0.04)
        assert self.rates[-1] <= 0.011 * max(self.rates)
        assert self.evaluated[-1] == self.progress.step

    def rates_set_by_hand(self):
        others = [override for override in self.overrides if "max_steps" not in override]
        schedule = schedule_of(*others, f"train.max_steps={self.progress.step}")
        return [schedule.rate(step) for step in range(1, schedule.steps + 1)]


@pytest.mark.parametrize("kind", SCHEDULES)
@pytest.mark.parametrize("first_steps", [(), (3, 1), (20, 15, 0, 5)])
def test_at_a_steady_speed_the_curve_is_the_one_set_by_hand(kind, first_steps):
    run = Run((kind,), first_steps=first_steps).go()
    run.assert_on_time_and_decayed()
    errors = np.abs(np.subtract(run.rates, run.rates_set_by_hand())) / max(run.rates)
    assert errors.mean() < 0.03
    assert max(run.rates[:4]) < 0.5 * max(run.rates)


@pytest.mark.parametrize("kind", SCHEDULES)
@pytest.mark.parametrize("change_at", [20, 60, 100])
@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1)])
def test_a_drifting_machine_ends_on_time_and_the_rate_never_rises_again(kind, change_at, before, after):
    run = Run((kind,), slowness=lambda now: before if now < change_at else after).go()
    run.assert_on_time_and_decayed()
    decay = run.rates[len(run.rates) // 4 :]
    assert decay == sorted(decay, reverse=True)


def test_a_stall_costs_its_own_time_but_does_not_use_up_the_curve():
    run = Run(first_steps=(0,) * 80 + (20,)).go()
    run.assert_on_time_and_decayed()
    errors = np.abs(np.subtract(run.rates, run.rates_set_by_hand())) / max(run.rates)
    assert errors.mean() < 0.08


@pytest.mark.parametrize("evaluation", [0, 1, 10, 50])
@pytest.mark.parametrize("guess_error", [0.5, 1, 30])
def test_evaluations_do_not_eat_the_run_however_wrong_the_first_guess_is(evaluation, guess_error):
    run = Run(evaluation=evaluation, guess_error=guess_error).go()
    run.assert_on_time_and_decayed()
    assert len(run.evaluated[:-1]) * evaluation <= 0.1 * LIMIT
    if not evaluation:
        assert run.evaluated[:-1] == list(range(EPOCH_STEPS, run.progress.step, EPOCH_STEPS))


def test_a_resumed_run_counts_its_earlier_time_and_goes_on_along_its_curve():
    run = Run(first_steps=(3, 1)).go(stop_at=120).go()
    run.assert_on_time_and_decayed()
    decay = run.rates[60:]
    assert decay == sorted(decay, reverse=True)
    assert max(-np.diff(decay)) < 0.1 * max(run.rates)


@pytest.mark.parametrize(
    "trouble", [{}, {"first_steps": (6, 4)}, {"guess_error": 30}, {"slowness": lambda now: 1.6 if now < 25 else 1}]
)
def test_a_stated_length_that_fits_is_left_alone(trouble):
    run = Run(("train.max_steps=200",), **trouble).go()
    assert run.progress.fitted_steps is None
    assert run.rates == run.rates_set_by_hand()
    assert run.evaluated == [30, 60, 90, 120, 150, 180, 200]


@pytest.mark.parametrize("steps", [300, 500, 50_000])
def test_a_stated_length_that_does_not_fit_is_cut(steps):
    run = Run((f"train.max_steps={steps}",)).go()
    run.assert_on_time_and_decayed()
    assert run.progress.step > 220
    assert max(run.rates) == pytest.approx(max(run.rates_set_by_hand()), rel=0.02)


def test_a_cut_run_never_grows_beyond_its_stated_length():
    run = Run(("train.max_steps=200",), slowness=lambda now: 4 if now < 50 else 0.5).go()
    assert run.progress.fitted_steps == run.progress.step == 200
    assert run.rates[-1] < 0.001 * max(run.rates)


@pytest.mark.parametrize("overrides", [(), ("train.epochs=10",)])
@pytest.mark.parametrize("trouble", [{"set_up": 140}, {"evaluation": 200}])
def test_without_time_a_run_trains_a_little(overrides, trouble, caplog):
    run = Run(overrides, **trouble).go()
    assert LEAST_STEPS <= run.progress.step <= 12
    assert run.evaluated == [run.progress.step]
    assert "train.max_minutes=2 was too short" in caplog.text


def test_a_run_that_is_late_already_spends_nothing_on_a_sample():
    run = Run(set_up=115, evaluation=60).go()
    assert run.progress.seconds == pytest.approx(115 + LEAST_STEPS * 0.4 + 60, abs=0.3)


@pytest.mark.parametrize(("anchor_step", "anchor_fraction", "share"), [(0, 0.0, 0.5), (90, 0.4, 0.52)])
def test_a_fitted_run_of_format_1_goes_on_along_its_curve(anchor_step, anchor_fraction, share):
    stored = asdict(Progress(step=120, seconds=60, fitted_steps=240))
    del stored["time_share"], stored["precision"], stored["micro_batches"]
    stored |= {"anchor_step": anchor_step, "anchor_fraction": anchor_fraction, "skipped_evaluation": 120}
    run = Run(progress=state_file._progress(stored | {"fast_paths": None}))
    assert run.progress.time_share == pytest.approx(share)

    run.go().assert_on_time_and_decayed()
    assert run.rates[0] == pytest.approx(schedule_of("train.max_steps=240").rate(240 * share + 1), rel=0.02)
    assert run.rates == sorted(run.rates, reverse=True)
