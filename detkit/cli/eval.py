"""Print the COCO AP of a model or of a results file."""

import json
from argparse import ArgumentParser, Namespace

import detkit
from detkit.cli.arguments import add_json, add_overrides
from detkit.evaluation.table import format_metrics


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--checkpoint", metavar="FILE", help="a weight file, such as a run's best.safetensors")
    parser.add_argument("--detections", metavar="FILE", help="a COCO results file to score instead")
    parser.add_argument("--config", metavar="NAME|FILE", help="settings to lay over the checkpoint's own")
    parser.add_argument("--data", metavar="PATH", help="an annotation file, or a folder for its validation split")
    add_json(parser)
    add_overrides(parser, "device=cpu")


def run(options: Namespace, parser: ArgumentParser) -> int:
    if bool(options.checkpoint) == bool(options.detections):
        parser.error("give either --checkpoint or --detections")
    if options.detections and not options.data:
        parser.error("--detections needs --data")
    metrics = detkit.evaluate(
        options.checkpoint,
        options.data,
        config=options.config,
        overrides=options.overrides,
        detections=options.detections,
    )
    print(json.dumps(metrics, indent=2) if options.json else format_metrics(metrics))
    return 0
