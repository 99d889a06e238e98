"""Detect objects in images and videos, and write predictions.json and overlays."""

import sys
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from detkit.cli.arguments import add_threshold, split_overrides
from detkit.errors import abridge

if TYPE_CHECKING:
    from detkit.api.predict import PredictedFiles


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--checkpoint", metavar="FILE", required=True, help="a weight file, or an exported .onnx file")
    parser.add_argument(
        "inputs", nargs="+", metavar="INPUT", help="images, videos, folders or globs; and any KEY=VALUE"
    )
    parser.add_argument("--out", metavar="DIR", help="where the results go (default: a new folder in runs/)")
    add_threshold(parser)
    parser.add_argument("--tile", metavar="SIZE", type=int, help="detect at full resolution, in tiles of this size")
    parser.add_argument("--no-overlays", action="store_true", help="do not draw the objects")
    parser.add_argument("--coco", action="store_true", help="also write dataset.json, to correct in a labelling tool")
    parser.add_argument("--csv", action="store_true", help="also write predictions.csv, with a row for each object")


def run(options: Namespace, parser: ArgumentParser) -> int:
    inputs, overrides = split_overrides(options.inputs)
    if not inputs:
        parser.error("give at least one file, folder or glob")
    from detkit.api.predict import predict

    result = predict(
        options.checkpoint,
        inputs,
        options.out,
        overrides,
        threshold=options.threshold,
        tile=options.tile,
        overlays=not options.no_overlays,
        coco=options.coco,
        csv=options.csv,
    )
    if result.images or result.frames:
        _print_counts(result)
    if result.unreadable:
        names = abridge(sorted(result.unreadable))
        fault = "files cannot be read whole" if result.frames else "images cannot be read"
        print(f"error: {len(result.unreadable)} of {len(result.files)} {fault}: {names}", file=sys.stderr)
        return 1
    return 0


def _print_counts(result: "PredictedFiles") -> None:
    found = abridge((f"{count} {name}" for name, count in result.counts.most_common()), 10) or "nothing"
    amounts = {"images": result.images, "frames": result.frames}
    seen = " and ".join(f"{count} {unit}" for unit, count in amounts.items() if count)
    print(f"found {found} above a score of {result.threshold:.3g}, in {seen}")
    print(f"results: {result.folder}")
