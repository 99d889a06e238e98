"""Flips and scales at test time."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

import detkit
from detkit.config.resolver import load_config
from detkit.inference.backend import TorchBackend
from detkit.inference.fusion import match_views
from detkit.inference.paste import GridMask, mean_mask
from detkit.inference.predictions import Prediction
from detkit.inference.predictor import Predictor, assemble
from detkit.inference.tta import Augmented, AugmentedInModel, TTASettings, View
from detkit.weights.build import restore
from detkit.weights.file import Checkpoint, write_checkpoint
from tests.helpers import liven, match_as_sets, random_lists, rows_of, tiny_model

FLIP = "inference.flip=true"
SIDED = [
    "model.box_head.max_detections=6",
    "model.keypoint_head={convs: 1, channels: 8, names: [left_eye, nose, right_eye]}",
    "model.input={short_side: 64, max_side: 96}",
    "augment.swap_classes=[[a, c]]",
]


def write_weights(path, *overrides):
    model = liven(tiny_model(*SIDED, *overrides))
    model.keypoint_head.predictor.weight.data *= 300
    config = load_config("quickstart", [*SIDED, *overrides])
    write_checkpoint(Checkpoint(model.state_dict(), config, model.classes, threshold=0.1), path)
    return path


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """An untrained model, which on its own is far from symmetric."""
    return write_weights(tmp_path_factory.mktemp("sided") / "w.safetensors")


@pytest.fixture(scope="module")
def image():
    (pixels,), _ = random_lists(sizes=[(80, 110)], objects=[3])
    return (pixels * 255).round().byte().permute(1, 2, 0).numpy()


def fields(found):
    return found.boxes, found.scores, found.labels


def mirrored_fields(found):
    width = found.size[1]
    return found.boxes[:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (width, 0, width, 0), found.scores, 2 - found.labels


def assert_mirrored(found, mirrored):
    assert {"a", "c"} & set(found.names) and (np.diff(found.scores) <= 0).all()
    assert found.names == ["abc"[label] for label in found.labels]
    partners = match_as_sets(fields(found), mirrored_fields(mirrored))
    keypoints = mirrored.keypoints[partners, ::-1] * (-1, 1, 1) + (found.size[1], 0, 0)
    np.testing.assert_allclose(found.keypoints, keypoints, atol=0.02)
    masks = np.asarray(found.masks)
    assert (masks != np.asarray(mirrored.masks[partners])[..., ::-1]).sum() < 0.002 * masks.sum()


def with_views(weights, kind, views, *overrides):
    model, config, _ = restore(weights, [FLIP, *overrides])
    settings = replace(TTASettings.of(config, model.classes), views=tuple(views))
    return Predictor(kind(TorchBackend(model), settings), 0.1)


def view(*rows):
    """Each row is x0, x1, score and label."""
    x0, x1, scores, labels = np.array(rows, np.float32).reshape(-1, 4).T
    boxes = np.stack([x0, 0 * x0, x1, 0 * x0 + 10], 1)
    return Prediction((10, 200), boxes, scores, labels.astype(np.int64), [], None, 1.0)


def test_views_vote_once_each_and_a_miss_counts_as_zero():
    votes = match_views(
        [
            view((0, 20, 0.9, 0), (100, 120, 0.8, 0)),
            view((4, 24, 0.3, 0), (0, 20, 0.4, 1)),
            view((0, 20, 0.6, 0), (0, 15, 0.2, 0)),
            view(),
        ]
    )
    assert votes.labels.tolist() == [0, 0, 1, 0] and votes.rows[:2].tolist() == [[0, 0, 0, -1], [1, -1, -1, -1]]
    np.testing.assert_allclose(votes.scores[0], [0.9, 0.3, 0.6, 0], atol=1e-6)
    np.testing.assert_allclose(votes.fused_scores(), [0.45, 0.2, 0.1, 0.05], atol=1e-6)
    np.testing.assert_allclose(votes.fused_boxes()[:2], [[2 / 3, 0, 20 + 2 / 3, 10], [100, 0, 120, 10]], atol=1e-5)


@pytest.mark.parametrize(
    "overrides",
    [[], ["model.mask_head.rescore=true"], ["model.box_head.agnostic_nms=true"], ["model.input.tiles.size=64"]],
)
@pytest.mark.parametrize("threshold", [0.0, 1.0])
def test_one_view_is_exactly_the_plain_path(weights, image, overrides, threshold):
    one_view = with_views(weights, AugmentedInModel, [View()], *overrides).detector
    found = Predictor(assemble(TorchBackend(one_view.model), one_view.settings), threshold)(image)
    plain = detkit.load(weights, overrides)(image, threshold)
    assert list(found.coco_rows()) == list(plain.coco_rows()) and found.names == plain.names
    assert bool(found.names) == (threshold == 0) and found.best_score > 0


@pytest.mark.parametrize("more", ["inference.scales=[1.5, 1]", "model.mask_head.rescore=true"])
def test_a_mirrored_image_gives_mirrored_results(weights, image, more):
    assert_mirrored(*detkit.load(weights, [FLIP, more])([image, image[:, ::-1]], 0.0))


@pytest.mark.parametrize("is_flipped", [False, True])
def test_a_view_is_the_plain_result_for_that_size_and_side(weights, image, is_flipped):
    found = with_views(weights, AugmentedInModel, [View(1.5, is_flipped)])(image, 0.05)
    larger = detkit.load(weights, ["model.input={short_side: 96, max_side: 144}"])
    plain = larger(image[:, ::-1] if is_flipped else image, 0.05)
    match_as_sets(fields(found), mirrored_fields(plain) if is_flipped else fields(plain))


def test_fusing_the_final_detections_of_one_view_changes_nothing(weights, image):
    found, plain = with_views(weights, Augmented, [View()])(image, 0.0), detkit.load(weights)(image, 0.0)
    assert len(found) == 6 and found.names == plain.names
    torch.testing.assert_close((*fields(found), found.keypoints), (*fields(plain), plain.keypoints))
    assert np.array_equal(found.masks, plain.masks)


def test_final_detections_are_mapped_back_from_a_scaled_and_flipped_view(weights, image):
    found = with_views(weights, Augmented, [View(1.5, True)], "model.input.tiles.size=256")(image, 0.05)
    plain = detkit.load(weights, ["model.input.tiles={size: 256, scale: 1.5}"])(image[:, ::-1], 0.05)
    assert_mirrored(found, plain)


def test_final_detections_are_fused_alike_from_either_side(weights, image):
    predictor = with_views(weights, Augmented, [View(), View(is_flipped=True)])
    assert_mirrored(*predictor([image, image[:, ::-1]], 0.0))
    nothing = with_views(weights, Augmented, [View(), View(2)])(image, 1.0)
    assert not nothing and len(nothing.masks) == 0 and nothing.keypoints.shape == (0, 3, 3)


def test_masks_are_averaged_where_they_lie_in_the_image():
    """Each is sure of its own box. Alone, neither of the two weaker ones outweighs the rest."""
    boxes = np.array([[0, 0, 10, 4], [4, 0, 14, 4], [6, 0, 16, 4]], np.float32)
    masks = [GridMask(np.ones((28, 28), np.float32), box, (4, 20), "exact") for box in boxes]
    mean = mean_mask(masks, np.array([0.4, 0.3, 0.3]), np.array([2, 0, 16, 4], np.float32))
    assert np.flatnonzero(mean.to_array((4, 20)).all(0)).tolist() == list(range(4, 14))


def test_the_threshold_only_filters_and_the_predictor_can_be_pickled(weights, image):
    predictor = detkit.load(weights, [FLIP])
    found = predictor(image, 0.05)
    threshold = float(found.scores[2:4].mean())
    strict = pickle.loads(pickle.dumps(predictor))(image, threshold)
    assert len(strict.boxes) == 3
    match_as_sets(fields(strict), fields(found.above(threshold)))


def test_an_overflow_in_float16_is_done_again_in_float32(weights, image, caplog):
    half, full = (detkit.load(weights, [FLIP, f"inference.precision={name}"]) for name in ("fp16", "fp32"))
    for predictor in (half, full):
        predictor.model.box_head.fcs[0].weight.data *= 1e7
    torch.testing.assert_close(fields(half(image[:20, :60], 0.0)), fields(full(image[:20, :60], 0.0)))
    assert "done again in fp32" in caplog.text


def test_a_model_that_learnt_no_flips_is_flipped_only_on_the_users_word(tmp_path):
    weights = write_weights(tmp_path / "w.safetensors", "augment.flip=0")
    with pytest.raises(detkit.DetkitError, match="trained without flips"):
        detkit.load(weights, [FLIP])
    assert detkit.load(weights, [FLIP, "augment.flip=0.5"]).detector.settings.views == (View(), View(is_flipped=True))
    scaled = detkit.load(weights, ["inference.scales=[2]", "model.box_head.score_threshold=0.1"])
    assert scaled.detector.settings.views == (View(2),)


@pytest.mark.parametrize(("scales", "message"), [("[]", "no scale"), ("[1, 1.0]", "twice"), ("[800]", "4")])
def test_bad_scales_are_refused(scales, message):
    with pytest.raises(detkit.DetkitError, match=message):
        load_config("quickstart", [f"inference.scales={scales}"])


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], pytest.param(["model.input.tiles.size=96"], marks=pytest.mark.exhaustive)])
def test_a_run_evaluates_with_its_views_and_keeps_its_losses(run, shapes, tmp_path, more):
    start = [f"model.weights={run.checkpoint}", "train.max_steps=1", "train.batch_size=2", "device=cpu", *more]
    start += ["model.box_head.max_detections=5", "train.optimizer.lr=1e-6"]
    fused = detkit.train("quickstart", shapes, tmp_path / "fused", [*start, FLIP])
    detkit.train("quickstart", shapes, tmp_path / "plain", start)

    row, plain_row = (rows_of(tmp_path / name)[-1] for name in ("fused", "plain"))
    assert row["val/loss"] == plain_row["val/loss"] and row["bbox/AP"] != plain_row["bbox/AP"]
    assert detkit.evaluate(fused.checkpoint)["bbox"]["AP"] == row["bbox/AP"]
    assert detkit.evaluate(fused.checkpoint, overrides=["inference.flip=false"])["bbox"]["AP"] == plain_row["bbox/AP"]
