"""The races between whole commands, from start to exit."""

import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from detkit.weights.file import Checkpoint, write_checkpoint
from scripts.benchmark.setting import Setting
from scripts.benchmark.table import Result, print_table
from scripts.benchmark.workers import resident

TURN_SECONDS = 3.0  # how long a command runs at a time
POLL_SECONDS = 0.25  # how often its memory is read
THRESHOLD = "model.box_head.score_threshold=0.5"

# Gives Python's arguments, from the folder for the command's results.
Command = Callable[[Path], Sequence[object]]


class PausedCommand:
    """A command that runs only in its turns, so that it meets the same drift as its rivals.

    Its stdout and stderr go to files beside `out`, with the suffixes `.out` and `.err`.
    """

    def __init__(self, arguments: Sequence[object], out: Path, environment: dict[str, str]) -> None:
        self.arguments = [sys.executable, *map(str, arguments)]
        self.out = out
        self.environment = environment
        self.process: subprocess.Popen[bytes] | None = None
        self.seconds = 0.0
        self.peak = 0

    @property
    def is_finished(self) -> bool:
        return self.process is not None and self.process.returncode is not None

    def take_turn(self) -> None:
        """Run for one turn, or until the end. If the command fails, so does the benchmark."""
        start = time.perf_counter()
        if self.process is None:
            self.process = self._start()
        pid = self.process.pid

        os.killpg(pid, signal.SIGCONT)
        exit_signal = os.pidfd_open(pid)  # becomes readable at the moment when the process ends
        while True:
            has_ended, _, _ = select.select([exit_signal], [], [], POLL_SECONDS)
            if has_ended or time.perf_counter() >= start + TURN_SECONDS:
                break
            self.peak = max(self.peak, resident(pid))
        os.killpg(pid, signal.SIGSTOP)
        self.seconds += time.perf_counter() - start
        os.close(exit_signal)

        if self.process.poll():
            raise SystemExit(self.out.with_suffix(".err").read_text()[-3000:])

    def _start(self) -> "subprocess.Popen[bytes]":
        with (
            self.out.with_suffix(".out").open("w") as stdout,
            self.out.with_suffix(".err").open("w") as stderr,
        ):
            return subprocess.Popen(
                self.arguments,
                stdout=stdout,
                stderr=stderr,
                env=self.environment,
                process_group=0,  # so that its loader's workers pause with it
            )


def race_training(setting: Setting) -> None:
    """Time `detkit train` against a plain torchvision loop. Later cases get its weights."""
    options = setting.options
    given_weights = setting.weights
    setting.weights = None  # --weights is for the later cases alone

    # detkit gets the peer's precision, because under `auto` it might choose another.
    overrides = [text for text in options.overrides if not text.startswith("train.precision=")]
    overrides.append(f"train.precision={setting.precision}")
    ours = ["-m", "detkit", "train", "--config", options.config, "--data", setting.data, *overrides]

    commands: dict[str, Command] = {"detkit": lambda out: [*ours, "--out", out]}
    commands |= _peer_commands(setting, "train", ["torchvision"])
    results = _race(setting, "train", commands, 1, _describe_scores)
    print_table(f"train: {len(setting.recipe()['batches'])} steps", results)

    trained_weights = _out_folder(setting, "train", "detkit", 0) / "last.safetensors"
    setting.weights = given_weights or trained_weights


def race_evaluation(setting: Setting) -> None:
    """Time `detkit eval` against the peers' plain loops."""
    checkpoint = _save_checkpoint(setting)
    ours = ["-m", "detkit", "eval", "--checkpoint", checkpoint, "--data", setting.data, "--json"]

    commands: dict[str, Command] = {"detkit": lambda out: [*ours, f"device={setting.device}"]}
    commands |= _peer_commands(setting, "eval", setting.peers)
    results = _race(setting, "eval", commands, setting.options.rounds, _describe_scores)
    print_table(f"eval: {len(setting.splits.truth.images)} images", results)


def race_prediction(setting: Setting) -> None:
    """Time `detkit predict` against the peers' plain loops."""
    checkpoint = _save_checkpoint(setting)
    images = setting.data / "images"
    overrides = [f"device={setting.device}", THRESHOLD]
    ours = ["-m", "detkit", "predict", "--checkpoint", checkpoint, images, *overrides]

    commands: dict[str, Command] = {"detkit": lambda out: [*ours, "--out", out]}
    commands |= _peer_commands(setting, "predict", setting.peers, THRESHOLD)
    results = _race(setting, "predict", commands, setting.options.rounds, _describe_objects)
    print_table(f"predict: {len(list(images.iterdir()))} images", results)


def time_help(setting: Setting) -> None:
    """Time `detkit --help`, which has no rival."""
    commands: dict[str, Command] = {"detkit": lambda out: ["-m", "detkit", "--help"]}
    print_table("help", _race(setting, "help", commands, rounds=10, describe=lambda out: ""))


def _race(
    setting: Setting,
    case: str,
    commands: dict[str, Command],
    rounds: int,
    describe: Callable[[Path], str],
) -> dict[str, Result]:
    """Run each command `rounds` times. `describe` makes its note from its results' folder."""
    environment = setting.environment("peers")  # for all, since detkit's commands tune themselves
    results = {side: Result() for side in commands}
    for round_number in range(rounds):
        runs = {}
        for side, command in commands.items():
            out = _out_folder(setting, case, side, round_number)
            runs[side] = PausedCommand(command(out), out, environment)

        _run_in_turns(list(runs.values()))

        for side, run in runs.items():
            result = results[side]
            result.seconds.append(run.seconds)
            result.peak = max(result.peak, run.peak)
            result.note = describe(run.out)
    return results


def _run_in_turns(runs: list[PausedCommand]) -> None:
    while runs:
        for run in runs:
            run.take_turn()
        runs = [run for run in runs if not run.is_finished]


def _out_folder(setting: Setting, case: str, side: str, round_number: int) -> Path:
    return setting.folder / f"{case}-{side}-{round_number}"


def _peer_commands(setting: Setting, verb: str, peers: list[str], *overrides: str) -> dict[str, Command]:
    """For each peer, the command that runs `verb` with its twin of detkit's model."""
    model = setting.model(*overrides)
    recipe = setting.folder / "recipe.json"
    recipe.write_text(json.dumps(setting.recipe()))

    def command(twin: Path) -> Command:
        return lambda out: ["-m", "scripts.peers.plain", verb, twin, recipe, out]

    return {peer: command(setting.save_twin(model, peer)) for peer in peers}


def _save_checkpoint(setting: Setting) -> Path:
    model = setting.model()
    config = setting.config.model_copy(update={"model": model.config})
    path = setting.folder / "weights.safetensors"
    write_checkpoint(Checkpoint(model.state_dict(), config, model.classes), path)
    return path


def _describe_scores(out: Path) -> str:
    # `detkit eval --json` makes no folder: it prints its metrics.
    path = out / "metrics.json" if out.is_dir() else out.with_suffix(".out")
    metrics = json.loads(path.read_text())
    return ", ".join(f"{kind} AP {scores['AP']:.1f}" for kind, scores in metrics.items() if "AP" in scores)


def _describe_objects(out: Path) -> str:
    predictions = json.loads((out / "predictions.json").read_text())
    return f"{len(predictions)} objects"
