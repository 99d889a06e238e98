"""Real runs under `train.max_minutes`, on a clock that only steps and evaluations move."""

import signal

import pytest

import detkit
from detkit.engine import step_loader, time_limit
from detkit.engine.train_step import TrainStep
from detkit.evaluation.evaluator import Evaluator
from tests.engine.recipes import TINY, assert_same_run, signal_in
from tests.helpers import rows_of

# An epoch has 4 steps. Without the EMA, a timed sample scores the very model that is being trained.
RECIPE = [*(setting for setting in TINY if "train.ema" not in setting), "train.ema=null", "train.log_every=1"]
STEP_SECONDS = 4
EVALUATION_SECONDS = 6


class Clock:
    now = 0.0

    def train(self, data, out, *overrides, resume=False):
        """The seconds that the command took."""
        started_at = self.now = self.now + 1000  # the time between two commands
        config, recipe = (None, []) if resume else ("quickstart", RECIPE)
        detkit.train(config, data, out, [*recipe, *overrides], resume=resume, started_at=started_at)
        return self.now - started_at


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()

    def make_slow(kind, name, seconds):
        original = getattr(kind, name)

        def slow(*arguments):
            clock.now += seconds
            return original(*arguments)

        monkeypatch.setattr(kind, name, slow)

    make_slow(TrainStep, "__call__", STEP_SECONDS)
    make_slow(Evaluator, "__call__", EVALUATION_SECONDS)
    make_slow(Evaluator, "rehearse", 3)
    make_slow(Evaluator, "sample", 1)
    monkeypatch.setattr(time_limit, "monotonic", lambda: clock.now)
    return clock


@pytest.mark.slow
def test_a_run_uses_its_time_over_a_resume_and_is_extended_by_a_higher_limit(clock, shapes, tmp_path, caplog):
    caplog.set_level("INFO", "detkit")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        signal_in(patch, TrainStep, 5, signal.SIGINT)
        clock.train(shapes, tmp_path, "train.max_minutes=1")
    seconds = clock.now - 1000
    seconds += clock.train(None, tmp_path, resume=True)
    rows = rows_of(tmp_path)
    assert seconds == pytest.approx(60, abs=STEP_SECONDS)
    assert f"fitted {len(rows)} steps" in caplog.text and "too short" not in caplog.text
    assert [row["step"] for row in rows if "bbox/AP" in row] == [len(rows)]
    assert rows[-1]["lr"] < 0.1 * max(row["lr"] for row in rows)

    clock.train(None, tmp_path, "train.max_minutes=1", resume=True)
    assert "resume with a higher train.max_minutes" in caplog.text
    assert rows_of(tmp_path) == rows

    seconds += clock.train(None, tmp_path, "train.max_minutes=1.5", resume=True)
    later_rates = [row["lr"] for row in rows_of(tmp_path)[len(rows) :]]
    assert seconds == pytest.approx(90, abs=STEP_SECONDS)
    assert max(later_rates) > 2 * max(rows[-1]["lr"], later_rates[-1])


@pytest.mark.slow
def test_a_run_that_fits_is_the_run_without_a_limit(clock, shapes, tmp_path, monkeypatch):
    recipe = ["train.max_steps=6"]
    clock.train(shapes, tmp_path / "free", *recipe)
    monkeypatch.setattr(step_loader, "LOADER_STEPS", 3)
    clock.train(shapes, tmp_path / "limited", *recipe, "train.max_minutes=1")
    assert_same_run(tmp_path / "limited", tmp_path / "free")


def test_too_short_a_time_trains_a_little_and_says_why(clock, shapes, tmp_path, caplog):
    clock.train(shapes, tmp_path, "train.max_minutes=0.05")
    assert rows_of(tmp_path)[-1]["step"] == 3
    assert (tmp_path / "report.html").is_file()
    assert (
        "too short: 3 s had passed by the end of the set-up, a step took 4 s and the last evaluation 6 s" in caplog.text
    )
