"""What Windows lacks or forbids, as far as Linux can imitate it."""

import ast
import json
import ntpath
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import detkit
from detkit import errors, files
from detkit.data.discovery import archives
from detkit.data.images.paths import ImageFinder
from detkit.weights.file import read_checkpoint
from tests.engine.recipes import TINY
from tests.helpers import ROOT, write_image

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="it imitates Windows on Linux")
UNIX_MODULES = {"fcntl", "grp", "pty", "pwd", "resource", "termios"}


def test_no_module_is_unix_only_and_no_text_is_in_the_locales_encoding():
    for path in (ROOT / "detkit").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = {getattr(node, "module", None), *(alias.name for alias in node.names)}
                assert not names & UNIX_MODULES, path
            elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "read_text":
                assert node.args or node.keywords, f"{path}:{node.lineno}"


@needs_linux
def test_weights_that_were_read_do_not_keep_their_file_mapped(run, tmp_path):
    """Windows could then neither replace nor delete it."""
    path = shutil.copy(run.checkpoint, tmp_path / "mine.safetensors")
    checkpoint = read_checkpoint(path)
    assert checkpoint.tensors and str(path) not in Path("/proc/self/maps").read_text()


def test_a_suggested_command_is_quoted_for_cmd(monkeypatch):
    assert errors.shell_quoted("my runs") == ('"my runs"' if os.name == "nt" else "'my runs'")
    monkeypatch.setattr(errors, "IS_WINDOWS", True)
    assert errors.shell_quoted(r"runs\train") == r"runs\train"
    assert errors.shell_quoted(r"C:\my runs\train") == r'"C:\my runs\train"'


def test_files_on_two_drives_are_refused_with_the_cause(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(detkit.DetkitError, match="different drives"):
        patch.setattr(os.path, "commonpath", ntpath.commonpath)
        files.shared_folder([Path("C:/photos"), Path("D:/photos")])


@needs_linux
def test_an_images_path_may_start_with_a_drive():
    write_image(Path("D:/photos/a.jpg"))  # here, a folder named "D:"
    assert ImageFinder().find(r"D:\photos\a.jpg", []) == Path("D:/photos/a.jpg")


@pytest.mark.parametrize("name", ["images/12:30.jpg", "what?/a.jpg", "images/aux.jpg", "images./a.jpg"])
def test_an_archives_name_that_windows_forbids_is_refused_there(name, tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr(name, "x")
    monkeypatch.setattr(archives, "IS_WINDOWS", True)
    with pytest.raises(detkit.DetkitError, match="Windows does not allow"):
        archives.unpack(tmp_path / "data.zip")


def test_a_file_that_another_program_holds_open_is_named_with_the_fix(shapes, tmp_path, monkeypatch):
    def replace(source, target, original=Path.replace):
        if target.name == "last.safetensors":
            raise PermissionError(13, "Access is denied", str(source), 5, str(target))
        return original(source, target)

    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(detkit.DetkitError, match="close the program") as caught:
        detkit.train("quickstart", shapes, tmp_path, [*TINY, "train.max_steps=1"])
    assert caught.value.where == str(tmp_path / "last.safetensors")


@pytest.mark.slow
@needs_linux
def test_every_verb_works_under_windows_rules_and_on_a_cp437_console(shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "données 日本")
    for labels in data.glob("*.json"):
        labels.write_text(labels.read_text().replace("circle", "円"), encoding="utf-8")
    best = "run/best.safetensors"
    commands = [
        ["check", str(data)],
        ["convert", str(data), "--out", "converted"],
        ["train", "--config", "quickstart", "--data", str(data), "--out", "run", *TINY, "train.max_steps=2"],
        ["train", "--resume", "--out", "run", "train.max_steps=12"],
        ["eval", "--checkpoint", best],
        ["predict", "--checkpoint", best, str(data / "images/val_0001.png"), "--out", "found"],
    ]
    program = [sys.executable, "-X", "warn_default_encoding", ROOT / "tests/as_on_windows.py", json.dumps(commands)]
    environment = os.environ | {"PYTHONIOENCODING": "cp437", "USERNAME": "someone"}
    result = subprocess.run(program, cwd=tmp_path, env=environment, capture_output=True, encoding="cp437")
    assert result.returncode == 0, result.stderr
    assert r"\u5186" in result.stdout
    assert "円" in json.loads((tmp_path / "run/metrics.json").read_bytes())["bbox"]["per_class"]
