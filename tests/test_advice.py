"""The keys, values, commands and flags that messages advise exist, and following the advice works."""

import ast
import json
import re
import shlex
from itertools import product
from pathlib import Path

import pytest

from detkit.cli.main import VERBS, _verb_parser, main
from detkit.config.source import read_overrides
from detkit.config.validation import all_keys, validate_each_key
from tests.helpers import ROOT, coco, write_dataset, write_image

KEY = r"(?<![\w./`-])(?:data|model|train|augment|inference|budget)(?:\.[a-z_0-9]+)+"
NO_KEY = r".*\.(yaml|json|md|safetensors|txt|state_dict)"
UNKNOWN = "…"  # stands for what an f-string fills in


def prose():
    """Each sentence in the source that a user may be shown, with its file."""
    for path in sorted((ROOT / "detkit").rglob("*.py")):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
        pieces = {id(piece) for node in nodes if isinstance(node, ast.JoinedStr) for piece in node.values}
        for node in nodes:
            parts = node.values if isinstance(node, ast.JoinedStr) else [node]
            if isinstance(node, ast.Constant | ast.JoinedStr) and id(node) not in docstrings | pieces:
                text = "".join(str(part.value) if isinstance(part, ast.Constant) else UNKNOWN for part in parts)
                if " " in text:
                    yield path.relative_to(ROOT).as_posix(), text


@pytest.fixture(scope="module")
def sentences():
    return list(prose())


def flags_of(verb):
    return set(re.findall(r"--[a-z0-9-]+", _verb_parser([verb])[1].format_usage()))


def test_every_key_that_a_message_names_exists_and_takes_the_advised_value(sentences):
    known = all_keys()
    settings, unknown = set(), []
    for path, text in sentences:
        for key, value in re.findall(rf"({KEY})(?:=(\[\S*\]|[^\s,;:`']+))?", text):
            if key not in known and not re.fullmatch(NO_KEY, key):
                unknown.append((path, key))
            if value and not re.search(rf"[A-Z{UNKNOWN}%{{]", value):
                settings.add(f"{key}={value.rstrip('.')}")

    assert not unknown and len(settings) > 30
    for setting in sorted(settings):
        validate_each_key(read_overrides([setting]))


def test_every_flag_that_a_message_names_is_taken_by_the_commands_that_show_it(sentences):
    flags = {verb: flags_of(verb) for verb in VERBS}
    # Every command that reads a dataset shows the messages of these files.
    of_any_dataset = ("detkit/data/finding", "detkit/data/checks/", "detkit/data/discovery/layout", "detkit/recipe/")
    for path, text in sentences:
        if re.search("pip |Docker|nproc-per-node", text):
            continue
        named = set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]+", text))
        assert named <= set().union(*flags.values()), (path, text)
        for verb, words in re.findall(rf"detkit ({'|'.join(VERBS)})( --[^`;,]*)", text):
            assert set(re.findall(r"--[a-z0-9-]+", words)) <= flags[verb], (path, text)
        if path.startswith(of_any_dataset):
            for verb in ("train", "eval", "check", "convert", "preview", "audit", "compare"):
                assert named <= flags[verb], (verb, text)


def changed(change):
    document = coco()
    for row in document["annotations"]:
        row |= change(row)
    return document


def as_corners():
    def corners(row):
        x, y, width, height = row["bbox"]
        return {"bbox": [x, y, x + width, y + height]}

    write_dataset(Path("set"), changed(corners))


def as_fractions():
    def fractions(row):
        return {"bbox": [n / side for n, side in zip(row["bbox"], [64, 48] * 2, strict=True)], "segmentation": []}

    write_dataset(Path("set"), changed(fractions))


def all_crowds():
    write_dataset(Path("set"), changed(lambda _: {"iscrowd": 1}))


def without_classes():
    write_dataset(Path("set"), changed(lambda _: {"category_id": None}) | {"categories": []})


def an_unlisted_class():
    write_dataset(Path("set"), coco() | {"categories": coco()["categories"][:1]})


def one_bad_box():
    write_dataset(Path("set"), changed(lambda row: {"bbox": [1, 2, 3]} if row["id"] == 102 else {}))


def images_elsewhere():
    write_dataset(Path("set"), images="../far/away")


def half_labelled():
    document = coco()
    for id in range(3, 21):
        document["images"].append({"id": id, "file_name": f"{id}.jpg", "width": 64, "height": 48})
        write_image(Path(f"set/images/{id}.jpg"), id)
    write_dataset(Path("set"), document)


def one_split_twice():
    write_dataset(Path("set"))
    Path("set/val.json").write_text(json.dumps(coco()))


FAULTS = [
    *(as_corners, as_fractions, all_crowds, without_classes, an_unlisted_class),
    *(one_bad_box, images_elsewhere, half_labelled),
]
FILLED_IN = {"NAME": "thing", "ID": "17", "FOLDER": "far/away"}
CHECK, CONVERT, PREVIEW = "check", "convert --out converted", "preview --count 1 --out pictures"


@pytest.mark.parametrize(
    ("fault", "command"),
    [*product(FAULTS, [CHECK, CONVERT, PREVIEW]), *product([one_split_twice], [CHECK, PREVIEW])],
)
def test_the_first_setting_that_an_error_advises_makes_the_command_work(fault, command, capsys):
    fault()
    arguments = [*shlex.split(command), "--data", "set"]
    assert main(arguments) == 1
    _, _, message = "".join(capsys.readouterr()).partition("error: ")

    advice = re.search(rf"{KEY}(\.ID)?=(\[\S*\]|[^\s,;]+)", message)[0]
    for placeholder, value in FILLED_IN.items():
        advice = advice.replace(placeholder, value)
    assert main([*arguments, advice]) == 0, advice
