"""Parses the verb, runs it, and turns errors into messages and exit statuses.

So that `--help` is instant, this package imports libraries only in the functions that need them.
"""

import argparse
import io
import logging
import os
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from typing import NoReturn

from detkit.cli import datasets, deployment, training
from detkit.cli.process import tune_process
from detkit.errors import DetkitError, without_secrets
from detkit.system_errors import explained_system_errors

# For each verb, the function that adds its arguments, and the one that runs it, whose docstring is its help.
VERBS = {
    "train": (training.train_arguments, training.run_train),
    "eval": (training.eval_arguments, training.run_eval),
    "predict": (deployment.predict_arguments, deployment.run_predict),
    "audit": (datasets.audit_arguments, datasets.run_audit),
    "compare": (training.compare_arguments, training.run_compare),
    "export": (deployment.export_arguments, deployment.run_export),
    "check": (datasets.check_arguments, datasets.run_check),
    "convert": (datasets.convert_arguments, datasets.run_convert),
    "preview": (datasets.preview_arguments, datasets.run_preview),
    "import": (deployment.import_arguments, deployment.run_import),
    "replay": (training.replay_arguments, training.run_replay),
    "doctor": (training.doctor_arguments, training.run_doctor),
}
# The verbs that run a model for long, and the module that each needs.
TUNED = {
    "train": "detkit.api.train",
    "eval": "detkit.api.evaluate",
    "predict": "detkit.api.predict",
    "audit": "detkit.api.audit",
    "compare": "detkit.api.compare",
}


def program(*verb: str) -> NoReturn:
    """Run the command line as a whole process, and exit. `tools/train.py` gives the verb itself."""
    sys.exit(main([*verb, *sys.argv[1:]], owns_process=True))


def main(arguments: Sequence[str], owns_process: bool = False) -> int:
    """Run a verb. If it `owns_process`, a long one tunes the whole process first.

    Returns 0 when done, and 1 when the data, config or run is at fault. Wrong usage exits with 2.
    """
    name, parser = _verb_parser(arguments)
    options = parser.parse_intermixed_args(arguments[1:])  # KEY=VALUE may stand between the flags
    options.started_at = time.monotonic()  # before the slow imports, which `train.max_minutes` counts
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A class's name may not be in the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    # This warning is Pillow's. detkit has its own limit.
    warnings.filterwarnings("ignore", r"Image size \(\d+ pixels\) exceeds")
    results = sys.stdout if _is_main_process() else io.StringIO()

    try:
        if owns_process and name in TUNED:
            tune_process(TUNED[name])
        with explained_system_errors(), _messages_to_stderr(), redirect_stdout(results):
            _, run = VERBS[name]
            return run(options, parser)
    except (DetkitError, OSError) as error:
        print(without_secrets(f"error: {error}"), file=sys.stderr)
        return 1
    except ImportError as error:
        explanation = DetkitError("a package does not import", error, "run detkit doctor")
        print(f"error: {explanation}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(without_secrets(message))  # it quotes the arguments


def _verb_parser(arguments: Sequence[str]) -> tuple[str, argparse.ArgumentParser]:
    """The name of the verb in `arguments`, and its parser."""
    top = _Parser("detkit", description="Train Faster and Mask R-CNN on your own COCO dataset.")
    verbs = top.add_subparsers(dest="verb", required=True)
    for name, (add_arguments, run) in VERBS.items():
        parser = verbs.add_parser(name, help=run.__doc__, description=run.__doc__, allow_abbrev=False)
        add_arguments(parser)
    has_verb = len(arguments) > 0 and arguments[0] in VERBS
    name = arguments[0] if has_verb else top.parse_args(arguments).verb  # prints the help or the fault
    return name, verbs.choices[name]


def _is_main_process() -> bool:
    """Under torchrun, rank 0 prints the results for all."""
    return os.environ.get("WORLD_SIZE", "1") == "1" or os.environ.get("RANK", "0") == "0"


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        with suppress(OSError):  # the log's disk may be full while the run's is not
            tqdm.write(prefix + record.getMessage(), file=sys.stderr)


@contextmanager
def _messages_to_stderr() -> Iterator[None]:
    logger = logging.getLogger("detkit")
    handler = _AboveProgressBars()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
