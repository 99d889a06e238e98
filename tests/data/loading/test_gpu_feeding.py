"""Few padded shapes, and batches that are copied ahead."""

import contextlib
import itertools

import pytest
import torch

from detkit.config.model import InputConfig
from detkit.data.images.scaling import resized_size
from detkit.data.loading import loader
from detkit.data.loading.collate import padded, padded_to_few_shapes
from detkit.data.loading.loader import copied_ahead
from tests.helpers import random_batch


def test_photographs_of_any_shape_come_in_few_padded_shapes():
    config = InputConfig()
    sizes = [resized_size(size, config) for size in itertools.product(range(300, 641, 7), repeat=2)]
    few = {padded_to_few_shapes(size, config) for size in sizes}
    assert len(few) <= 13 < len(set(map(padded, sizes))) / 3
    assert {(800, 1344), (1088, 800), (800, 800)} <= few


@pytest.mark.parametrize("sides", [(32, 32), (128, 160), (384, 512), (600, 1000), (800, 1333)])
def test_a_padded_side_fits_the_strides_and_wastes_little(sides):
    config = InputConfig(short_side=sides[0], max_side=sides[1])
    for side in range(1, 3000):
        rung, _ = padded_to_few_shapes((side, 1), config)
        assert rung % 32 == 0 and 0 <= rung - side < sides[0] / 8 + 32


def test_workers_that_cannot_be_forked_are_few(monkeypatch):
    monkeypatch.setattr(loader.loky, "cpu_count", lambda: 16)

    def workers(batches):
        return loader.default_workers(torch.device("cuda"), 1, batches)

    monkeypatch.setattr(loader, "can_fork", lambda: True)
    assert workers(10_000) == 12
    monkeypatch.setattr(loader, "can_fork", lambda: False)
    assert (workers(10_000), workers(100), workers(20)) == (4, 2, 0)


def test_the_next_copy_is_queued_before_a_batch_is_used_and_only_its_own_is_waited_for(monkeypatch):
    log, events = [], itertools.count()

    class Stream:
        def record_event(self):
            log.append(f"copied {(event := next(events))}")
            return event

        def wait_event(self, event):
            log.append(f"wait {event}")

    kept, main = [], Stream()
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: Stream())
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: main)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: kept.append(stream))
    batches = [random_batch(seed=seed) for seed in range(2)]
    for number, batch in enumerate(copied_ahead(batches, torch.device("cpu"))):
        log.append(f"use {number}")
        assert torch.equal(batch.images, batches[number].images)
    assert log == ["copied 0", "copied 1", "wait 0", "use 0", "wait 1", "use 1"]
    assert kept == [main] * 2 * 9  # each of a batch's tensors


@pytest.mark.gpu
def test_batches_arrive_whole_while_the_gpu_is_busy():
    batches, device = [random_batch(seed=seed).pin_memory() for seed in range(8)], torch.device("cuda", 0)
    sums = []
    for batch in copied_ahead(batches, device):
        torch.cuda._sleep(10_000_000)
        sums.append(batch.images.sum())
    assert [int(value) for value in sums] == [int(batch.images.sum()) for batch in batches]
