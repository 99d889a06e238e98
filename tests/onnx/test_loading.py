"""`load`, `predict` and `eval` on ONNX files. A graph of a few nodes stands in for a traced one."""

import json
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest

import detkit
from detkit.cli.main import main
from detkit.config.augment import AugmentConfig
from detkit.config.model import InputConfig
from detkit.config.resolver import load_config
from detkit.data.shapes import draw_shapes
from detkit.onnx.backend import OpenVino, TensorRt
from detkit.onnx.file import read_onnx, serialised, without_paths

# As the first format was released: the threshold is a node, and the metadata has no config.
# It finds the whole image with a score of 0.9, and its top left quarter with 0.3.
RELEASED = """
<ir_version: 10, opset_import: ["": 18], producer_name: "detkit">
detkit (uint8[height, width, 3] image)
    => (float[objects, 4] boxes, float[objects] scores, int64[objects] labels, float[objects, 2, 2] masks)
<float[2] all_scores = {0.9, 0.3}, int64[2] all_labels = {1, 0}, int64[4] sides = {1, 0, 1, 0},
 float[2, 4] shares = {0, 0, 1, 1, 0, 0, 0.5, 0.5}, float[2, 2, 2] all_masks = {1, 1, 1, 1, 1, 1, 1, 1},
 int64 first = {0}>
{
    threshold_node = Constant<value = float {0.5}>()
    size = Shape(image)
    corners = Gather(size, sides)
    limits = Cast<to = 1>(corners)
    all_boxes = Mul(shares, limits)
    passes = Greater(all_scores, threshold_node)
    positions = NonZero(passes)
    rows = Gather(positions, first)
    boxes = Gather(all_boxes, rows)
    scores = Gather(all_scores, rows)
    labels = Gather(all_labels, rows)
    masks = Gather(all_masks, rows)
}
""".replace("threshold_node", '"preprocessing/threshold"')
IMAGE = np.zeros((40, 60, 3), np.uint8)


def write_released(path, change=lambda model: None, **metadata):
    model = onnx.parser.parse_model(RELEASED)
    change(model)
    values = {
        "format_version": 1,
        "classes": ["circle", "triangle"],
        "category_ids": [7, "b"],
        "keypoints": [],
        "threshold": 0.5,
        "input": InputConfig().model_dump(mode="json"),
    }
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in (values | metadata).items()})
    path.write_bytes(model.SerializeToString())
    return path


@pytest.fixture(params=["released", "today's"])
def file(request, tmp_path):
    path = write_released(tmp_path / "Model.ONNX")
    if request.param == "today's":
        path.write_bytes(serialised(read_onnx(path)))
    return path


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_a_file_predicts_at_its_own_threshold_and_at_any_other(file, runtime):
    predictor = detkit.load(file, [f"inference.runtime={runtime}"])
    found = predictor(IMAGE)
    assert predictor.classes == ["circle", "triangle"] and predictor.threshold == 0.5
    assert found.names == ["triangle"] and found.boxes.tolist() == [[0, 0, 60, 40]]
    assert np.asarray(found.masks)[0, 10:30, 10:50].all() and found.plot().size[0] >= 60

    low, tall = predictor([IMAGE, IMAGE.transpose(1, 0, 2)], 0.1)
    assert low.boxes[1].tolist() == [0, 0, 30, 20] and tall.boxes[1].tolist() == [0, 0, 20, 30]
    assert len(predictor(IMAGE, 0.95)) == 0 and np.asarray(predictor(IMAGE, 0.95).masks).shape == (0, 40, 60)
    assert "all_masks" not in repr(predictor)  # a notebook would print every weight
    assert len(pickle.loads(pickle.dumps(predictor))(IMAGE)) == 1
    assert len(detkit.load(file, ["model.box_head.score_threshold=0.2"])(IMAGE)) == 2


def test_predict_writes_the_files_category_ids(file, shapes, tmp_path):
    arguments = ["--checkpoint", file, shapes / "images/val_0001.png", "--out", tmp_path / "found", "--csv", "--coco"]
    assert main(["predict", *map(str, arguments), "--threshold", "0.2"]) == 0
    rows = json.loads((tmp_path / "found/predictions.json").read_text())
    assert [(row["category_id"], row["bbox"]) for row in rows] == [("b", [0, 0, 160, 128]), (7, [0, 0, 80, 64])]


def test_eval_scores_under_the_files_threshold_and_only_what_the_run_held_out(tmp_path, caplog):
    folder = tmp_path / "data"
    draw_shapes(folder, train=20, val=1)
    (folder / "val.json").unlink()
    labels = json.loads((folder / "train.json").read_text())
    circle = next(row["id"] for row in labels["categories"] if row["name"] == "circle")
    quarter = {"category_id": circle, "bbox": [0, 0, 80, 64], "area": 5120, "iscrowd": 0}
    labels["annotations"] = [quarter | {"id": row["id"], "image_id": row["id"]} for row in labels["images"]]
    (folder / "train.json").write_text(json.dumps(labels))

    path = write_released(tmp_path / "model.onnx")
    trained_on = load_config("quickstart", ["data.val_fraction=0.25", "data.group_related=false"], folder).data
    path.write_bytes(serialised(replace(read_onnx(path), data=without_paths(trained_on))))
    assert str(folder).encode() not in path.read_bytes()

    caplog.set_level("INFO", "detkit")
    assert detkit.evaluate(path, folder, report=tmp_path / "report.html")["bbox"]["AP"] == pytest.approx(100)
    assert "scoring 5 images" in caplog.text and (tmp_path / "report.html").is_file()
    detkit.evaluate(path, folder / "train.json")
    assert "scoring 20 images" in caplog.text
    with pytest.raises(detkit.DetkitError, match="give --data"):
        detkit.evaluate(path)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.box_head.max_detections=5", "model.box_head.max_detections cannot be changed"),
        ("model.input.short_side=320", "model.input.short_side cannot be changed"),
        ("model.input.tiles.size=1024", "(?s)shrink a tile of 1024 pixels to 800.*tiles.size=800, or export"),
        ("model.mask_head.rescore=true", "rescore cannot be changed"),
        ("inference.flip=true", "(?s)does not say whether.*augment.flip=0.5"),
        ("inference.scales=[1, 2]", "its graph resizes each image"),
        ("inference.precision=fp16", "--half"),
        ("inference.runtime=tensorrt", "with --input-size"),
        ("inference.runtime=open-vino", "openvino"),
        ("device=cuda", "CPU only"),
    ],
)
def test_a_setting_that_the_file_cannot_follow_is_refused(file, override, message):
    with pytest.raises(detkit.DetkitError, match=message):
        detkit.load(file, [override])


def test_a_flip_follows_what_the_file_says_of_its_training(file):
    flip = ["inference.flip=true"]
    found = detkit.load(file, [*flip, "augment.flip=0.5"])(IMAGE, 0.1)
    assert found.boxes.tolist() == [[0, 0, 60, 40], [0, 0, 30, 20], [30, 0, 60, 20]]
    assert found.scores == pytest.approx([0.9, 0.15, 0.15]) and found.names == ["triangle", "circle", "circle"]
    assert np.array_equal(found.masks[2].to_array(found.size), found.masks[1].to_array(found.size)[:, ::-1])

    file.write_bytes(serialised(replace(read_onnx(file), augment=AugmentConfig(swap_classes=[("circle", "triangle")]))))
    assert detkit.load(file)(IMAGE, 0.1).scores == pytest.approx([0.9, 0.3])
    assert detkit.load(file, flip)(IMAGE, 0.4).counts == {"triangle": 1, "circle": 1}

    file.write_bytes(serialised(replace(read_onnx(file), augment=AugmentConfig(flip=0))))
    with pytest.raises(detkit.DetkitError, match="trained without flips"):
        detkit.load(file, flip)


def test_a_file_that_was_exported_with_tiles_has_views_at_any_scale_in_each_tile(tmp_path):
    path = write_released(tmp_path / "model.onnx", input=InputConfig(tiles={"size": 64}).model_dump(mode="json"))
    predictor = detkit.load(path, ["inference.scales=[1, 2]", "inference.flip=true", "augment.flip=0.5"])
    found = predictor(np.zeros((64, 100, 3), np.uint8), 0.1)
    assert found.named("triangle").boxes.tolist() == [[0, 0, 100, 64]]
    assert found.named("circle").scores == pytest.approx(0.15) and [0, 0, 32, 32] in found.boxes.tolist()


def test_a_tile_is_padded_to_the_size_that_the_graph_resizes_to(tmp_path):
    path = write_released(tmp_path / "model.onnx", input=InputConfig(short_side=96).model_dump(mode="json"))
    found = detkit.load(path, ["model.input.tiles.size=64"])(IMAGE, 0.1)
    assert found.boxes.tolist() == [[0, 0, 60, 40], [0, 0, 48, 40]]
    assert np.asarray(found.masks)[0, -1, -1]  # the grid lies on the whole box, not on the part in the image


def test_detections_of_other_classes_are_not_called_none(tmp_path, shapes, caplog):
    path = write_released(tmp_path / "model.onnx", classes=["circle", "cat"])
    for threshold, message in ((0.5, "classes that the labels lack"), (0.95, "so AP is 0\n")):
        caplog.clear()
        metrics = detkit.evaluate(path, shapes, overrides=[f"model.box_head.score_threshold={threshold}"])
        assert metrics["bbox"]["AP"] == 0 and message in caplog.text


def test_a_setting_outside_the_graph_is_followed(file):
    deep = np.full((40, 60, 3), 4000, np.uint16)
    assert detkit.load(file, ["model.input.white_level=4000"], device="cpu").pixels(deep).min() == 255


def test_a_damaged_or_foreign_file_is_refused_with_its_cause(tmp_path):
    path = tmp_path / "model.onnx"
    whole = write_released(path).read_bytes()
    foreign = onnx.parser.parse_model(RELEASED).SerializeToString()
    for content, message in [
        (whole[:200], "cut short"),
        (b"<html>", "not a whole"),
        (b"", "lacks"),
        (foreign, "lacks"),
    ]:
        path.write_bytes(content)
        with pytest.raises(detkit.DetkitError, match=message):
            detkit.load(path)

    for arguments, message in [
        ({"format_version": 3}, "upgrade detkit"),
        ({"category_ids": [1]}, "metadata is damaged"),
        ({"change": lambda model: model.graph.node.pop(0)}, "rewritten"),
        ({"change": lambda model: model.graph.node.pop(1)}, "onnxruntime cannot load"),
    ]:
        with pytest.raises(detkit.DetkitError, match=message):
            detkit.load(write_released(path, **arguments))


def test_openvino_refuses_a_file_whose_antialiasing_it_would_ignore(tmp_path):
    def add_resize(model):
        model.graph.node.append(onnx.helper.make_node("Resize", ["all_masks", "", "", "size"], ["big"], antialias=1))

    with pytest.raises(detkit.DetkitError, match="export the weights again"):
        detkit.load(write_released(tmp_path / "model.onnx", add_resize), ["inference.runtime=openvino"])


def test_a_missing_runtime_is_named(file, monkeypatch):
    for runtime in (OpenVino, TensorRt):
        monkeypatch.setitem(sys.modules, runtime.NAME.lower(), None)
        with pytest.raises(detkit.DetkitError, match=f"pip install {runtime.NAME.lower()}"):
            runtime(read_onnx(file).graph)


def test_verbs_that_need_weights_say_so(file, shapes, tmp_path):
    for call in (
        lambda: detkit.audit(file, shapes, tmp_path / "audit"),
        lambda: detkit.export(file, tmp_path / "again.onnx"),
        lambda: detkit.train("quickstart", shapes, tmp_path / "run", [f"model.weights={file}"]),
    ):
        with pytest.raises(detkit.DetkitError, match="serves only for"):
            call()


def test_the_runtimes_usage_reports_are_off_unless_the_user_says_otherwise():
    code = "import os, detkit.onnx; print(os.environ['ORT_DISABLE_TELEMETRY'], os.environ['OPENVINO_TELEMETRY_OPTOUT'])"
    command = ["env", "-u", "ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT=0", sys.executable, "-c", code]
    assert subprocess.check_output(command, text=True).split() == ["1", "0"]
