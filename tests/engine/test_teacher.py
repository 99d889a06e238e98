import json
import shutil
import signal
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

import detkit
from detkit.data.shapes import draw_shapes
from detkit.engine.train_step import TrainStep
from detkit.errors import DetkitError, Stopped
from detkit.files import atomic_write
from detkit.inference.video import VideoWriter
from detkit.weights.file import read_checkpoint, write_checkpoint
from tests.engine.recipes import TINY, assert_same_run, signal_in
from tests.helpers import rows_of, write_image


def write_video(path, frames):
    writer = VideoWriter(path, Fraction(5), atomic_write)
    for number, frame in enumerate(frames):
        writer.add(number, frame)
    writer.close()


@pytest.fixture(scope="module")
def unlabelled(shapes, tmp_path_factory):
    """Three new images and a new video; and a labelled image, a copy of a scored one, and a video that shows one."""
    folder, drawn = tmp_path_factory.mktemp("unlabelled"), tmp_path_factory.mktemp("drawn")
    draw_shapes(drawn, train=13, val=1)
    *photos, scene, other_scene = sorted(drawn.glob("images/train_*"))[8:]
    for number, photo in enumerate(photos):
        shutil.copy(photo, folder / f"new-{number}{photo.suffix}")
    write_video(folder / "new.mp4", [np.roll(Image.open(scene), shift, 1) for shift in range(7)])

    shutil.copy(min(shapes.glob("images/train_*")), folder)
    scored, also_scored, *_ = (Image.open(path) for path in sorted(shapes.glob("images/val_*")))
    scored.transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(folder / "mirrored.jpg", quality=95)
    other = np.asarray(Image.open(other_scene).resize(also_scored.size))
    write_video(folder / "leak.mp4", [other, other, np.asarray(also_scored), other])
    return folder


def taught(run, unlabelled):
    return [*TINY, "train.max_steps=4", f"train.teacher={run.checkpoint}", f"data.unlabelled={unlabelled}"]


@pytest.fixture(scope="module")
def student(run, shapes, unlabelled, tmp_path_factory):
    return detkit.train("quickstart", shapes, tmp_path_factory.mktemp("student"), taught(run, unlabelled))


def test_only_new_images_are_labelled_and_the_unsure_objects_are_ignored(student, run):
    labels = json.loads((student.folder / "teacher-labels.json").read_text())
    stems = sorted(image["file_name"].rpartition("/")[2].partition(".")[0] for image in labels["images"])
    assert stems == ["new-0", "new-1", "new-2", "new_000000", "new_000005"]

    threshold = read_checkpoint(run.checkpoint).threshold
    assert {(row["model_confidence"] > threshold, "iscrowd" in row) for row in labels["annotations"]} == {
        (True, False),
        (False, True),
    }
    assert rows_of(student.folder)[0]["loss_teacher"] > 0
    assert str(run.checkpoint.parent).encode() not in student.checkpoint.read_bytes()


def test_it_resumes_exactly(student, run, shapes, unlabelled, tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("student")
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        signal_in(patch, TrainStep, 2, signal.SIGTERM)
        detkit.train("quickstart", shapes, folder, taught(run, unlabelled))
    detkit.train(out=folder, resume=True)
    assert_same_run(folder, student.folder)


def test_a_student_learns_sooner_than_a_model_alone(run, shapes, tmp_path):
    settings = ["train.max_steps=12", "train.batch_size=2", "train.eval_every=100", "train.seed=1", "device=cpu"]
    alone = detkit.train("quickstart", shapes, tmp_path / "alone", settings)
    helped = detkit.train("quickstart", shapes, tmp_path / "helped", [*settings, f"train.teacher={run.checkpoint}"])
    assert helped.metrics["bbox"]["AP50"] > alone.metrics["bbox"]["AP50"] + 5


def test_what_the_teacher_has_learnt_is_not_scored(run, shapes, tmp_path):
    settings = [*TINY, f"train.teacher={run.checkpoint}", f"data.val={shapes / 'train.json'}"]
    with pytest.raises(DetkitError, match="have learnt from every image"):
        detkit.train("quickstart", shapes / "val.json", tmp_path, settings)


def test_bad_input_is_refused_before_any_training(run, shapes, unlabelled, tmp_path):
    weights = read_checkpoint(run.checkpoint)
    others = tuple(category._replace(name=f"bird {category.id}") for category in weights.classes)
    write_checkpoint(replace(weights, classes=others), tmp_path / "birds.safetensors")
    (tmp_path / "empty").mkdir()
    write_image(tmp_path / "damaged/good.png")
    (tmp_path / "damaged/bad.jpg").write_bytes(b"no image")

    for setting, message in [
        (f"data.unlabelled={tmp_path / 'empty'}", "no images in this folder"),
        (f"data.unlabelled={tmp_path / 'damaged'}", "bad.jpg"),
        (f"data.unlabelled={shapes / 'images'}", "in the dataset already"),
        (f"train.teacher={tmp_path / 'birds.safetensors'}", "the teacher's classes .bird 1"),
        ("train.teacher=null", "need a teacher"),
    ]:
        settings = {"train.teacher": run.checkpoint, "data.unlabelled": unlabelled} | dict([setting.split("=")])
        with pytest.raises(DetkitError, match=message):
            detkit.train("quickstart", shapes, tmp_path / "run", [*TINY, *(f"{k}={v}" for k, v in settings.items())])
        assert not (tmp_path / "run").exists()
