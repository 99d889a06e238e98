"""Check a dataset as training would, and list everything that is wrong with it."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from detkit.cli.arguments import add_dataset, add_json, add_report
from detkit.evaluation.table import align

if TYPE_CHECKING:
    from detkit.data.checks.inspection import Inspection

SIZES = ("smallest", "median", "largest")


def add_arguments(parser: ArgumentParser) -> None:
    add_dataset(parser)
    add_json(parser)
    add_report(parser, "none")


def run(options: Namespace, parser: ArgumentParser) -> int:
    from detkit.api.check import inspect

    page = Path(options.report).expanduser() if options.report else None
    if page:  # importing these would slow every check
        from detkit.report.data_page import write_data_page
        from detkit.report.page import check_destination

        check_destination(page)  # before the dataset is read, which can take minutes

    inspection = inspect(options.path, options.images, options.labels_only, options.config, options.overrides)
    if page:
        write_data_page(page, inspection)
    if options.json:
        print(json.dumps(inspection.summary(), indent=2))
    else:
        _print_for_people(inspection)
    return 1 if inspection.findings.errors() else 0


def _print_for_people(inspection: "Inspection") -> None:
    from detkit.data.checks.sources_table import format_sources

    summary = inspection.summary()
    if inspection.sources:
        print(f"{format_sources(inspection.sources)}\n")
    for finding in inspection.findings:
        print(f"{finding.level}: {finding.describe()}\n")
    for split, counts in summary["splits"].items():
        print(f"{split}: {counts['images']} images, {counts['objects']} objects")

    modes = summary["image_modes"]
    if set(modes) - {"RGB"}:
        print("image modes:", ", ".join(f"{count} {mode}" for mode, count in modes.items()))
    if summary["objects"]:
        input = inspection.config.model.input
        print(f"\n{_class_table(summary)}")
        print(f"Sizes are the first split's, with its images resized to {input.short_side} to {input.max_side} px.")

    if inspection.findings.errors():
        print("\nTraining would refuse this dataset.")
    else:
        print("\nThis dataset is fit to train on.")


def _class_table(summary: dict[str, Any]) -> str:
    rows = [["class", "objects", *SIZES, "no anchor fits"]]
    for name, count in summary["classes"].items():
        if count:
            sizes = summary["sizes"].get(name)
            cells = [f"{sizes[key]:.0f}" if sizes else "" for key in (*SIZES, "no_anchor")]
            rows.append([name, str(count), *cells])
    return align(rows)
