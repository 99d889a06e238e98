"""Detection in half precision, with folded weights, and as a graph."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

import detkit
from detkit.fast.check import GraphMismatch
from detkit.inference import backend, detection, runner
from detkit.inference.detection import DetectionGraphs
from detkit.inference.predictor import Predictor
from detkit.inference.runner import Runner, RunnerSettings
from detkit.models.detector import Detector, folded_copy
from detkit.models.roi_heads.keypoint_head import _peaks
from tests.engine.recipes import FEW_DETECTIONS
from tests.helpers import frozen_model, match_as_sets, random_batch, rows_of

HEADS = ["model.box_head.max_detections=10", "model.keypoint_head={convs: 1, channels: 8, names: [a, b], norm: gn}"]


@pytest.fixture
def picture(shapes):
    return sorted(shapes.glob("images/val*"))[0]


def valid_part(detections):
    tensors = detections.to("cpu").tensors()
    return {name: tensor[tensors["valid"]] for name, tensor in tensors.items() if name != "is_finite"}


def test_keypoints_are_placed_in_float32_under_autocast():
    logits = torch.randn(3, 2, 56, 56, generator=torch.Generator().manual_seed(0))
    with torch.autocast("cpu", torch.bfloat16):
        found = _peaks(logits)
    torch.testing.assert_close(found, _peaks(logits), atol=0, rtol=0)


@pytest.mark.gpu
def test_a_replayed_detection_is_the_eager_one_for_other_pixels_sizes_and_thresholds():
    model, counts = frozen_model(*HEADS).cuda().eval(), set()
    graphs = DetectionGraphs(model, torch.float32, after=0)
    for seed, threshold in enumerate([0.0, 0.5, 0.0, 0.999, 1.0]):
        batch = random_batch(seed=seed, sizes=[(100 + seed, 128), (128, 90 - seed)]).to("cuda")
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            found = valid_part(graphs(batch, threshold).detections)
            expected = valid_part(model.detect(batch, threshold))
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
        counts.add(len(found["boxes"]))
    assert {0, 20} <= counts


def test_folding_keeps_the_results_and_leaves_the_model_alone():
    model, batch = frozen_model(*HEADS, "model.neck.norm=bn"), random_batch()
    model.features(batch)  # so that the live BatchNorm has statistics of its own
    before = {name: tensor.clone() for name, tensor in model.eval().state_dict().items()}
    folded = folded_copy(model, torch.float32)
    expected = model.features(batch).pixels
    assert (folded.features(batch).pixels - expected).norm() < 1e-5 * expected.norm()
    assert not [name for name in folded.state_dict() if "running_mean" in name]
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_finds_the_same_objects_with_float32_geometry(precision, run, picture):
    full, half = (
        detkit.load(run.checkpoint, [f"inference.precision={name}", "fast_paths=off"])(picture, 0.0)
        for name in ("fp32", precision)
    )
    assert half.boxes.dtype == half.scores.dtype == np.float32 and not np.array_equal(half.boxes, full.boxes)
    # Of two boxes with like scores, rounding can make NMS keep the other one. So not all have a partner.
    distances = np.abs(full.boxes[:20, None] - half.boxes).max(2)
    assert np.median(distances.min(1)) < 0.5
    assert np.median(np.abs(half.scores[distances.argmin(1)] - full.scores[:20])) < 0.01
    assert not torch.equal(torch.tensor(half.boxes), torch.tensor(half.boxes).half().float())


@pytest.mark.parametrize("layer", ["neck.outputs.0", "box_head.fcs.0", "mask_head.convs.0"])
def test_an_overflow_in_float16_is_done_again_in_float32(layer, caplog):
    model, batch = frozen_model("model.box_head.max_detections=3").eval(), random_batch(sizes=[(32, 32)], objects=[1])
    model.get_submodule(layer).weight.data *= 1e7
    detect = Runner(model, RunnerSettings(precision="fp16"))
    for _ in range(2):
        torch.testing.assert_close(valid_part(detect(batch, 0.0).detections), valid_part(model.detect(batch, 0.0)))
    assert caplog.text.count("done again in fp32") == 1


def test_an_overflow_in_a_runs_validation_is_done_again_in_float32(run, shapes, tmp_path, monkeypatch, caplog):
    def features(model, batch, own=Detector.features):
        pyramid = own(model, batch)
        return pyramid.over(pyramid.pixels * torch.inf) if torch.is_autocast_enabled("cpu") else pyramid

    monkeypatch.setattr(Detector, "features", features)
    recipe = ["device=cpu", FEW_DETECTIONS, "train.max_steps=1", "train.optimizer.lr=1e-6"]
    recipe += [f"model.weights={run.checkpoint}"]
    half, full = (
        rows_of(
            detkit.train("quickstart", shapes, tmp_path / name, [*recipe, f"inference.precision={name}"]).folder, False
        )
        for name in ("fp16", "fp32")
    )
    assert half == full and half[-1]["bbox/AP"] > 0 and caplog.text.count("done again in fp32") == 1


@pytest.fixture
def checks(monkeypatch):
    """The result of each graph's check, which here runs in this process."""
    results = []

    def passes_check(check, *_):
        try:
            check()
            results.append("passed")
        except GraphMismatch as mismatch:
            results.append(str(mismatch))
        return results[-1] == "passed"

    monkeypatch.setattr(detection, "passes_check", passes_check)
    return results


def assert_finds_the_same(detections, model, batch):
    lots = detections, model.detect(batch, 0.0).to("cpu")
    match_as_sets(*((lot.boxes[0], lot.scores[0], lot.labels[0]) for lot in lots), 0.1, 1e-2)


@pytest.mark.gpu
def test_a_graph_is_checked_once_its_size_has_come_often(checks, monkeypatch):
    monkeypatch.setattr(runner, "GRAPH_AFTER", 4)
    model, batches = frozen_model(*HEADS).cuda().eval(), [random_batch(seed=seed).to("cuda") for seed in range(3)]
    detect, so_far = Runner(model, RunnerSettings(precision="fp32")), []
    for batch in batches:
        detect(batch, 0.0)
        so_far.append(list(checks))
    assert so_far == [[], [], ["passed"]]

    # From here on it is replayed: for callers in several threads and in inference mode, who keep their results.
    with ThreadPoolExecutor(2) as pool:
        kept = list(pool.map(torch.inference_mode()(lambda one: detect(one, 0.0).detections), batches))
    for found, batch in zip(kept, batches, strict=True):
        assert_finds_the_same(found, model, batch)


@pytest.mark.gpu
def test_a_graph_that_fails_its_check_does_not_cost_half_precision(checks):
    model, batch = frozen_model(*HEADS).cuda().eval(), random_batch().to("cuda")
    expected = Runner(model, RunnerSettings())(batch, 0.0).detections

    def faulty_in_a_capture(_, __, output):
        return output / 2 if torch.cuda.is_current_stream_capturing() else output

    model.normalise.register_forward_hook(faulty_in_a_capture)
    detect = Runner(model, RunnerSettings("always"))
    for _ in range(2):
        torch.testing.assert_close(detect(batch, 0.0).detections.tensors(), expected.tensors())
    assert len(checks) == 1 and "differed from eager mode's" in checks[0]


def test_a_predictor_follows_its_models_weights_and_can_be_pickled(run, picture):
    predictor = detkit.load(run.checkpoint, ["device=cpu", "inference.precision=bf16"])
    before = predictor(picture, 0.0)
    assert np.array_equal(pickle.loads(pickle.dumps(predictor))(picture, 0.0).boxes, before.boxes)
    predictor.model.load_state_dict({name: 0.9 * tensor for name, tensor in predictor.model.state_dict().items()})
    after = predictor(picture, 0.0)
    assert not np.array_equal(after.boxes, before.boxes)
    assert np.array_equal(after.boxes, Predictor(replace(predictor.detector), 0.0)(picture).boxes)


def test_threads_change_no_prediction_and_no_score(run, shapes, monkeypatch):
    pictures, outcomes = sorted(shapes.glob("images/*")), []
    for threads in (0, 3):
        monkeypatch.setattr(backend, "THREADS", {"cpu": threads})
        found = detkit.load(run.checkpoint, ["device=cpu"])(pictures, 0.1)
        rows = [list(one.coco_rows()) for one in found]
        outcomes.append((rows, detkit.evaluate(run.checkpoint, overrides=["device=cpu"])))
    assert outcomes[0] == outcomes[1] and any(outcomes[0][0])


def test_a_runs_validation_finds_in_half_precision_just_what_its_saved_weights_do():
    model, batch = frozen_model().eval(), random_batch()
    for name, buffer in model.named_buffers():
        if name.endswith("norm.scale"):
            buffer.uniform_(0.5, 1.5, generator=torch.Generator().manual_seed(0))
    in_run, saved = (Runner(model, RunnerSettings("off", "bf16"), is_training) for is_training in (True, False))
    torch.testing.assert_close(*(valid_part(one(batch, 0.0).detections) for one in (in_run, saved)), atol=0, rtol=0)
