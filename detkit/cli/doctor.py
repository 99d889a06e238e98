"""Test the installation and the device, without any of your data."""

import json
import re
import sys
from argparse import ArgumentParser, Namespace

from detkit.cli.arguments import add_json

HEALTHY = "The installation works. If a run fails, look at its data (detkit check) and its config."
BROKEN = "The installation is at fault, not your data: these checks use none of it. Start with the first fix above."


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="auto (the first GPU, or else the CPU), cpu or cuda:N")
    add_json(parser)


def run(options: Namespace, parser: ArgumentParser) -> int:
    from detkit.api.doctor import examine
    from detkit.config.schema import DEVICE_NAME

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
