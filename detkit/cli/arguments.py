"""Arguments that several verbs take."""

import argparse
import os
import re

from detkit.errors import DataError
from detkit.structures.threshold import checked_threshold


def add_dataset(parser: argparse.ArgumentParser) -> None:
    """The arguments that `check` and `convert` share."""
    parser.add_argument("path", metavar="PATH", nargs="?", help="a dataset folder or an annotation file")
    add_data(parser, "the same as PATH")
    parser.add_argument("--images", metavar="DIR", help="the images' folder, if it is not found")
    parser.add_argument("--labels-only", action="store_true", help="do not ask that the images exist")
    parser.add_argument("--config", metavar="NAME|FILE", help="a YAML file or a shipped name, as in `train`")
    add_overrides(parser, "data.box_format=xyxy")


def add_data(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument("--data", metavar="PATH", action="append", help=f"{meaning}; repeat it to merge several")


def dataset_and_overrides(
    options: argparse.Namespace, parser: argparse.ArgumentParser
) -> tuple[list[str] | None, list[str]]:
    """The paths and the KEY=VALUE texts of `add_dataset`. Without paths, the settings name the dataset."""
    # argparse takes the first word for PATH, even if it is a setting.
    paths, overrides = split_overrides([options.path] if options.path else [])
    paths += options.data or []
    overrides += options.overrides
    if not paths and not overrides and not options.config:
        parser.error("give a dataset's PATH, or a --config that names one")
    return paths or None, overrides


def add_overrides(parser: argparse.ArgumentParser, example: str) -> None:
    parser.add_argument("overrides", nargs="*", type=_override, metavar="KEY=VALUE", help=f"such as {example}")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON document")


def add_threshold(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threshold", metavar="SCORE", type=_score, help="default: the one stored with the weights")


def _score(text: str) -> float:
    try:
        return checked_threshold(float(text))
    except (ValueError, DataError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a score from 0 to 1") from None


def _override(text: str) -> str:
    if "=" not in text:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE; a dataset goes after --data")
    return text


def add_report(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--report", metavar="FILE", help=f"the .html page to write (default: {default})")


def split_overrides(words: list[str]) -> tuple[list[str], list[str]]:
    """Sort words into paths and KEY=VALUE texts. A file's name may hold `=` too."""
    paths = []
    overrides = []
    for word in words:
        if re.match(r"[a-z_][a-z_.0-9]*=", word) and not os.path.lexists(word):
            overrides.append(word)
        else:
            paths.append(word)
    return paths, overrides
