"""The default recipe on real images: a change that costs much AP fails here."""

import pytest

import detkit
from tests.helpers import SHARED, needs_shared

pytestmark = [pytest.mark.slow, needs_shared]
FLOOR = 80  # the run reaches 87, and 64 without the backbone's weights


def mask_ap(folder, *overrides):
    settings = ["device=cpu", "train.max_steps=80", "train.eval_every=100", *overrides]
    return detkit.train(data=SHARED / "data/sets/fruits-nuts", out=folder, overrides=settings).metrics["segm"]["AP"]


def test_a_short_run_without_a_config_reaches_the_floor(tmp_path):
    assert mask_ap(tmp_path) > FLOOR


@pytest.mark.exhaustive
def test_the_floor_is_missed_if_the_backbone_is_not_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr("detkit.weights.build.load_backbone", lambda *_: None)
    monkeypatch.setattr("detkit.weights.build.load_cnn", lambda *_: None)
    assert mask_ap(tmp_path) < FLOOR
