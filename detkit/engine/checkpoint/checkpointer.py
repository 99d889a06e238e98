"""Saves a run's weights and its resume states."""

import json
import os
from contextlib import suppress
from dataclasses import replace

from detkit.config.schema import Config
from detkit.data.preparation import Splits
from detkit.engine.checkpoint.run_folder import BEST_METRICS, RunFolder, run_output
from detkit.engine.checkpoint.state_file import State, finished_file, mark_finished, write_state
from detkit.engine.schedule import Progress
from detkit.engine.train_step import TrainStep
from detkit.engine.writers import ROWS_FILE
from detkit.errors import WeightsError
from detkit.evaluation.evaluation import Evaluation
from detkit.evaluation.metrics import Metrics, ap_sum
from detkit.models.detector import Detector
from detkit.outputs import Output
from detkit.weights.file import Checkpoint, read_metrics, write_checkpoint

KEPT_STATES = 2


class Checkpointer:
    """Writes last.safetensors, best.safetensors with metrics.json, and the states in resume/.

    Only rank 0 has one. Every write is atomic.
    """

    def __init__(
        self, folder: RunFolder, config: Config, splits: Splits, train_step: TrainStep, progress: Progress
    ) -> None:
        self._folder = folder
        self._output = run_output(folder.path)
        self._config = config
        self._fingerprints = splits.fingerprints
        self._seen = splits.seen
        self._train_step = train_step
        self._progress = progress
        self._state_checksums: dict[int, str] = {}  # of the states that it has written, by step
        self._last_saved_step: int | None = None  # the step whose weights it wrote to last.safetensors

        self.best_metrics: Metrics = {}
        self.best_evaluation: Evaluation | None = None  # None if the best is from before a resume
        # The file knows its own scores, and may be newer than the resume state.
        with suppress(WeightsError):
            self._note_best(read_metrics(folder.best))

    def save_last(self) -> None:
        """Write last.safetensors, with the score threshold of the latest evaluation."""
        if self._progress.is_diverging:
            return
        checkpoint = self._checkpoint_of(self._train_step.eval_model)
        checkpoint = replace(checkpoint, threshold=self._progress.threshold, mask_quality=self._progress.mask_quality)
        write_checkpoint(checkpoint, self._folder.last, self._output.atomic_write)
        self._last_saved_step = self._progress.step

    def save_if_best(self, evaluation: Evaluation) -> bool:
        """Write best.safetensors, and return True, unless an earlier evaluation was better and there are no folds."""
        is_best = bool(self._config.train.folds) or ap_sum(evaluation.metrics) >= ap_sum(self.best_metrics)
        if is_best:
            checkpoint = replace(
                self._checkpoint_of(self._train_step.eval_model),
                metrics=evaluation.metrics,
                threshold=evaluation.threshold,
                mask_quality=evaluation.mask_quality,
            )
            write_checkpoint(checkpoint, self._folder.best, self._output.atomic_write)
            self.best_evaluation = evaluation
            self._note_best(evaluation.metrics)
        return is_best

    def save_state(self) -> None:
        """Write the resume state."""
        progress = self._progress
        if progress.is_diverging:  # ruined weights would push the good states out
            return

        self._sync_rows()
        weights = self._checkpoint_of(self._train_step.model)
        state = State(weights, self._train_step.state_dict(), progress, self._fingerprints)
        path = self._folder.state(progress.step)
        self._output.require_own([path])
        self._output.remove([finished_file(path)])  # left by an earlier state of the same step
        self._state_checksums[progress.step] = write_state(state, path)

        # An old state goes only once the new one is whole.
        for old in self._folder.states()[KEPT_STATES:]:
            self._output.remove([finished_file(old), old])

    def save_finished(self) -> None:
        """Record that the run has finished.

        The last step's state was saved before its evaluation, which changes only the progress.
        So the tensors are not written again.
        """
        step = self._progress.step
        if self._last_saved_step != step:  # a run resumed with less patience may stop between evaluations
            self.save_last()

        checksum = self._state_checksums.get(step)
        if checksum is None:  # the run was resumed, and may have other settings than its state
            self.save_state()
        else:
            path = self._folder.state(step)
            self._output.require_own([finished_file(path)])
            self._sync_rows()
            mark_finished(path, checksum, self._progress)

    def _sync_rows(self) -> None:
        """A state says which rows are logged, so those must reach the disk first."""
        with (self._folder.path / ROWS_FILE).open("ab") as file:
            os.fsync(file.fileno())

    def _checkpoint_of(self, model: Detector) -> Checkpoint:
        return Checkpoint(model.state_dict(), self._config, model.classes, seen=self._seen)

    def _note_best(self, metrics: Metrics) -> None:
        self.best_metrics = metrics
        write_metrics(metrics, self._output)


def write_metrics(metrics: Metrics, output: Output) -> None:
    """Write a run's metrics.json."""
    output.write_text(output.folder / BEST_METRICS, json.dumps(metrics, indent=2, ensure_ascii=False) + "\n")
