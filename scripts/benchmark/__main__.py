"""Races detkit against torchvision and, if it is installed, detectron2.

All have the same network, weights and data, and they take turns.

    python -m scripts.benchmark --config mask_rcnn_r18_small --data DATASET [--only CASE,...] [KEY=VALUE ...]

train    the whole command, against a plain torchvision loop
step     the copy to the device, forward, backward and the update, on real batches
paths    on a GPU, that step with CUDA graphs, with cudnn.benchmark, with both and with neither
busy     that step alone and beside one busy process
latency  one image through `detkit.load`'s predictor, with and without the fast paths
eval     the whole command, on the validation split
predict  the whole command, on a folder of the dataset's images, with overlays
loading  making batches in one thread, against CocoDetection with v2 transforms
help     detkit --help

The mask head's work grows with the proposals' quality, so the cases after `train` use the weights
that it leaves, or else --weights. The model must be a plain ResNet and FPN. Linux only.
"""

import argparse
import tempfile
from pathlib import Path

from detkit.errors import DetkitError
from scripts.benchmark import commands, fast_paths, steps
from scripts.benchmark.setting import Setting

CASES = {
    "train": commands.race_training,
    "step": steps.race_steps,
    "paths": fast_paths.race_steps,
    "busy": steps.race_beside_a_busy_process,
    "latency": fast_paths.race_latency,
    "eval": commands.race_evaluation,
    "predict": commands.race_prediction,
    "loading": steps.race_loading,
    "help": commands.time_help,
}
# On a CPU, `paths` would only repeat `step`.
DEFAULT_CASES = [name for name in CASES if name != "paths"]


def main() -> None:
    options = parse_arguments()
    with tempfile.TemporaryDirectory() as folder:
        setting = Setting(options, Path(folder))
        print(setting.describe())
        for name, run_case in CASES.items():
            if name in options.only:
                run_case(setting)


def parse_arguments() -> argparse.Namespace:
    def split_cases(text: str) -> list[str]:
        return text.split(",")

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--config", required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--only", metavar="CASE,...", type=split_cases, default=DEFAULT_CASES)
    parser.add_argument("--weights", metavar="FILE", help="a checkpoint for the cases after train")
    parser.add_argument("--steps", type=int, default=20, help="the number of steps that are timed")
    parser.add_argument("--warmup", type=int, default=2, help="the number of steps before those")
    parser.add_argument("--rounds", type=int, default=3, help="runs of eval, predict and loading")
    parser.add_argument("--same-allocator", action="store_true", help="give the peers detkit's malloc settings")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_intermixed_args()

    unknown = set(options.only) - set(CASES)
    if unknown:
        parser.error(f"there is no case {min(unknown)!r}; choose from {', '.join(CASES)}")
    return options


if __name__ == "__main__":
    try:
        main()
    except DetkitError as error:
        raise SystemExit(f"error: {error}") from None
