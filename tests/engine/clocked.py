"""The command line, on a clock that only steps move: by 4 s each on rank 0, and by 40 s on the others."""

import os
import sys
from types import SimpleNamespace

from detkit.cli import main
from detkit.engine import time_limit
from detkit.engine.trainer import Trainer

clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
step = Trainer._step


def timed_step(trainer, *arguments):
    clock.now += 4 if os.environ["RANK"] == "0" else 40
    step(trainer, *arguments)


if __name__ == "__main__":
    Trainer._step = timed_step
    main.time = clock
    time_limit.monotonic = clock.monotonic
    sys.exit(main.main(sys.argv[1:]))
