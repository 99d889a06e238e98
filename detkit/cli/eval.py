"""Print the COCO AP of a model or of a results file."""

import json
import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from detkit.cli.arguments import add_json, add_overrides, add_report
from detkit.evaluation.table import format_metrics
from detkit.files import new_run_folder


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--checkpoint", metavar="FILE", help="a weight file, or an exported .onnx file")
    parser.add_argument("--detections", metavar="FILE", help="a COCO results file to score instead")
    parser.add_argument("--config", metavar="NAME|FILE", help="settings to lay over the checkpoint's own")
    parser.add_argument("--data", metavar="PATH", help="an annotation file, or a folder for its validation split")
    parser.add_argument("--split", metavar="NAME", help="the folder's train, val or test split (default: val)")
    add_json(parser)
    add_report(parser, "in a new folder in runs/; with --json, none")
    add_overrides(parser, "device=cpu")


def run(options: Namespace, parser: ArgumentParser) -> int:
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
    )
    print(json.dumps(metrics, indent=2) if options.json else format_metrics(metrics))
    return 0


def _default_report(options: Namespace) -> Path | None:
    if options.json or not os.access(".", os.W_OK):
        return None
    return new_run_folder("eval") / "report.html"
