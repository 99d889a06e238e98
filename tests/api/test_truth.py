"""`eval` and `compare` know a run's images by their content, and so do the runs of config format 1."""

import json
import shutil
import signal
from pathlib import Path

import pytest
import yaml

import detkit
from detkit.api.evaluate import model_and_truth
from detkit.config.migration import KEPT_BY_FORMAT_1_RUNS
from detkit.engine.checkpoint import state_file
from detkit.engine.train_step import TrainStep
from detkit.weights.file import METADATA_KEY, STATE_KEY, read_safetensors, write_safetensors
from tests.data.leaky import names, pictures, write_every_leak, write_split
from tests.engine.recipes import TINY, signal_in

BOXES = [text for text in TINY if "mask_head" not in text]
QUICK = [*BOXES, "model.mask_head=null", "train.max_steps=2", "data.val_fraction=0.25"]
FIRST_RULES = ["data.split_version=1", "data.allow_leaks=true"]
HELD_OUT_BY_FORMAT_1 = {"2.bmp", "3.bmp", "9.bmp", "11.bmp", "copy1.ppm", "copy2.ppm"}  # it parts 1, 3 and their copies


def scored(weights, data, *overrides, split="val"):
    return names(model_and_truth(weights, data, None, overrides, split)[2])


def held_out(folder):
    return {Path(row["file_name"]).name for row in json.loads((folder / "held_out.json").read_text())["images"]}


@pytest.fixture(scope="module")
def moved(tmp_path_factory):
    """Two runs on the same two datasets in either order, after which the datasets have moved."""
    root = tmp_path_factory.mktemp("moved")
    data = [write_split(root / "old" / str(start), "train", pictures(range(start, start + 8))) for start in (0, 8)]
    write_split(data[0], "test", pictures([3], "{}.jpg"))
    detkit.train("quickstart", data, root / "run", QUICK)
    detkit.train("quickstart", data[::-1], root / "other", QUICK)
    (root / "old").rename(root / "new")
    return root


def test_the_report_names_what_was_left_out(moved):
    page = (moved / "run/report.html").read_text()
    assert "Copies left out of training" in page and "3.bmp" in page


def test_the_held_out_images_are_found_by_the_weights_alone(moved, tmp_path):
    weights = shutil.copy(moved / "run/best.safetensors", tmp_path)
    held = held_out(moved / "run")
    assert len(held) == 4 and scored(weights, [moved / "new/8", moved / "new/0"]) == held

    grown = write_split(tmp_path / "grown", "train", pictures(range(30)))
    assert scored(weights, grown) == scored(weights, grown / "train.json") == held
    assert scored(weights, grown, split="train") == set(pictures(range(30))) - held


def test_learnt_images_and_their_copies_are_not_scored(moved, tmp_path, caplog):
    weights = moved / "run/best.safetensors"
    first, second = sorted(set(range(4, 16)) - {int(Path(name).stem) for name in held_out(moved / "run")})[:2]
    learnt = pictures([first]) | {name: image.resize((96, 72)) for name, image in pictures([second], "{}.jpg").items()}
    assert scored(weights, write_split(tmp_path, "val", learnt | pictures([50]))) == {"50.bmp"}
    assert "[image_already_learnt, 2]" in caplog.text

    write_split(tmp_path, "val", learnt)
    with pytest.raises(detkit.DetkitError, match=r"(?s)learnt from every image.*data.allow_leaks=true"):
        scored(weights, tmp_path)
    assert scored(weights, tmp_path, "data.allow_leaks=true") == set(learnt)
    assert len(scored(weights, write_split(tmp_path / "unseen", "train", pictures(range(60, 68))))) == 8


def test_compare_takes_the_same_images_in_any_order(moved):
    runs = [moved / "run", moved / "other"]
    assert detkit.compare(runs, [moved / "new/8", moved / "new/0"])["images"] == 4
    (moved / "old").symlink_to(moved / "new")
    assert detkit.compare(runs)["images"] == 4


@pytest.mark.parametrize("has_val", [True, False])
def test_a_moved_dataset_is_read_as_the_run_read_it_and_no_other_is(has_val, tmp_path):
    def write(folder, split, seeds, box_format="xyxy"):
        file = write_split(tmp_path / folder, split, pictures(seeds)) / f"{split}.json"
        document = json.loads(file.read_text())
        for row in document["annotations"]:
            x, y, width, height = row["bbox"]
            row["iscrowd"] = int(row["image_id"] % 2 == 0)
            row["bbox"] = [x, y, x + width, y + height] if box_format == "xyxy" else row["bbox"]
        file.write_text(json.dumps(document))
        return tmp_path / folder

    def objects(data, *overrides, split="val"):
        return model_and_truth(weights, data, None, overrides, split)[2].objects

    write("data", "test", [30, 31])
    if has_val:
        write("data", "val", range(20, 24))
    data = write("data", "train", range(8))
    run = detkit.train("quickstart", data, "run", [*QUICK, "data.box_format=xyxy", "data.crowds=learn"])
    weights = run.checkpoint
    before = {split: objects(data, split=split) for split in ("train", "val", "test")}
    detkit.convert(data, "converted", overrides=["data.box_format=xyxy"])

    weights, data = shutil.copy(weights, tmp_path), data.rename(tmp_path / "moved")
    for split, expected in before.items():
        after = objects(data, split=split)
        assert after.boxes.tolist() == expected.boxes.tolist() and not after.crowd.any()
    assert objects(data, "data.crowds=ignore", split="test").crowd.any()
    assert objects("converted").boxes == pytest.approx(before["val"].boxes, abs=0.01)
    assert objects(write("other", "val", range(40, 44), "xywh")).crowd.sum() == 2


def as_format_1(folder):
    """Take out of a run's files what that format lacks."""

    def downgraded(config):
        data = {key: value for key, value in config["data"].items() if f"data.{key}" not in KEPT_BY_FORMAT_1_RUNS}
        return config | {"version": 1, "data": data}

    config = downgraded(yaml.safe_load((folder / "config.yaml").read_text()))
    (folder / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    (folder / ".detkit-outputs.jsonl").unlink()
    for path in folder.rglob("*.safetensors"):
        tensors, metadata = read_safetensors(path)
        key = STATE_KEY if STATE_KEY in metadata else METADATA_KEY
        header = json.dumps(json.loads(metadata[key]) | {"config": config, "seen": {}})
        write_safetensors(tensors, {key: header, "checksum": state_file._checksum(tensors, header)}, path)


def test_a_run_of_format_1_resumes_on_its_images_and_is_scored_on_them_after_a_move(tmp_path, monkeypatch, caplog):
    data, folder = write_every_leak(tmp_path / "data"), tmp_path / "run"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        signal_in(patch, TrainStep, 1, signal.SIGINT)
        detkit.train("quickstart", data, folder, [*QUICK, *FIRST_RULES])
    as_format_1(folder)
    caplog.set_level("INFO", "detkit")
    detkit.train(out=folder, resume=True)
    assert held_out(folder) == HELD_OUT_BY_FORMAT_1
    assert "18 training images" in caplog.text and " split; " not in caplog.text

    as_format_1(folder)
    data = data.rename(tmp_path / "renamed")
    alone = shutil.copy(folder / "best.safetensors", tmp_path)
    assert scored(folder / "best.safetensors", data) == scored(alone, data / "train.json") == HELD_OUT_BY_FORMAT_1
    more = write_split(tmp_path / "more", "train", pictures(range(60, 80)))
    assert scored(folder / "best.safetensors", [more, data]) == HELD_OUT_BY_FORMAT_1
    assert len(scored(alone, more)) == 20 and "do not record their images" in caplog.text
