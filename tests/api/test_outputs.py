"""No verb changes a file of the user's, and each can be run again into its own output."""

import json
import random
import shutil
import uuid
from pathlib import Path

import pytest
import yaml

import detkit
from detkit.api import convert as convert_module
from detkit.api import predict as predict_module
from detkit.cli.main import main
from detkit.data.shapes import draw_shapes
from detkit.engine.checkpoint.failed_step import write_record
from detkit.engine.checkpoint.run_folder import LAUNCHES, LOCK
from detkit.engine.train_step import TrainStep
from detkit.onnx import exporting, file
from detkit.outputs import LIST, Output
from detkit.results import ExtraFiles
from tests.engine.recipes import TINY
from tests.helpers import random_batch, rows_of, write_image

RECIPE = [*TINY, "train.max_steps=1"]
# The names that some verb uses, beside those that the test sees it write.
NAMES = [
    *("config.yaml", "config.resolved.yaml", "report.html", "held_out.json", "dropped.txt", "val.json"),
    *("resume", "images", "overlays", "resume/step-0000009.safetensors", "failed-step-1.safetensors"),
]
# These are like detkit's own, but in no verb's way.
BYSTANDERS = [
    ".lock",
    ".film.part",
    "downloads/.film.part",
    ".report.html.1.part",
    f"downloads/.config.yaml.{'a' * 32}.part",
]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Without a validation split, so that a run holds one out."""
    folder = tmp_path_factory.mktemp("data")
    draw_shapes(folder, train=5, val=0)
    (folder / "val.json").unlink()
    return folder


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    return detkit.train("quickstart", data, tmp_path_factory.mktemp("trained"), RECIPE)


@pytest.fixture
def run_verb(data, trained, monkeypatch):
    """Runs a verb into a folder, and returns its exit status."""

    # Tracing takes a minute.
    monkeypatch.setattr(exporting, "exported_model", lambda *_, **__: None)
    monkeypatch.setattr(file, "serialised", lambda _: b"a graph")

    def run(verb, out, *more):
        source = ["--config", "quickstart", "--data", data]
        weights = ["--checkpoint", trained.checkpoint]
        commands = {
            "train": ["train", *source, "--out", out, *RECIPE],
            "resume": ["train", "--resume", *source, "--out", out, *RECIPE],
            "eval": ["eval", *weights, "--report", out / "report.html"],
            "check": ["check", data, "--report", out / "report.html"],
            "predict": ["predict", *weights, data / "images", "--out", out, "--threshold", "0"],
            "convert": ["convert", data, "--out", out],
            "preview": ["preview", *source, "--out", out, "--count", "2"],
            "export": ["export", *weights, "--out", out / "model.onnx"],
            "import": ["import", trained.checkpoint, "--out", out / "model.safetensors"],
        }
        return main([*map(str, commands[verb]), *more])

    return run


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in sorted(files)}


def plant(folder, names):
    """Write files of the user's, each with a content that suits its name, and return them."""
    texts = {".yaml": "# mine\ntrain: {seed: 3}\n", ".json": '{"mine": 1}\n', ".jsonl": '{"step": 1, "loss": 2}\n'}
    for name in names:
        path = folder / name
        if path.is_dir() or any(parent.is_file() for parent in path.parents):
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix in (".jpg", ".png"):
            write_image(path)
        else:
            path.write_text(texts.get(path.suffix, "mine\n"))
    return contents(folder)


@pytest.mark.parametrize(
    "verb", ["train", "resume", "eval", "check", "predict", "convert", "preview", "export", "import"]
)
def test_a_verb_changes_no_file_of_the_users_and_runs_again_into_its_own(verb, run_verb, tmp_path, capsys):
    own = tmp_path / "own"
    bystanders = plant(own, BYSTANDERS[:1] if verb == "preview" else BYSTANDERS)
    assert run_verb(verb, own) == 0
    assert bystanders.items() <= contents(own).items()
    written = [name for name in contents(own) if name not in bystanders and "tfevents" not in name and name != LOCK]

    draw = random.Random(verb)
    alone = [[name] for name in written if verb != "resume"]
    mixed = [draw.sample(written, 1) + draw.sample(NAMES + BYSTANDERS, 3) for _ in range(3)]
    for number, names in enumerate(alone + mixed):
        out = tmp_path / str(number)
        theirs = plant(out, names)
        capsys.readouterr()
        status = run_verb(verb, out)
        after = contents(out)
        assert theirs.items() <= after.items(), names
        if status:
            assert str(out) in capsys.readouterr().err, names
            assert after.keys() - theirs.keys() <= {LOCK, LAUNCHES}, names

    again = "resume" if verb == "train" else verb
    assert run_verb(again, own) == 0
    edited = Path(shutil.copytree(own, tmp_path / "edited"))
    for name in written:
        if name == "config.yaml" or name.startswith((".", "resume/")):
            continue
        original = (edited / name).read_bytes()
        (edited / name).write_bytes(original + b"my note")
        before = contents(edited)
        assert run_verb(again, edited) == 1 and contents(edited) == before, name
        (edited / name).write_bytes(original)

    assert not (own / "config.resolved.yaml").exists()
    if verb in ("predict", "export"):  # without the list, nothing shows that the files are detkit's
        (own / LIST).unlink()
        before = contents(own)
        assert run_verb(verb, own) == 1 and contents(own) == before


def test_the_users_config_stays_and_only_its_edits_outrank_what_was_given(data, tmp_path):
    config = tmp_path / "config.yaml"
    text = "# my run\nbase: quickstart\ntrain: {max_steps: 1, clip_norm: 4}  # for now\n"
    config.write_text(text)
    detkit.train(config, data, tmp_path, TINY, resume=True)
    detkit.train(out=tmp_path, overrides=["train.max_steps=2"], resume=True)
    assert config.read_text() == text

    config.write_text(text := text.replace("4", "3"))
    detkit.train(out=tmp_path, resume=True)
    train = yaml.safe_load((tmp_path / "config.resolved.yaml").read_text())["train"]
    assert (train["max_steps"], train["clip_norm"], rows_of(tmp_path)[-1]["step"]) == (2, 3, 2)
    assert config.read_text() == text


@pytest.mark.parametrize("edit", ["2  # longer", "1  # enough"])
def test_a_runs_config_is_the_users_once_it_is_edited(edit, trained, tmp_path):
    folder = Path(shutil.copytree(trained.folder, tmp_path / "run"))
    config = folder / "config.yaml"
    text = config.read_text().replace("max_steps: 1", f"max_steps: {edit}")
    config.write_text(text)
    detkit.train(out=folder, resume=True)
    assert config.read_text() == text and rows_of(folder)[-1]["step"] == int(edit[0])


def test_a_run_that_was_copied_without_its_hidden_files_resumes(trained, tmp_path):
    folder = Path(shutil.copytree(trained.folder, tmp_path / "run", ignore=shutil.ignore_patterns(".*")))
    detkit.train(out=folder, overrides=["train.max_steps=2"], resume=True)
    assert "max_steps: 2" in (folder / "config.yaml").read_text() and rows_of(folder)[-1]["step"] == 2


def test_a_run_that_failed_before_it_saved_any_training_starts_again(run_verb, tmp_path):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(TrainStep, "__call__", lambda *_: 1 / 0)
        run_verb("train", tmp_path)
    assert run_verb("train", tmp_path) == 0 and run_verb("train", tmp_path) == 1


def test_replay_leaves_a_damaged_state_where_it_is(trained, tmp_path):
    folder = Path(shutil.copytree(trained.folder, tmp_path / "run"))
    write_record([(1, random_batch())], folder / "failed-step-1.safetensors")
    before = plant(folder, ["resume/step-0000009.safetensors"])
    assert main(["replay", str(folder / "failed-step-1.safetensors")]) == 0
    assert contents(folder) == before


def test_a_convert_that_was_killed_halfway_is_run_again(data, tmp_path):
    out = tmp_path / "out"
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(convert_module, "write_coco", lambda *_: 1 / 0)
        detkit.convert(data, out)
    (out / "images/train_0005.png").rename(out / f"images/.train_0005.png.{uuid.UUID(int=1).hex}.part")

    detkit.convert(data, out)
    detkit.convert(data, tmp_path / "unbroken")
    assert contents(out) | {LIST: b""} == contents(tmp_path / "unbroken") | {LIST: b""}


def test_a_convert_drops_its_stale_files_and_keeps_another_datasets(shapes, data, tmp_path):
    source = Path(shutil.copytree(shapes, tmp_path / "source"))
    detkit.convert(source, tmp_path / "out")
    with pytest.raises(detkit.DetkitError, match="other inputs"):
        detkit.convert(data, tmp_path / "out")

    for path in source.rglob("val*"):
        path.unlink()
    detkit.convert(source, tmp_path / "out")
    assert not list(tmp_path.glob("out/**/val*")) and len(list(tmp_path.glob("out/images/*"))) == 8


def test_predict_into_its_inputs_refuses_the_users_overlay_and_survives_a_kill(trained, tmp_path):
    def predict(**options):
        return predict_module.predict(trained.checkpoint, [tmp_path], tmp_path, threshold=0, **options)

    theirs = plant(tmp_path, ["a.jpg", "overlays/a.jpg"])
    with pytest.raises(detkit.DetkitError, match=r"overlays.a\.jpg"):
        predict()
    assert contents(tmp_path) == theirs

    (tmp_path / "overlays/a.jpg").unlink()
    predict()
    (tmp_path / "predictions.json").unlink()  # it is written last
    assert predict().files == ["a.jpg"]
    predict(extras=ExtraFiles(overlays=False))
    assert list(contents(tmp_path)) == [LIST, "a.jpg", "predictions.json"]


def test_the_list_survives_a_cut_row_leads_nowhere_else_and_has_a_version(tmp_path):
    folder = tmp_path / "out"
    Output(folder, "job").write_text(folder / "a", "ours")
    row = (folder / LIST).read_text()
    (folder / LIST).write_text(row + row.replace('"a"', '"../a"') + row[:30])
    Output(folder, "job").write_text(folder / "b", "ours")
    assert Output(folder, "job").listed() == [folder / "a", folder / "b"]

    (folder / LIST).write_text(json.dumps({"format_version": 2}))
    with pytest.raises(detkit.DetkitError, match="upgrade detkit"):
        Output(folder, "job")


def test_a_link_and_a_file_that_appears_during_the_work_are_kept(tmp_path):
    output = Output(tmp_path, "job")
    (tmp_path / "link").symlink_to("gone")
    with pytest.raises(detkit.DetkitError, match="overwrite"):
        output.claim([tmp_path / "link"])

    with pytest.raises(detkit.DetkitError, match="overwrite"), output.atomic_write(tmp_path / "a") as temporary:
        temporary.write_text("ours")
        (tmp_path / "a").write_text("mine")
    assert contents(tmp_path) == {"a": b"mine"}
