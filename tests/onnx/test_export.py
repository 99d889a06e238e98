import itertools
import json
import logging
import re
import shutil
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto
from PIL import Image

import detkit
from detkit.cli.main import main
from detkit.config.model import InputConfig
from detkit.data.images.scaling import resized_size
from detkit.inference.fusion import box_iou
from detkit.inference.predictor import Predictor
from detkit.inference.tta import Augmented
from detkit.onnx.exporting import reference_for, verify
from detkit.onnx.file import read_onnx
from detkit.onnx.preprocessing import zoomed
from detkit.onnx.shape import FixedShape
from detkit.onnx.tensorrt_limits import tensorrt_faults
from tests.engine.recipes import VIT
from tests.helpers import ROOT, liven, match_as_sets, tiny_model
from tests.onnx.manual import manual_code


def test_a_file_is_not_overwritten(run, tmp_path):
    (tmp_path / "mine.onnx").touch()
    for name, message in (("mine.onnx", "overwrite"), ("mine.pt", r"must end in \.onnx")):
        with pytest.raises(detkit.DetkitError, match=message):
            detkit.export(run.checkpoint, tmp_path / name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"half": True}, "--half is for a file with fixed shapes"),
        ({"batch": 2}, "--batch is for a file with fixed shapes"),
        ({"input_size": (128, 160), "half": True, "int8": True}, "not both"),
        ({"data": "somewhere"}, "only --int8 needs a dataset"),
        ({"input_size": (128,)}, "not a height and a width"),
        ({"input_size": {128, 160}}, "not a height and a width"),
        ({"input_size": (128, -160)}, "at least 32"),
        ({"input_size": (128, 160), "batch": 0}, "holds no image"),
        ({"input_size": (4000, 4000), "batch": 5}, "limit of 64,000,000"),
        ({"input_size": (128, 160), "overrides": ["model.input.tiles.size=160"]}, "--input-size 160 160"),
        ({"input_size": (128, 160), "overrides": ["model.rpn.test_proposals.per_level=3840"]}, "per_level=3839"),
        ({"input_size": (32, 40)}, "--input-size 128 160"),
        ({"input_size": (64, 80), "batch": 4000}, "4000 x 128 x 160 pixels"),
        ({"input_size": (64, 160), "images": [np.zeros((*size, 3), np.uint8) for size in ((4, 9), (9, 4))]}, "differ"),
        ({"threshold": 2}, "score from 0 to 1"),
        ({"int8": True, "data": "nowhere"}, "nowhere"),
    ],
)
def test_what_cannot_be_exported_is_refused_before_tracing(options, message, run, tmp_path, caplog):
    caplog.set_level(logging.INFO, "detkit")
    with pytest.raises(detkit.DetkitError, match=message):
        detkit.export(run.checkpoint, tmp_path / "a.onnx", **options)
    assert "tracing" not in caplog.text and not list(tmp_path.iterdir())


def test_int8_asks_for_a_dataset_if_the_weights_name_none(tmp_path):
    with pytest.raises(detkit.DetkitError, match="give --data"):
        detkit.export(detkit.save(tiny_model(), tmp_path / "w.safetensors"), tmp_path / "a.onnx", int8=True)


@pytest.mark.parametrize("short_side", [320, 384, 480, 640, 800])
@pytest.mark.parametrize(
    ("size", "image", "is_given"),
    [
        ((480, 640), (480, 640), False),
        ((480, 640), (4000, 3000), True),
        ((640, 640), (3000, 4000), False),
        ((640, 640), (512, 512), False),
        ((640, 640), (1080, 1920), True),
        ((1080, 1920), (1080, 1920), False),
        ((224, 704), (375, 1242), False),
        ((128, 128), (100, 100), True),
    ],
)
def test_an_ordinary_input_size_shows_images_near_the_trained_scale(short_side, size, image, is_given):
    config = InputConfig(short_side=short_side, max_side=short_side * 5 // 3)
    shape = FixedShape(1, *size).at_trained_scale(config, [image] if is_given else [])
    seen = max(image) * min(np.divide(shape.network_size, image))
    # Without an image, a square input has to suit two shapes.
    assert 0.74 <= seen / max(resized_size(image, config)) <= 1.35
    if shape.zoom != 1 and image != (512, 512):
        assert seen == pytest.approx(max(resized_size(image, config)), rel=0.02)


def test_an_input_of_the_trained_size_is_not_resized():
    for size in ((640, 640), (640, 854), (608, 1056), (1067, 640)):
        assert FixedShape(1, *size).at_trained_scale(InputConfig(short_side=640, max_side=1067), []).zoom == 1


@pytest.mark.parametrize("size", [(256, 256), (120, 160), (33, 700)])
def test_an_input_that_loses_the_detail_is_refused_with_a_size_that_works(size):
    config = InputConfig(short_side=800, max_side=2000)
    with pytest.raises(detkit.DetkitError, match="loses the detail") as refusal:
        FixedShape(1, *size).at_trained_scale(config, [])
    assert FixedShape(1, *map(int, re.findall(r"\d+", refusal.value.fix))).at_trained_scale(config, []).zoom == 1


@pytest.mark.parametrize("zoom", [0.25, 1.5])
def test_zooming_is_pillows_resizing_of_each_image_whatever_its_padding_holds(zoom):
    canvas = np.random.default_rng(0).integers(0, 256, (2, 96, 128, 3), np.uint8)
    sizes = torch.tensor([[96, 128], [64, 72]])
    pixels, new_sizes = zoomed(torch.from_numpy(canvas), sizes, FixedShape(2, 96, 128, zoom), InputConfig())
    assert torch.equal(new_sizes, (sizes * zoom).long())
    for image, size, found, (height, width) in zip(canvas, sizes, pixels, new_sizes.tolist(), strict=True):
        expected = Image.fromarray(image[: size[0], : size[1]]).resize((width, height), Image.Resampling.BILINEAR)
        np.testing.assert_allclose(found[:height, :width], expected, atol=2)


CASCADE = [
    "model.keypoint_head={convs: 1, channels: 8, names: [a, b]}",
    "model.box_head={cascade_ious: [0.6], agnostic_nms: true, shared_layers: true}",
    "model.input.channels=4",
    "model.mask_head={rescore: true, unet: true, refine: true}",
]
LIKE_TORCHVISION = [
    "model.input.resize=torchvision",
    "model.roi_align={aligned: false, sampling_ratio: 0}",
    "model.rpn.anchors.placement=torchvision",
    "model.mask_head.paste=torchvision",
]
TIMM = "model.backbone={{type: timm, name: {}, weights: null, norm: bn, frozen_stages: 0}}"
MODELS = {
    "cascade": CASCADE,
    "vit-cascade": [*VIT, *CASCADE, "model.backbone.token_stride=24", "model.backbone.linear_probe=true"],
    "faster": ["model.mask_head=null", "model.input.channels=gray"],
    "torchvision": LIKE_TORCHVISION,
    "vit": [text.replace("test_vit", "test_vit2") for text in VIT],
    "dinov2": [text.replace("test_vit", "vit_small_patch14_dinov2") for text in VIT],
    "timm-vit": [TIMM.format("test_vit")],
    "convnext": [TIMM.format("convnext_atto")],
}
KINDS = {
    "any": {},
    "fixed": {"input_size": (120, 160), "batch": 2},
    "half": {"input_size": (256, 320), "half": True},
}
IN_CI = [("vit-cascade", "half")]


def lively_weights(overrides, path):
    torch.manual_seed(0)
    model = liven(tiny_model(*overrides))
    if model.keypoint_head:
        model.keypoint_head.predictor.weight.data *= 300
    return detkit.save(model, path, threshold=0.3)


def agreeing_counts(log):
    return {name: int(count) for name, count in re.findall(r"(\w+) agrees with PyTorch on (\d+)", log)}


def assert_geometry_is_float32(graph):
    types = {value.name: value.type.tensor_type.elem_type for value in [*graph.value_info, *graph.output]}
    assert any(types[node.input[0]] == TensorProto.FLOAT16 for node in graph.node if node.op_type == "Conv")
    geometry = [node for node in graph.node if node.op_type in ("Exp", "NonMaxSuppression", "RoiAlign", "TopK")]
    read = [name for node in geometry for name in node.input] + [output.name for output in graph.output]
    assert geometry and TensorProto.FLOAT16 not in {types.get(name) for name in read}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "kind"),
    [
        pytest.param(*case, marks=() if case in IN_CI else pytest.mark.exhaustive)
        for case in itertools.product(MODELS, KINDS)
    ],
)
def test_each_model_agrees_in_both_runtimes_and_keeps_to_tensorrts_limits(model, kind, tmp_path, caplog):
    caplog.set_level(logging.INFO, "detkit")
    weights = lively_weights(MODELS[model], tmp_path / "w.safetensors")
    exported = onnx.load(detkit.export(weights, tmp_path / "w.onnx", **KINDS[kind]))
    onnx.checker.check_model(exported, full_check=True)
    assert "IsNaN" not in {node.op_type for node in exported.graph.node}  # wrong in OpenVINO, on AVX2 alone

    counts = agreeing_counts(caplog.text)
    assert counts["onnxruntime"] > 50 and counts["OpenVINO"] > 50
    if "cascade" in model:
        assert [side.dim_value for side in exported.graph.output[-1].type.tensor_type.shape.dim][-2:] == [2, 3]
    if kind != "any":
        assert tensorrt_faults(exported) == []
    if kind == "half":
        assert_geometry_is_float32(exported.graph)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["fixed", "half"])
def test_tensorrt_agrees(kind, tmp_path, caplog):
    pytest.importorskip("tensorrt")
    caplog.set_level(logging.INFO, "detkit")
    detkit.export(lively_weights(CASCADE, tmp_path / "w.safetensors"), tmp_path / "w.onnx", **KINDS[kind])
    assert agreeing_counts(caplog.text).get("TensorRT", 0) > 50, caplog.text


def assert_same_ap(metrics, expected, tolerance=0.3):
    assert expected["segm"]["AP"] > 5
    for kind in ("bbox", "segm"):
        assert metrics[kind]["AP"] == pytest.approx(expected[kind]["AP"], abs=tolerance)


def assert_the_manual_finds_the_same(path, image, monkeypatch):
    """Its code as it stands, on an image that has to be resized."""
    folder = path.parent / "manual"
    folder.mkdir()
    monkeypatch.chdir(folder)
    Image.fromarray(image).resize((301, 207)).save("photo.jpg")
    for name in ("fixed.onnx", "mine.onnx"):
        shutil.copy(path, name)
    names = {}
    exec(manual_code()[0], names)

    predictor = detkit.load(path)
    pixels = predictor.pixels("photo.jpg")
    expected = predictor(pixels)
    class_names, scores, boxes, masks = zip(*names["detect"](names["session"], pixels), strict=True)
    assert list(class_names) == expected.names
    np.testing.assert_allclose(scores, expected.scores, atol=1e-5)
    np.testing.assert_allclose(boxes, expected.boxes, atol=1e-2)
    for mask, due in zip(masks, np.asarray(expected.masks), strict=True):
        assert (mask & due).sum() >= 0.995 * (mask | due).sum()


@pytest.mark.slow
def test_a_fixed_file_gives_each_image_its_own_results(run, shapes, tmp_path, monkeypatch, caplog):
    path = tmp_path / "fixed.onnx"
    arguments = ["--checkpoint", run.checkpoint, "--out", path, "--input-size", 128, 160, "--batch", 3]
    assert main(["export", *map(str, arguments), "--threshold", "0.2", "model.box_head.max_detections=30"]) == 0
    assert tensorrt_faults(onnx.load(path)) == []
    session = onnxruntime.InferenceSession(path)
    assert [(port.name, port.shape) for port in [*session.get_inputs(), *session.get_outputs()]] == [
        ("images", [3, 128, 160, 3]),
        ("sizes", [3, 2]),
        ("counts", [3]),
        ("boxes", [3, 30, 4]),
        ("scores", [3, 30]),
        ("labels", [3, 30]),
        ("masks", [3, 30, 28, 28]),
    ]

    overrides = ["model.box_head.max_detections=30"]
    predictor = detkit.load(run.checkpoint, overrides)
    first, last = (predictor.pixels(shapes / f"images/train_000{number}.png") for number in (1, 2))
    images = np.stack([first, np.zeros_like(first), last])
    sizes = np.array([[128, 160], [128, 160], [128, 131]], np.int32)  # the last has pixels beyond its size
    counts, *outputs = session.run(None, {"images": images, "sizes": sizes})
    assert counts[1] == 0 and counts[0] and counts[2]
    for index, pixels in ((0, first), (2, last[:, :131])):
        expected = predictor(pixels, 0.2)
        found = [output[index, : counts[index]] for output in outputs[:3]]
        match_as_sets(found, (expected.boxes, expected.scores, expected.labels))
    assert not any(output[index, count:].any() for output in outputs for index, count in enumerate(counts))

    expected = detkit.evaluate(run.checkpoint, shapes, overrides=overrides)
    for runtime in ("onnxruntime", "openvino"):  # the four images leave the last batch part empty
        assert_same_ap(detkit.evaluate(path, shapes, overrides=[f"inference.runtime={runtime}"]), expected)

    tiles = ["model.input.tiles.size=128"]
    large = np.tile(first, (2, 2, 1))
    tiled = [detkit.load(path, tiles)(large), detkit.load(run.checkpoint, [*overrides, *tiles])(large, 0.2)]
    assert len(tiled[0]) > counts[0] and tiled[0].scores[0] == pytest.approx(tiled[1].scores[0], abs=0.05)
    flipped = [detkit.load(file, [*overrides, "inference.flip=true"])(first, 0.2) for file in (path, run.checkpoint)]
    match_as_sets(*((one.boxes, one.scores, one.labels) for one in flipped))
    with pytest.raises(detkit.DetkitError, match="its input has a fixed size"):
        detkit.load(path, ["inference.scales=[1, 2]"])
    assert_the_manual_finds_the_same(path, first, monkeypatch)

    caplog.clear()
    detkit.load(path)(first)
    assert not caplog.text
    assert len(detkit.load(path)(np.tile(first, (2, 2, 1)), 0.001)) == 30 and "max_detections=120" in caplog.text
    detkit.load(path)(np.tile(first, (3, 1, 1)))
    assert "--input-size 160 67" in caplog.text


@pytest.mark.slow
def test_a_file_for_a_cameras_size_finds_what_the_weights_find(run, shapes, tmp_path, monkeypatch):
    overrides = ["model.box_head.max_detections=20"]
    path = detkit.export(run.checkpoint, tmp_path / "camera.onnx", overrides, threshold=0.2, input_size=(512, 640))
    assert tensorrt_faults(onnx.load(path)) == []
    frame = np.array(Image.open(shapes / "images/train_0001.png").resize((640, 512)))
    found, expected = (detkit.load(file, overrides)(frame, 0.2) for file in (path, run.checkpoint))
    assert len(expected)
    match_as_sets(*((one.boxes, one.scores, one.labels) for one in (found, expected)))
    assert_the_manual_finds_the_same(path, frame, monkeypatch)

    tiles = [*overrides, "model.input.tiles.size=128"]
    found, expected = (detkit.load(file, tiles)(frame[::4, ::4], 0.2) for file in (path, run.checkpoint))
    assert box_iou(expected.boxes[:1], found.boxes).max() > 0.8


@pytest.mark.slow
@pytest.mark.exhaustive
def test_int8_keeps_the_ap_and_says_so(run, shapes, tmp_path, caplog):
    caplog.set_level(logging.INFO, "detkit")
    path = detkit.export(run.checkpoint, tmp_path / "int8.onnx", input_size=(128, 160), int8=True)
    metrics = detkit.evaluate(path, shapes)
    expected = detkit.evaluate(run.checkpoint, shapes)
    assert f"mask AP from {expected['segm']['AP']:.1f} to {metrics['segm']['AP']:.1f}" in caplog.text
    assert_same_ap(metrics, expected, tolerance=10)  # on four images, by a model of 60 steps

    nodes = onnx.load(path).graph.node
    producers = {name: node.op_type for node in nodes for name in node.output}
    readers = Counter(node.op_type for node in nodes if "DequantizeLinear" in map(producers.get, node.input))
    assert readers["Conv"] > 20 and not readers.keys() & {"RoiAlign", "TopK", "Exp", "Mul", "Sub", "Softmax"}
    with pytest.raises(detkit.DetkitError, match="does not take an int8 file"):
        detkit.load(path, ["inference.runtime=tensorrt"])


def assert_tiles_agree(path, weights, image, data):
    # A tile of 128 has the size that the graph resizes to.
    tiles = ["model.input.tiles.size=128"]
    found = [detkit.load(file, tiles)(np.tile(image, (2, 2, 1)), 0.2) for file in (path, weights)]
    match_as_sets(*((one.boxes, one.scores, one.labels) for one in found))
    assert_same_ap(*(detkit.evaluate(file, data, overrides=tiles) for file in (path, weights)))

    # One of 96 is padded to that size with the mean colour, so PyTorch gets the same padding.
    predictor = detkit.load(weights)
    square = np.full((128, 128, 3), np.round(predictor.model.config.input.mean), np.uint8)
    square[:96, :96] = image[:96, :96]
    expected = predictor(square, 0.1)
    expected = expected[(expected.boxes[:, :2] < 96).all(1)]
    one = detkit.load(path, ["model.input.tiles.size=96"])(image[:96, :96], 0.1)
    match_as_sets((one.boxes, one.scores, one.labels), (expected.boxes.clip(max=96), expected.scores, expected.labels))


def assert_flips_agree(path, weights, image, data):
    """Inside a PyTorch model the masks are fused in another way, so PyTorch is wrapped as a file is."""
    flip = ["inference.flip=true"]
    in_model = detkit.load(weights, flip).detector
    expected = Predictor(Augmented(reference_for(in_model.model, None), in_model.settings), 0.2)(image)
    found = detkit.load(path, flip)(image, 0.2)
    partners = match_as_sets(*((one.boxes, one.scores, one.labels) for one in (found, expected)))
    for mask, due in zip(np.asarray(found.masks), np.asarray(expected.masks)[partners], strict=True):
        assert (mask ^ due).sum() <= 2

    in_file, in_weights = (detkit.evaluate(file, data, overrides=flip)["bbox"]["AP"] for file in (path, weights))
    assert in_file == pytest.approx(in_weights, abs=0.3)


@pytest.mark.slow
def test_the_export_matches_at_any_size_and_its_check_is_no_formality(run, shapes, tmp_path, monkeypatch):
    path = detkit.export(run.checkpoint, tmp_path / "shapes.onnx", threshold=0.2)
    session, predictor = onnxruntime.InferenceSession(path), detkit.load(run.checkpoint)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == predictor.classes
    assert not any(str(folder).encode() in path.read_bytes() for folder in (ROOT, shapes))
    image = np.array(Image.open(shapes / "images/train_0001.png"))
    for pixels in (image, image.transpose(1, 0, 2).copy(), image[20:50], image[:, :128]):  # none needs resizing
        expected, (*found, masks) = predictor(pixels, 0.2), session.run(None, {"image": pixels})
        assert masks.shape == (len(expected.boxes), 28, 28) and (len(masks) or len(pixels) == 30)
        if len(masks):
            match_as_sets(found, (expected.boxes, expected.scores, expected.labels))
    blank = np.zeros((333, 222, 3), np.uint8)
    assert len(predictor(blank, 0.2).boxes) == 0
    assert [len(output) for output in session.run(None, {"image": blank})] == [0] * 4

    metrics = detkit.evaluate(run.checkpoint, shapes)
    for runtime in ("onnxruntime", "openvino"):
        assert_same_ap(detkit.evaluate(path, shapes, overrides=[f"inference.runtime={runtime}"]), metrics)
    assert_the_manual_finds_the_same(path, image, monkeypatch)
    exec(manual_code()[1], {})

    assert_tiles_agree(path, run.checkpoint, image, shapes)
    assert_flips_agree(path, run.checkpoint, image, shapes)

    for layer in (predictor.model.mask_head.predictor, predictor.model.box_head.classifier):
        layer.weight.data.neg_()
        with pytest.raises(detkit.DetkitError, match="differs"):
            verify(read_onnx(path), predictor.model, {"large": np.tile(image, (2, 2, 1)), "one": image})


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_file_rescores_and_has_one_view(run, shapes, tmp_path, caplog):
    overrides = ["model.mask_head.rescore=true"]
    path = detkit.export(run.checkpoint, tmp_path / "rescored.onnx", [*overrides, "inference.flip=true"], threshold=0.1)
    assert "leaves out test-time augmentation" in caplog.text
    image = np.array(Image.open(shapes / "images/train_0001.png"))
    (scores,) = onnxruntime.InferenceSession(path).run(["scores"], {"image": image})
    rescored, plain = (detkit.load(run.checkpoint, given)(image, 0.1).scores for given in (overrides, []))
    assert (np.diff(scores) <= 0).all() and scores.min() > 0.1
    assert scores[0] == pytest.approx(rescored[0], abs=0.01) and scores[0] < plain[0] - 0.01
