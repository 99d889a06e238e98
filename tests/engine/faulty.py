"""The command line, with a fault that the variable FAULT names as KIND:RANK:NUMBER."""

import os
import signal
import sys
import time
from itertools import count
from pathlib import Path

import torch

from detkit.cli.main import main
from detkit.data.loading.batches import TrainingBatches
from detkit.engine.train_step import TrainStep
from detkit.errors import DataError
from detkit.models.detector import Detector

kind, rank, number = os.environ["FAULT"].split(":")
calls, step, sync = count(1), TrainStep.__call__, os.fsync
load, forward = TrainingBatches.__getitem__, Detector.forward


def faulty_step(train_step, batches, rate):
    if next(calls) != int(number):
        return step(train_step, batches, rate)
    if kind == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if kind == "error":
        raise DataError("the image has gone", "7.png", "restore it")
    with train_step.model.box_head.stages[0].classifier.register_forward_hook(lambda _, __, output: output * torch.nan):
        return step(train_step, batches, rate)


def killed_in_a_save(file):
    if "/resume/" in str(Path(f"/proc/self/fd/{file}").resolve()) and next(calls) == int(number):
        os.ftruncate(file, 5000)
        os.kill(os.getpid(), signal.SIGKILL)
    sync(file)


def unreadable(batches, position):
    if position // batches.parts + 1 == int(number):
        raise DataError("the image has gone", "7.png", "restore it")
    return load(batches, position)


def forward_on_few_images(model, batch, static):
    if len(batch.images) > int(number):
        raise torch.OutOfMemoryError
    return forward(model, batch, static)


if os.environ.get("RANK", "0") == rank and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0":
    if kind == "save":
        os.fsync = killed_in_a_save
    elif kind == "load":
        TrainingBatches.__getitem__ = unreadable
    elif kind == "memory":
        Detector.forward = forward_on_few_images
    else:
        TrainStep.__call__ = faulty_step
elif kind == "error":
    # The others wait as NCCL would: they never notice by themselves.
    TrainStep.__call__ = lambda *arguments: time.sleep(600) if next(calls) == int(number) else step(*arguments)
sys.exit(main(sys.argv[1:]))
