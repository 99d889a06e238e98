"""Check a dataset as training would, and list all that is amiss."""

import json
from argparse import ArgumentParser, Namespace

from detkit.cli.arguments import add_json


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a dataset folder or a COCO annotation file")
    parser.add_argument("--images", metavar="DIR", help="the images' folder, if it is not found")
    parser.add_argument("--labels-only", action="store_true", help="do not ask that the images exist")
    add_json(parser)


def run(options: Namespace, parser: ArgumentParser) -> int:
    from detkit.data.inspection import inspect

    inspection = inspect(options.path, options.images, options.labels_only)
    summary, errors = inspection.summary(), inspection.findings.errors()
    if options.json:
        print(json.dumps(summary, indent=2))
    else:
        print(f"{summary['images']} images, {summary['objects']} objects")
        for name, count in summary["classes"].items():
            if count:
                print(f"{count:>9}  {name}")
        for finding in inspection.findings:
            print(f"\n{finding.level}: {finding.describe()}")
        print("\nTraining would refuse this dataset." if errors else "\nThis dataset is fit to train on.")
    return 1 if errors else 0
