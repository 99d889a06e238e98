"""The verbs that train and score models, and that explain a failure: train, eval, compare, replay and doctor."""

import json
import os
import re
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from detkit.cli.arguments import add_data, add_json, add_overrides, add_report, split_overrides
from detkit.config.shipped import shipped_configs
from detkit.errors import abridge
from detkit.evaluation.metrics import format_comparison, format_metrics
from detkit.files import new_run_folder

SOUND = "The batches are sound on the CPU, so the fault lies with the device or its memory, not with the data."
UNSOUND = "A batch is not finite on the CPU either. Look at its images' labels, and lower train.optimizer.lr."

HEALTHY = "The installation works. If a run fails, look at its data (detkit check) and its config."
BROKEN = "The installation is at fault, not your data: these checks use none of it. Start with the first fix above."


def train_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        metavar="NAME|FILE",
        help=f"a YAML file, or: {', '.join(shipped_configs())}. Without one, the data decides",
    )
    add_data(parser, "a dataset folder or annotation file")
    parser.add_argument("--out", metavar="DIR", help="the run's folder (default: a new one in runs/)")
    parser.add_argument("--resume", action="store_true", help="go on with the run in --out, or extend it")
    parser.add_argument("--folds", metavar="K", type=int, help="for few images: score all of them, by cross-validation")
    add_overrides(parser, "train.epochs=20")


def run_train(options: Namespace, parser: ArgumentParser) -> int:
    """Train a model on a dataset."""
    from detkit.api.train import train

    result = train(
        options.config,
        options.data,
        options.out,
        options.overrides if options.folds is None else [*options.overrides, f"train.folds={options.folds}"],
        resume=options.resume,
        started_at=options.started_at,
    )
    if result.metrics:
        print(format_metrics(result.metrics), end="\n\n")
    print(f"best weights: {result.checkpoint}")
    return 0


def eval_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--checkpoint", metavar="FILE", help="a weight file, or an exported .onnx file")
    parser.add_argument("--detections", metavar="FILE", help="a COCO results file to score instead")
    parser.add_argument("--config", metavar="NAME|FILE", help="settings to lay over the checkpoint's own")
    add_data(parser, "an annotation file, or a folder for its validation split")
    parser.add_argument("--split", metavar="NAME", help="the folder's train, val or test split (default: val)")
    parser.add_argument("--save", metavar="FILE", help="write a copy of the weights with this data's best threshold")
    add_json(parser)
    add_report(parser, "in a new folder in runs/; with --json, none")
    add_overrides(parser, "device=cpu")


def run_eval(options: Namespace, parser: ArgumentParser) -> int:
    """Print the COCO AP of a model or of a results file."""
    if bool(options.checkpoint) == bool(options.detections):
        parser.error("give either --checkpoint or --detections")
    if options.detections and not options.data:
        parser.error("--detections needs --data")
    from detkit.api.evaluate import evaluate

    metrics = evaluate(
        options.checkpoint,
        options.data,
        config=options.config,
        overrides=options.overrides,
        detections=options.detections,
        report=options.report or _default_report(options),
        split=options.split,
        save=options.save,
    )
    print(json.dumps(metrics, indent=2) if options.json else format_metrics(metrics))
    return 0


def _default_report(options: Namespace) -> Path | None:
    if options.json or not os.access(".", os.W_OK):
        return None
    return new_run_folder("eval") / "report.html"


def compare_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="run folders or weight files; and any KEY=VALUE")
    add_data(parser, "score all on this (default: their own validation split)")
    add_json(parser)


def run_compare(options: Namespace, parser: ArgumentParser) -> int:
    """Show runs side by side, and whether they differ by more than noise."""
    runs, overrides = split_overrides(options.runs)
    if len(runs) < 2:
        parser.error("give at least two runs")
    from detkit.api.compare import compare

    comparison = compare(runs, options.data, overrides=overrides)
    print(json.dumps(comparison, indent=2) if options.json else format_comparison(comparison))
    return 0


def replay_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a run's failed-step-N.safetensors")
    add_overrides(parser, "allow_imports=my_parts")


def run_replay(options: Namespace, parser: ArgumentParser) -> int:
    """Take the batch on which a run failed through the model on the CPU."""
    from detkit.api.replay import replay

    is_sound = True
    for replayed in replay(options.file, options.overrides):
        batch = replayed.batch
        height, width = batch.images.shape[1:3]
        objects = int(batch.targets.valid.sum())
        figures = ", ".join(f"{name} {value:.4g}" for name, value in replayed.figures.items())
        print(f"step {replayed.step}: {abridge(batch.names, 16)}; {objects} objects, {width} x {height} px")
        print(f"  {figures}", flush=True)
        is_sound &= replayed.is_finite
    print(f"\n{SOUND if is_sound else UNSOUND}")
    return 0 if is_sound else 1


def doctor_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="auto (the first GPU, or else the CPU), cpu or cuda:N")
    add_json(parser)


def run_doctor(options: Namespace, parser: ArgumentParser) -> int:
    """Test the installation and the device, without any of your data."""
    from detkit.config.schema import DEVICE_NAME
    from detkit.doctor.machine import examine

    if not re.fullmatch(DEVICE_NAME, options.device):
        parser.error(f"{options.device!r} is no device: use auto, cpu, cuda or cuda:N")

    text_stream = sys.stderr if options.json else sys.stdout
    results = []
    for result in examine(options.device):
        results.append(result)
        print(f"{result.status:8}{result.name}: {result.detail}", file=text_stream, flush=True)
        if result.fix:
            print(f"{'':8}fix: {result.fix}", file=text_stream, flush=True)

    is_healthy = all(result.status != "failed" for result in results)
    print(f"\n{HEALTHY if is_healthy else BROKEN}", file=text_stream)
    if options.json:
        checks = [result._asdict() for result in results]
        print(json.dumps({"ok": is_healthy, "checks": checks}, indent=2))
    return 0 if is_healthy else 1
