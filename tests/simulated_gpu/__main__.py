"""Runs Python on a simulated GPU, for example:

python -m tests.simulated_gpu --sm 86 --mib 6144 -- -m detkit train --config quickstart
"""

import argparse
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.simulated_gpu.building import missing_requirement
from tests.simulated_gpu.gpu import ROOT, Finished, SimulatedGpu

HOME = ROOT / "runs/simulated-gpu"


def one_or_each(text):
    numbers = tuple(map(int, text.split(",")))
    return numbers if len(numbers) > 1 else numbers[0]


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m tests.simulated_gpu",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("--sm", type=one_or_each, help="compute capability: 75, or 75,86 for two GPUs")
    parser.add_argument("--mib", type=one_or_each, help="total memory: 15360, or 4096,8192 for two GPUs")
    parser.add_argument("--gpus", type=int, help="how many there are")
    parser.add_argument("--name", help="the GPUs' name")
    parser.add_argument("--context-mib", type=int, help="what each process's context takes")
    parser.add_argument("--spills", action="store_true", help="no allocation fails, as on Windows")
    parser.add_argument("--dry", action="store_true", help="compute only shapes and memory")
    parser.add_argument("python_arguments", nargs="+", help="after --")
    return vars(parser.parse_args())


def run_with_live_output(gpu, python_arguments):
    with tempfile.TemporaryDirectory(prefix="simulated-gpu-") as name:
        log = Path(name, "log")
        # The user's own cache must not get kernels for a GPU that does not exist.
        variables = {"DETKIT_CACHE": str(HOME / "cache")} | gpu.environment(Path(name), log)
        process = subprocess.Popen([sys.executable, *python_arguments], env=variables)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the process too, which may take a while to stop
        process.wait()
        return Finished.of(process, log)


def main():
    options = parse_arguments()
    if missing := missing_requirement():
        sys.exit(f"a simulated GPU needs {missing}")
    python_arguments = options.pop("python_arguments")
    finished = run_with_live_output(SimulatedGpu(HOME, **options), python_arguments)

    summary = (
        f"contexts on {sorted(finished.contexts)}, at most {finished.peak_mib} MiB, {finished.graphs} graphs, "
        f"{finished.replays} replays, {finished.kernel_launches} launches of detkit's kernels"
    )
    for line in [summary, *finished.problems()]:
        print(f"simulated GPU: {line}", file=sys.stderr)
    sys.exit(1 if finished.problems() else 0)


if __name__ == "__main__":
    main()
