"""How far a run has come, and what follows from that: the learning rate, and when to evaluate and log.

The learning rate is a function of the run's progress, which is the larger of two shares: that of the
stated steps, and that of the time limit. time_limit.py says when the time's share counts.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from detkit.config.train import TrainConfig

Row = dict[str, float]  # a step's losses and other metrics, by name
ENDLESS = 10**12  # the steps of a run that only `train.max_minutes` will end
SETTLING_STEPS = 10  # the first steps are slow, so they say little about the speed of the others
VALIDATION_COST = 2 / 3  # a validation image takes about as long as this many training images


@dataclass
class Progress:
    """All of a run's state that is not a tensor. A resume state stores the fields by name."""

    step: int = 0  # the steps that are done, which fixes the data's position and every random draw
    logged_step: int = 0  # of the latest row in metrics.jsonl
    unlogged: list[Row] = field(default_factory=list)  # the metrics of the steps since then
    bad_steps: list[int] = field(default_factory=list)  # the recent ones that were not finite
    best_merit: float | None = None  # the highest sum of the APs so far
    stale_evaluations: int = 0  # since the sum of the APs last rose
    threshold: float | None = None  # the score threshold that the latest evaluation chose
    mask_quality: float | None = None  # likewise, as in a Checkpoint
    extended_at: int = 0  # the step at which the run had finished, before it was made longer
    is_finished: bool = False
    precision: str | None = None  # what `train.precision=auto` has meant so far
    micro_batches: int = 1  # in a step, over all ranks, if the memory has made them more than the config's
    seconds: float = 0.0  # that the run has been running, without the time while it was stopped
    fitted_steps: int | None = None  # the run's length at its present speed, once the time limit decides it
    time_share: float = 0.0  # how far the time has taken the learning rate along its curve, from 0 to 1

    @property
    def is_diverging(self) -> bool:
        """Whether neither of the last two steps was finite."""
        return self.bad_steps[-2:] == [self.step - 1, self.step]

    def note_ap_sum(self, ap_sum: float) -> None:
        """Count an evaluation towards early stopping."""
        if self.best_merit is None or ap_sum > self.best_merit:
            self.best_merit = ap_sum
            self.stale_evaluations = 0
        else:
            self.stale_evaluations += 1


@dataclass(frozen=True)
class Schedule:
    """A run's length, the learning rate of each step, and the steps that evaluate and log.

    Steps are counted from 1. It has no state, so every rank and every resume computes the same.
    """

    config: TrainConfig
    epoch_steps: int
    steps: int  # as `train.max_steps` and `train.epochs` state them, or else ENDLESS
    extended_at: int = 0  # the step at which the run had finished, before it was made longer

    @classmethod
    def of(cls, config: TrainConfig, epoch_steps: int, extended_at: int = 0) -> Schedule:
        """The schedule that ends at `train.max_steps` or `train.epochs`, whichever comes first."""
        config = config.for_one_model()
        by_epochs = max(1, round(config.epochs * epoch_steps)) if config.epochs else ENDLESS
        return cls(config, epoch_steps, min(by_epochs, config.max_steps or ENDLESS), extended_at)

    @property
    def has_stated_length(self) -> bool:
        return self.steps != ENDLESS

    @property
    def evaluation_period(self) -> int:
        """The steps between two evaluations."""
        return max(1, round(self.config.eval_every * self.epoch_steps))

    @property
    def peak_lr(self) -> float:
        """The configured learning rate, scaled from the batch size that it was tuned for."""
        optimizer = self.config.optimizer
        tuned_for = optimizer.lr_batch_size or self.config.batch_size
        ratio = self.config.batch_size / tuned_for
        if optimizer.type == "sgd":
            return optimizer.lr * ratio
        return optimizer.lr * math.sqrt(ratio)

    @property
    def warmup_steps(self) -> int:
        return math.ceil(self.config.schedule.warmup * self.steps)

    @property
    def milestones(self) -> list[int]:
        """The steps after which a step schedule lowers the learning rate."""
        return [round(fraction * self.steps) for fraction in self.config.schedule.milestones]

    def rate(self, step: int, time_share: float = 0.0) -> float:
        """The learning rate of a step, at the end of which the time's share is `time_share`."""
        position = max(step, time_share * self.steps)  # the progress, in stated steps
        rate = self._rate_at(position)
        if time_share and self.warmup_steps:
            # One slow first step can use up the whole warm-up's time, so it takes some steps too.
            rate = min(rate, self.peak_lr * step / SETTLING_STEPS)

        # An extended run warms up again, over the usual share of the steps that were added.
        length = step * self.steps / position
        warmup = self.config.schedule.warmup * (length - self.extended_at)
        if 0 < self.extended_at < step < self.extended_at + warmup:
            return rate * (step - self.extended_at) / warmup
        return rate

    def next_time_share(self, progress: Progress) -> float:
        """The time's share at the end of the coming step.

        A step uses the same part of the rest of the curve as of the rest of the time. At a steady speed
        that is the share of the training time that has passed. Unlike a reading of the clock, it does not
        jump or run backwards after a stall, a resume or a better estimate of the last evaluation.
        """
        if progress.fitted_steps is None:
            return progress.time_share
        if progress.step < SETTLING_STEPS:  # start from zero each time, so that rough estimates leave no trace
            return (progress.step + 1) / progress.fitted_steps

        reached = max(progress.step / self.steps, progress.time_share)
        return reached + (1 - reached) / (progress.fitted_steps - progress.step)

    def last_step(self, progress: Progress) -> int:
        """The step that ends the run, as far as that is known."""
        return min(self.steps, progress.fitted_steps or ENDLESS)

    def evaluates(self, step: int) -> bool:
        """Whether the config asks for an evaluation after this step."""
        return step == self.steps or step % self.evaluation_period == 0

    def logs(self, step: int) -> bool:
        """Whether a row of the log follows this step, even without an evaluation."""
        return step == 1 or step % self.config.log_every == 0

    def is_out_of_patience(self, progress: Progress) -> bool:
        """Whether early stopping ends the run."""
        if not self.config.patience:
            return False
        return progress.stale_evaluations >= self.config.patience

    def images_left(self, step: int, validation_images: int) -> float:
        """The work after a step, in training images."""
        all_evaluations = math.ceil(self.steps / self.evaluation_period)
        past_evaluations = (step - 1) // self.evaluation_period
        to_evaluate = (all_evaluations - past_evaluations) * validation_images
        to_train = (self.steps - step) * self.config.batch_size
        return to_train + to_evaluate * VALIDATION_COST

    def describe(self) -> str:
        """One line for the log."""
        config = self.config
        images = f"steps of {config.batch_size} images"
        optimizer = f"{config.optimizer.type} at learning rate {self.peak_lr:.3g}"
        if not self.has_stated_length:
            curve = f"warm-up for {config.schedule.warmup:.0%} of them, {config.schedule.type} decay"
            return f"as many {images} as fit into train.max_minutes={config.max_minutes:g}; {optimizer}, {curve}"

        decay = "cosine decay"
        if config.schedule.type == "step":
            decay = f"x{config.schedule.gamma:g} after steps {' and '.join(map(str, self.milestones))}"
        limit = f", or as many as fit into train.max_minutes={config.max_minutes:g}" if config.max_minutes else ""
        length = f"{self.steps} {images} ({self.steps / self.epoch_steps:.3g} epochs){limit}"
        return f"{length}; {optimizer}, {self.warmup_steps} warm-up steps, {decay}"

    def _rate_at(self, step: float) -> float:
        """The learning rate's curve: a linear warm-up, then a cosine or steps down."""
        if step <= self.warmup_steps:
            return self.peak_lr * step / self.warmup_steps

        if self.config.schedule.type == "step":
            drops = sum(step > milestone for milestone in self.milestones)
            return self.peak_lr * self.config.schedule.gamma**drops

        fraction = (step - 1 - self.warmup_steps) / (self.steps - self.warmup_steps)
        return self.peak_lr * (1 + math.cos(math.pi * fraction)) / 2
