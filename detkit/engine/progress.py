"""How far a run has come."""

from dataclasses import dataclass, field

Row = dict[str, float]  # a step's losses and other figures, by name


@dataclass
class Progress:
    """All of a run's state that is not a tensor. A resume state stores the fields by name."""

    step: int = 0  # the steps that are done, which fixes the data's position and every random draw
    logged_step: int = 0  # of the latest row in metrics.jsonl
    unlogged: list[Row] = field(default_factory=list)  # the figures of the steps since then
    bad_steps: list[int] = field(default_factory=list)  # the recent ones that were not finite
    best_merit: float | None = None  # the highest sum of the APs so far
    stale_evaluations: int = 0  # since the sum of the APs last rose
    threshold: float | None = None  # the score threshold with the best F1, at the latest evaluation
    extended_at: int = 0  # the step at which the run had finished, before it was made longer
    is_finished: bool = False
    precision: str | None = None  # what `train.precision=auto` has meant so far
    micro_batches: int = 1  # in a step, over all ranks, if the memory has made them more than the config's
    seconds: float = 0.0  # that the run has been running, without the time while it was stopped
    # Where `train.max_minutes` has fitted the schedule, these are its fields of the same names.
    fitted_steps: int | None = None
    anchor_step: int = 0
    anchor_fraction: float = 0.0
    skipped_evaluation: int = 0

    @property
    def is_diverging(self) -> bool:
        """Whether neither of the last two steps was finite."""
        return self.bad_steps[-2:] == [self.step - 1, self.step]

    def forget_fit(self) -> None:
        """Go back to the config's own schedule, since the run has been given another length."""
        self.fitted_steps = None
        self.anchor_step = 0
        self.anchor_fraction = 0.0

    def note_ap_sum(self, ap_sum: float) -> None:
        """Count an evaluation towards early stopping."""
        if self.best_merit is None or ap_sum > self.best_merit:
            self.best_merit = ap_sum
            self.stale_evaluations = 0
        else:
            self.stale_evaluations += 1
