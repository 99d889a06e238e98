"""No secret of a URL reaches a file or a message, and no file that people share names the user or their folders."""

import base64
import json
import logging
import shutil
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import detkit
from detkit.cli.main import main
from detkit.config.resolver import load_config
from detkit.config.validation import all_keys
from detkit.data.shapes import draw_shapes
from detkit.engine.train_step import TrainStep
from detkit.engine.writers import build_writers
from detkit.errors import without_secrets
from detkit.sharing import LOCATION_KEYS, expanded, portable, recalled, shareable, shareable_names, shareable_text
from detkit.weights.file import METADATA_KEY, read_checkpoint, read_safetensors, write_safetensors
from detkit.weights.sources import locate
from tests.engine.recipes import TINY

NAME = "alice_liddell"
SECRET = "s3cr3t"
LOGIN = f"{SECRET}_user:{SECRET}%2Fword"
PARTS = "allow_imports=tests.test_sharing"
SMALL = [
    *(text for text in TINY if "_head" not in text),
    "model.box_head={samples: 16, max_detections: 5}",
    "model.mask_head=null",
]


class Head(torch.nn.Sequential):
    def __init__(self, channels: int, size: int, url: str, table: str):
        super().__init__(torch.nn.Conv2d(channels, 8, size), torch.nn.Flatten())


class Handler(BaseHTTPRequestHandler):
    """Serves the server's `folder` to those who have the login and the token."""

    def do_GET(self):
        name, _, query = self.path[1:].partition("?")
        file = self.server.folder / name
        login = base64.b64encode(f"{SECRET}_user:{SECRET}/word".encode()).decode()
        has_login = self.headers["Authorization"] == f"Basic {login}"
        self.server.logins.append(has_login)
        if name == "moved":
            self.answer(302, location=f"/missing?signature={SECRET}")
        elif not file.is_file():
            self.answer(404)
        elif has_login and query == f"token={SECRET}":
            self.answer(200, file.read_bytes())
        else:
            self.answer(403)

    def answer(self, status, body=b"", location=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Location", location)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.logins = tmp_path_factory.mktemp("served"), []
        server.url = lambda name: f"http://{LOGIN}@127.0.0.1:{server.server_port}/{name}?token={SECRET}#{SECRET}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def home(tmp_path, monkeypatch):
    folder = tmp_path / NAME
    (folder / "project").mkdir(parents=True)
    for variable, value in {"HOME": folder, "USERPROFILE": folder, "LOGNAME": NAME, "USER": NAME}.items():
        monkeypatch.setenv(variable, str(value))
    monkeypatch.setenv("DETKIT_CACHE", str(folder / "cache"))
    monkeypatch.chdir(folder / "project")
    return folder


def run_command(*words):
    assert main([str(word) for word in words]) == 0


def files_with(folder, *texts):
    files = [file for file in folder.rglob("*") if file.is_file()]
    contents = {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
    return [name for name, content in contents.items() if any(t in name or t.encode() in content for t in texts)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://me:pw@host:80/w.pth?key#sha256=ab12", "https://***@host:80/w.pth?***#sha256=ab12"),
        ("(s3://key@bucket/w.pth#part), and more", "(s3://***@bucket/w.pth#***), and more"),
        ("https://me:p/w@host/w?to=a@b&key=1", "https://***@host/w?***"),
        ("https://host:80?to=a@b&key=1", "https://host:80?***"),
        ("/work/https:/me:pw@host/data.zip?key", "/work/https:/***@host/data.zip?***"),
        ("'ftp://host/my model.pth?key=1'", "'ftp://host/my model.pth?***'"),
        ("/work/example.com/w.pth?key=1", "/work/example.com/w.pth?***"),
        ("cats/a.jpg?w=640 and /data/local-files/?d=b.jpg", None),
        ("https://host/repo@v1/w.pth#sha256=ab12; did you mean 'a#b'?", None),
    ],
)
def test_a_text_loses_only_the_secrets_of_its_urls(text, expected):
    assert without_secrets(text) == (expected or text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("TOP/my cats/train/a.json: image 1 (C:\\Users\\Bob B\\a, b\\c.jpg)", "my cats/train/a.json: image 1 (c.jpg)"),
        ("TOP/a.txt, b/c.txt and ../../home/bob/c.txt", "a.txt, b/c.txt and c.txt"),
        ("it is not in TOP/my cats, TOP/my cats/images", "it is not in my cats, my cats/images"),
        ("/content/v1.2 final/gone/a.jpg: 3/4 of b.jpg, file:///d/e/f.png", "a.jpg: 3/4 of b.jpg, f.png"),
        ("it is not in HOME", "it is not in ***"),
        (f"runs/a/best.safetensors: 3 / 4 of the classes {NAME} and {NAME}/leaf", None),
        ("the classes '/m/01yrx' and 'w/ cap /lid' in a.jpg", None),
        ("image 9 (rooms/home/kitchen.jpg?w=640): it is damaged", None),
    ],
)
def test_a_shared_text_loses_only_the_folders_of_whole_paths(text, expected, home):
    top = home / "disk 2.0 b/old, (1)"
    (top / "my cats/train").mkdir(parents=True)
    given = text.replace("TOP", str(top)).replace("HOME", str(home))
    assert shareable_text(given, [str(top / "my cats")]) == (expected or text)


def test_the_names_in_labels_lose_only_the_folder_that_whole_paths_share(home):
    names = ["/home/bob/day/1.jpg", "/home/bob/home/1.jpg", f"{NAME}/2.jpg", "https://host/3.jpg?key=1"]
    assert shareable_names(names) == ["day/1.jpg", "home/1.jpg", f"{NAME}/2.jpg", "https://host/3.jpg?***"]
    assert shareable_names(["C:\\Users\\bob\\a\\1.jpg", "/mnt/2.jpg"]) == ["a/1.jpg", "mnt/2.jpg"]


def test_paths_in_settings_are_hidden_or_portable_and_class_names_stay(home):
    def settings(cats, dogs, table):
        data = {"train": [cats, dogs, "builtin:shapes"], "keep_classes": ["/m/01yrx"]}
        return {"data": data, "model": {"weights": "timm/resnet18", "neck": {"options": {"a": [table, NAME, "/"]}}}}

    whole = settings(str(home / "cats"), f"/scratch/{NAME}/dogs", "../../table.npy")
    assert shareable(whole) == settings("***/cats", "***/dogs", "***/table.npy")
    assert portable(whole) == settings("~/cats", "/scratch/${USER}/dogs", "../../table.npy")
    assert expanded(portable(whole)) == recalled(shareable(whole), whole) == whole
    assert recalled(shareable(whole), settings("/a/birds", "/a/dogs", "b")) == shareable(whole)


def test_every_setting_that_is_a_path_is_known_as_one():
    paths = {
        key for key, field in all_keys().items() if "_as_path" in repr(field.annotation) + repr(field.metadata)
    } - {"allow_imports"}
    assert "data.train" in paths and [key for key in paths if not LOCATION_KEYS.fullmatch(key)] == []


def test_no_failure_shows_a_secret(server, shapes, capsys, caplog):
    (server.folder / "bad.pth").write_text("no weights")
    train = ["train", "--config", "quickstart"]
    url = server.url("missing")
    failures = [
        ("HTTP 404", ["import", url, "--out", "a.safetensors"]),
        ("HTTP 404", ["eval", "--checkpoint", server.url("moved")]),
        ("HTTP 404", ["predict", "--checkpoint", server.url("a.onnx"), shapes]),
        ("bad.pth", [*train, f"model.weights={server.url('bad.pth')}"]),
        ("not a valid URL", [*train, f"model.weights={url.replace('%2F', '/')}"]),
        ("not a valid URL", [*train, f"model.weights={server.url('my model.pth')}"]),
        ("not a Hugging Face", [*train, f"model.weights=hf://me/repo/a.pth?token={SECRET}"]),
        ("no such weight file", [*train, f"model.weights={url.replace('http', 'ftp')}"]),
        ("unknown key", [*train, f"model.weight={url}"]),
        ("cannot be", [*train, f"train.seed={url}"]),
        ("does not exist", [*train, "--data", url]),
        ("neither a file", ["train", "--config", url]),
        ("unrecognized", [*train, f"--weights={url}"]),
        ("does not exist", ["check", url, "--report", "check.html"]),
    ]
    for cause, words in failures:
        with suppress(SystemExit):
            assert main([str(word) for word in words]) == 1
        shown = "".join(capsys.readouterr())
        assert cause in shown and SECRET not in shown + caplog.text
    assert files_with(Path(), SECRET) == []
    assert server.logins[:3] == [True, True, False]  # the login does not follow a redirect


def test_a_tracker_that_fails_does_not_show_its_password(tmp_path, monkeypatch, caplog):
    pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"nonsense://{LOGIN}@127.0.0.1/db?token={SECRET}")
    build_writers(tmp_path, 0, load_config("quickstart", ["train.writers=mlflow"]))
    assert "nonsense://***@127.0.0.1/db" in caplog.text and SECRET not in caplog.text


def test_weights_find_their_dataset_only_in_their_runs_folder(run, shapes, tmp_path):
    assert read_checkpoint(run.checkpoint).config.data.train == (str(shapes),)
    copy = shutil.copy(run.checkpoint, tmp_path)
    for other_config in ("data: {train: [/other/data]}", "- not a config"):
        (tmp_path / "config.yaml").write_text(other_config)
        for command in (detkit.evaluate, detkit.audit):
            with pytest.raises(detkit.DetkitError, match=rf"(?s)dataset {shapes.name} is.*give --data"):
                command(copy)


@pytest.mark.slow
@pytest.mark.parametrize("is_at_home", [True, False], ids=["data at home", "data on a scratch disk"])
def test_a_run_finds_its_data_from_any_folder_without_naming_its_user(is_at_home, home, tmp_path, monkeypatch):
    data = (home if is_at_home else tmp_path / "scratch" / NAME) / "cats"
    draw_shapes(data, train=10, val=1)
    (data / "val.json").unlink()
    run = detkit.train("quickstart", data, tmp_path / "run", [*TINY, "train.max_steps=1"])
    monkeypatch.chdir(tmp_path)

    assert detkit.evaluate(run.checkpoint) == detkit.evaluate(run.checkpoint, run.folder / "held_out.json")
    moved = run.folder.rename(home / "moved")
    detkit.train(out=moved, resume=True, overrides=["train.max_steps=2"])
    assert load_config(moved / "config.yaml").data.train == (str(data),) and files_with(moved, NAME) == []

    shutil.rmtree(data)
    with pytest.raises(detkit.DetkitError, match=r"(?s)does not exist.*give --data"):
        detkit.evaluate(moved / "best.safetensors")


@pytest.mark.slow
def test_no_output_holds_a_secret_or_names_the_user(server, home, tmp_path, monkeypatch, capsys, caplog):
    mlflow, wandb = pytest.importorskip("mlflow"), pytest.importorskip("wandb")
    caplog.set_level(logging.INFO, "detkit")
    trackers = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": f"http://127.0.0.1:{server.server_port}",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
    }
    for variable, value in trackers.items():
        monkeypatch.setenv(variable, value)
    monkeypatch.setattr("socket.gethostname", lambda: f"{NAME}-laptop")

    # The labels name their images by whole paths, and one is faulty.
    data, out = home / "my cats", home / "project/out"
    draw_shapes(data, train=10, val=1)
    (data / "val.json").unlink()
    labels = json.loads((data / "train.json").read_text())
    for image in labels["images"]:
        image["file_name"] = str(next(data.rglob(Path(image["file_name"]).name)))
    labels["annotations"][0]["category_id"] = 99
    (data / "train.json").write_text(json.dumps(labels))
    drop = "data.drop_bad_records=true"

    # Weights as the first release wrote them, with all that they were given.
    model = detkit.build_model("quickstart", ["circle", "square"], SMALL)
    tensors, metadata = read_safetensors(detkit.save(model, server.folder / "old.safetensors"))
    header = json.loads(metadata[METADATA_KEY])
    header["config"]["model"]["weights"] = server.url("older.pth")
    header["config"]["model"]["backbone"]["weights"] = str(home / "backbone.pth")
    header["config"]["data"]["train"] = [str(data)]
    write_safetensors(tensors, {METADATA_KEY: json.dumps(header)}, server.folder / "old.safetensors")
    old = server.url("old.safetensors")

    run, best = out / "run", out / "run/best.safetensors"
    options = {"url": server.url("head.pth"), "table": str(home / "table.npy")}
    settings = [
        *SMALL,
        drop,
        f"model.weights={old}",
        f"model.backbone.weights={server.url('backbone.pth')}",
        "model.box_head.type=tests.test_sharing:Head",
        f"model.box_head.options={json.dumps(options)}",
        "train.max_steps=2",
    ]
    command = ["train", "--config", "quickstart", "--data", data, "--out", run, *settings]
    monkeypatch.setattr(sys, "argv", [str(home / "bin/detkit"), *map(str, command)])
    run_command(*command, "train.writers=[tensorboard,wandb,mlflow]")
    wandb.teardown()

    # The run resumes without the secret, and with it nothing has changed.
    shutil.rmtree(home / "cache/weights")
    run_command("train", "--resume", "--out", run, "train.max_steps=3", "train.writers=[]", PARTS)
    run_command("train", "--resume", "--out", run, f"model.weights={old}", PARTS)
    assert "model.weights was" not in caplog.text and "options.url was stored without" in caplog.text
    with pytest.raises(detkit.DetkitError, match="give the whole address again"):
        detkit.train(run / "config.yaml", out=out / "again")
    with monkeypatch.context() as patch, pytest.raises(detkit.DetkitError, match="detkit replay"):
        patch.setattr(TrainStep, "__call__", Mock(side_effect=RuntimeError("CUDA error")))
        detkit.train(run / "config.yaml", out=out / "failed", overrides=[f"model.weights={old}"])

    upwards = Path("../..", NAME, "my cats")
    run_command("eval", "--checkpoint", best, "--report", out / "eval.html", PARTS)
    run_command("eval", "--checkpoint", old, "--data", upwards, "--report", out / "old.html", drop)
    run_command("audit", "--checkpoint", best, "--out", out / "audit", PARTS)
    run_command("compare", run, run / "last.safetensors", "--json", PARTS)
    run_command("check", upwards, "--report", out / "check.html", drop)
    run_command("convert", data, "--out", out / "coco", "--labels-only", drop)
    run_command("convert", data, "--out", out / "yolo", "--to", "yolo", drop)
    run_command("predict", "--checkpoint", old, data, "--out", out / "found", "--coco", "--csv", "--threshold", 0)
    run_command("import", old, "--out", out / "imported.safetensors")
    run_command("export", "--checkpoint", best, "--out", out / "model.onnx", PARTS, "--input-size", 64, 96)
    detkit.save(detkit.build_model(None, ["cat"], [f"model.weights={locate(old)}"]), out / "saved.safetensors")

    assert SECRET not in "".join(capsys.readouterr()) + caplog.text and "goes on without" not in caplog.text
    (home / "cache/weights" / locate(old).name).write_bytes(b"")  # the download is the old file itself
    assert files_with(tmp_path, SECRET) == []
    written = ["run/held_out.json", "run/dropped.txt", "run/wandb/*/*.wandb", "run/events.*", "failed/failed-step-*"]
    assert all(any(out.glob(pattern)) for pattern in written)
    assert "my cats/train.json" in (out / "check.html").read_text()
    assert files_with(out, NAME, str(tmp_path)) == []

    client = mlflow.MlflowClient()
    (tracked,) = client.search_runs([client.get_experiment_by_name("detkit").experiment_id])
    assert tracked.data.params["data.train"] == "['***/my cats']"
    assert NAME not in str([tracked.data, tracked.info.user_id])
