"""Full disks, a read-only home, and paths that are not UTF-8."""

import json
import os
import shutil
import sys
import tempfile
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
from PIL import Image

import detkit
from detkit.cache import cache_path
from detkit.cli.main import main
from detkit.config.resolver import load_config
from detkit.data import shapes as shapes_module
from detkit.engine.writers import LogEntry, build_writers, read_rows
from detkit.sharing import expanded_path
from tests.engine.recipes import FEW_DETECTIONS
from tests.helpers import write_dataset, write_image

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits and file names")
LATIN = os.fsdecode(b"caf\xe9")


@contextmanager
def files_of_at_most(size):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture
def read_only_home(tmp_path, monkeypatch):
    """A file, so that not even root can write into it. Returns the folder for temporary files."""
    (tmp_path / "home").touch()
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("DETKIT_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.setattr(shapes_module, "draw_shapes", partial(shapes_module.draw_shapes, train=3, val=2))
    return tmp_path / "temporary"


def test_the_other_logs_go_on_when_tensorboards_cannot(tmp_path, caplog):
    noise = np.random.default_rng(0).integers(0, 256, (300, 300, 3), dtype=np.uint8)
    with files_of_at_most(20_000):
        for writer in build_writers(tmp_path, 0, load_config("quickstart")):
            for step in (1, 2, 3):
                writer.write(LogEntry(step, {"loss": 1.0}, pictures={"noise": noise}))
            writer.close(is_finished=True)
    assert [row["step"] for row in read_rows(tmp_path / "metrics.jsonl")] == [1, 2, 3]
    (warning,) = caplog.messages
    assert "without its tensorboard log (a file is larger than the system allows)" in warning
    assert f"where: {tmp_path}/events.out.tfevents" in warning and "write to another disk" in warning


def test_a_full_disk_names_the_file(shapes, tmp_path):
    with files_of_at_most(20_000), pytest.raises(detkit.DetkitError, match="larger than the system allows") as raised:
        detkit.convert(shapes, tmp_path / "out")
    assert raised.value.where == str(tmp_path / "out/images/train_0001.png")


@pytest.mark.parametrize("verb", ["train", "convert", "preview", "check"])
def test_a_file_in_the_way_is_explained(verb, shapes, tmp_path, capsys):
    (tmp_path / "file").touch()
    out = str(tmp_path / "file/out")
    arguments = {"convert": [str(shapes), "--out", out], "check": [str(shapes), "--report", f"{out}.html"]}
    assert main([verb, *arguments.get(verb, ["--config", "quickstart", "--data", str(shapes), "--out", out])]) == 1
    message = capsys.readouterr().err
    assert f"where: {tmp_path / 'file'}" in message and "fix: " in message and "Errno" not in message


def test_a_read_only_home_stops_neither_shapes_nor_archives(read_only_home, tmp_path, caplog):
    archive = shutil.make_archive(tmp_path / "pets", "zip", write_dataset(tmp_path / "source"))
    assert detkit.check("builtin:shapes")["images"] == 5
    assert detkit.check(archive)["objects"] == 3

    (substitute,) = read_only_home.iterdir()
    assert {"shapes-1", "archives", "images", "copies"} == {path.name for path in substitute.iterdir()}
    assert sum("DETKIT_CACHE" in message for message in caplog.messages) == 1


def test_a_read_only_cache_is_still_read(read_only_home, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    write_dataset(tmp_path / "detkit/kept")
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert cache_path("kept") == tmp_path / "detkit/kept"
    assert cache_path("new").is_relative_to(read_only_home)


@pytest.mark.parametrize("cause", ["chosen", "not ours"])
def test_a_cache_that_cannot_be_replaced_is_named(cause, read_only_home, tmp_path, monkeypatch):
    if cause == "chosen":
        monkeypatch.setenv("DETKIT_CACHE", str(tmp_path / "home/cache"))
    else:
        (read_only_home / f"detkit-{os.getuid()}").symlink_to(tmp_path)
    with pytest.raises(detkit.DetkitError, match="cache cannot be used") as raised:
        detkit.check("builtin:shapes")
    assert raised.value.where.startswith(str(tmp_path / "home")) and "DETKIT_CACHE" in raised.value.fix


def test_every_verb_takes_paths_that_are_not_utf8(shapes, tmp_path, capfd):
    top = tmp_path / LATIN
    data = shutil.copytree(shapes, top / "data")
    (data / "val.json").unlink()
    (data / "images/train_0001.png").rename(data / f"images/{LATIN}.png")
    labels = data / "train.json"
    labels.write_text(labels.read_text().replace('"train_0001.png"', json.dumps(f"{LATIN}.png")))
    run = top / "run"
    best = run / "best.safetensors"
    short = ["train.batch_size=2", "device=cpu", FEW_DETECTIONS]

    for arguments in [
        ["check", data, "--report", top / "check.html"],
        ["convert", data, "--out", top / "converted"],
        ["check", top / "converted"],
        ["train", "--config", "quickstart", "--data", data, "--out", run, "train.max_steps=1", *short],
        ["train", "--resume", "--out", run, "train.max_steps=2"],
        ["eval", "--checkpoint", best, "--report", top / "eval.html"],
        ["predict", "--checkpoint", best, data / f"images/{LATIN}.png", "--out", top / "found", "--threshold", "0"],
        ["preview", "--config", "quickstart", "--data", data, "--out", top / "preview", f"model.weights={best}"],
    ]:
        assert main([str(argument) for argument in arguments]) == 0, capfd.readouterr().err

    assert load_config(run / "config.yaml").data.train == (str(data),)
    assert json.loads((top / "found/predictions.json").read_bytes())[0]["file_name"] == f"{LATIN}.png"
    held_out = json.loads((run / "held_out.json").read_bytes())["images"]
    assert all((run / expanded_path(row["file_name"])).is_file() for row in held_out)
    assert "caf\\udce9" in (run / "report.html").read_text("utf-8")


def test_scored_images_and_class_folders_may_have_such_names(tmp_path):
    (tmp_path / f"data/masks/{LATIN}").mkdir(parents=True)
    for number in range(4):
        write_image(tmp_path / f"data/images/{LATIN}{number}.jpg", number)
        mask = Image.new("L", (64, 48))
        mask.paste(255, (5, 5, 30, 30))
        mask.save(tmp_path / f"data/masks/{LATIN}/{LATIN}{number}.png")

    overrides = ["train.max_steps=1", "train.batch_size=2", "data.val_fraction=0.5", "device=cpu", FEW_DETECTIONS]
    run = detkit.train("quickstart", tmp_path / "data", overrides=overrides)
    assert json.loads((run.folder / "metrics.json").read_bytes())["segm"]["per_class"][LATIN]["objects"] == 2
    assert detkit.load(run.checkpoint).classes == [LATIN]
