"""The command line without downloads, for runs in which only the shapes count.

A backbone stays random, and so do torchvision's detectors, which are built in the simulated GPU's home.
"""

import os
import sys
from pathlib import Path

import torch
from filelock import FileLock

from detkit.cli.main import main
from detkit.weights import build, sources


def random_detector(name):
    architecture = name.removeprefix("torchvision/")
    path = Path(os.environ["SIMULATED_GPU_HOME"], f"{architecture}.pth")
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            from torchvision.models import detection

            torch.save(getattr(detection, architecture)(weights=None, weights_backbone=None).state_dict(), path)
    return path


sources._from_torchvision = random_detector
build.load_backbone = build.load_cnn = lambda *_: None
sys.exit(main(sys.argv[1:]))
