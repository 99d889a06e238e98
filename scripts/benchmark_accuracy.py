"""Trains without a config, and prints a table of AP, training time and latency.

    python -m scripts.benchmark_accuracy DATASET... [--sizes default nano] [--seeds 0 1] [--set KEY=VALUE ...]

AP is that of the last weights, and the time that of the whole command. Each figure is the mean over the seeds.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import detkit
from detkit.config.model import SIZES

LATENCY_IMAGE = (480, 640, 3)
LATENCY_RUNS = 10


class Outcome(NamedTuple):
    last_row: dict[str, Any]  # of metrics.jsonl, with the last evaluation's scores
    seconds: float
    latency: float  # in seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datasets", nargs="+", type=Path)
    parser.add_argument("--sizes", nargs="+", choices=["default", *SIZES], default=["default"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, help="keeps the runs in this folder")
    arguments = parser.parse_args()

    print("| Data | Size | Steps | Minutes | Box AP | Mask AP | Keypoint AP | Latency |")
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as temporary:
        runs = arguments.out or Path(temporary)
        for dataset, size in product(arguments.datasets, arguments.sizes):
            overrides = arguments.set if size == "default" else [f"model.size={size}", *arguments.set]
            outcomes = [
                train(dataset, runs / f"{dataset.name}-{size}-{seed}", [f"train.seed={seed}", *overrides])
                for seed in arguments.seeds
            ]
            print(f"| `{dataset.name}` | {size} | {' | '.join(cells(outcomes))} |", flush=True)


def train(dataset: Path, folder: Path, overrides: list[str]) -> Outcome:
    command = [sys.executable, "-m", "detkit", "train", "--data", str(dataset), "--out", str(folder), *overrides]
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=sys.stderr)
    seconds = time.perf_counter() - start

    *_, last_line = (folder / "metrics.jsonl").read_text().splitlines()
    return Outcome(json.loads(last_line), seconds, latency(folder / "last.safetensors"))


def latency(checkpoint: Path) -> float:
    """The median time to predict one blank image."""
    predictor = detkit.load(checkpoint)
    image = np.zeros(LATENCY_IMAGE, np.uint8)
    seconds = []
    for _ in range(LATENCY_RUNS):
        start = time.perf_counter()
        predictor(image)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def cells(outcomes: list[Outcome]) -> list[str]:
    rows = [outcome.last_row for outcome in outcomes]
    steps = statistics.mean(row["step"] for row in rows)
    minutes = statistics.mean(outcome.seconds for outcome in outcomes) / 60
    milliseconds = statistics.mean(outcome.latency for outcome in outcomes) * 1000
    aps = [ap(rows, f"{kind}/AP") for kind in ("bbox", "segm", "keypoints")]
    return [f"{steps:.0f}", f"{minutes:.1f}", *aps, f"{milliseconds:.0f} ms"]


def ap(rows: list[dict[str, Any]], key: str) -> str:
    """The mean, and each seed's AP."""
    if key not in rows[0]:
        return ""
    values = [row[key] for row in rows]
    each = ", ".join(f"{value:.1f}" for value in values)
    return f"{statistics.mean(values):.1f} ({each})" if len(values) > 1 else each


if __name__ == "__main__":
    main()
