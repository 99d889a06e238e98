"""The verbs that work on a dataset: check, convert, preview and audit."""

import json
from argparse import ArgumentParser, Namespace
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from detkit.cli.arguments import add_data, add_dataset, add_json, add_overrides, add_report, dataset_and_overrides
from detkit.evaluation.metrics import align

if TYPE_CHECKING:
    from detkit.data.checks.inspection import Inspection

SIZES = ("smallest", "median", "largest")


def check_arguments(parser: ArgumentParser) -> None:
    add_dataset(parser)
    add_json(parser)
    add_report(parser, "none")


def run_check(options: Namespace, parser: ArgumentParser) -> int:
    """Check a dataset as training would, and list everything that is wrong with it."""
    from detkit.api.check import inspect

    page = Path(options.report).expanduser() if options.report else None
    if page:  # importing these would slow every check
        from detkit.report.data_page import write_data_page
        from detkit.report.page import check_destination

        check_destination(page)  # before the dataset is read, which can take minutes

    paths, overrides = dataset_and_overrides(options, parser)
    inspection = inspect(paths, options.images, options.labels_only, options.config, overrides)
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
        print("The counts cover all splits. A size is the square root of a box's area in px, in the first split,")
        print(f"once its images are resized to {input.short_side} px, with a long side of at most {input.max_side}.")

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


def convert_arguments(parser: ArgumentParser) -> None:
    add_dataset(parser)
    parser.add_argument("--out", metavar="DIR", required=True, help="a new folder, for the labels and images/")
    parser.add_argument(
        "--to", metavar="FORMAT", default="coco", help="coco (the default), yolo, yolo-pose or yolo-obb"
    )
    parser.add_argument("--add-masks", action="store_true", help="give each box a mask, from SAM 2.1")


def run_convert(options: Namespace, parser: ArgumentParser) -> int:
    """Write a dataset of any known format as clean COCO, or as YOLO."""
    from detkit.api.convert import convert

    paths, overrides = dataset_and_overrides(options, parser)
    arguments = paths, options.out, options.images, options.labels_only, options.config, overrides
    files = convert(*arguments, to=options.to, add_masks=options.add_masks)
    for file in files:
        print(f"wrote {file}")
    return 0


def preview_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--config", metavar="NAME|FILE", help="a YAML file or a shipped name, as in `train`")
    add_data(parser, "a dataset folder or annotation file")
    parser.add_argument("--out", metavar="DIR", required=True, help="a new folder, or an earlier preview's")
    parser.add_argument("--count", metavar="N", type=int, default=16, help="how many (default: 16)")
    add_overrides(parser, "augment.vertical_flip=0.5")


def run_preview(options: Namespace, parser: ArgumentParser) -> int:
    """Write augmented training samples with their labels drawn."""
    if options.count < 1:
        parser.error("--count must be at least 1")
    from detkit.api.preview import preview

    paths = preview(options.config, options.data, options.out, options.count, options.overrides)
    print(f"wrote {len(paths)} pictures to {options.out}")
    return 0


def audit_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--checkpoint", metavar="FILE", required=True, help="a model that was trained on the labels")
    add_data(parser, "a folder or an annotation file (default: the model's own)")
    parser.add_argument("--split", metavar="NAME", help="the folder's train, val or test split (default: train)")
    parser.add_argument("--out", metavar="DIR", help="for audit.html and audit.json (default: a new folder in runs/)")
    add_overrides(parser, "device=cpu")


def run_audit(options: Namespace, parser: ArgumentParser) -> int:
    """Rank the training labels that are probably wrong, and draw them on a page."""
    from detkit.api.audit import audit
    from detkit.labelling.suspects import LIKELY

    rows = audit(options.checkpoint, options.data, options.out, overrides=options.overrides, split=options.split)
    counts = Counter(row["kind"].replace("_", " ") for row in rows if row["score"] >= LIKELY)
    kinds = ", ".join(f"{count} {kind}" for kind, count in counts.most_common())
    likely = f"{counts.total()} of them score {LIKELY} or more: {kinds}" if counts else f"None scores {LIKELY} or more"
    print(f"{len(rows)} suspects among the labels. {likely}.")
    return 0
