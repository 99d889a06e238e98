"""What a message about a dataset's layout advises works when it is followed."""

import re

import pytest

from detkit.cli.main import main
from tests.data import writers
from tests.data.discovery.test_authority import voc, yolo
from tests.data.writers import write_text
from tests.helpers import write_dataset


def two_files_for_a_split(root):
    for seed, name in enumerate(["train_a.json", "train_b.json", "val.json"]):
        write_dataset(root, None, name, name.removesuffix(".json"), 10 * seed)
    files = ["--data", root / "train_a.json", "--data", root / "train_b.json", f"data.val={root / 'val.json'}"]
    return [root], r"--data FILE .* data\.val=FILE", lambda _: files


def formats_that_overlap(root):
    voc(yolo(root, "1", "2"), "2", "3")
    return [root], r"choose one with (data\.format=\w+)", lambda match: [root, match[1]]


def another_format_is_stated(root):
    return [voc(root, "1"), "data.format=yolo"], r"there are (\w+) labels;", lambda m: [root, f"data.format={m[1]}"]


def two_lists_of_names(root):
    write_text(yolo(root, "images/1") / "a.names", "cat")
    write_text(root / "b.names", "dog")
    return [root], r"data\.names=FILE", lambda _: [root, f"data.names={root / 'b.names'}"]


def two_settings_files(root):
    yolo(root, "images/a/1", "images/b/2")
    write_text(root / "one.yaml", "train: images/a\nval: images/b\nnames: [cat]")
    write_text(root / "two.yaml", "train: images/b\nval: images/a\nnames: [cat]")
    return [root], r"such as (.*\.yaml)", lambda match: [match[1]]


def only_the_images(root):
    return [yolo(root, "images/1") / "images"], r"that has both, or (.*labels)", lambda match: [match[1]]


def images_in_subfolders_elsewhere(root):
    writers.voc(root / "xml")
    writers.write_images(root / "far/away/day")
    return [root / "xml"], r"data\.images=FOLDER", lambda _: [root / "xml", f"data.images={root / 'far'}"]


def masks_under_an_unknown_name(root):
    writers.write_images(root / "images")
    writers.masks(root / "segmaps")
    for path in list(root.rglob("*_mask.png")):
        path.rename(path.with_name(path.name.replace("_mask", "")))
    return [root], r"(data\.format=masks)", lambda match: [root, match[1]]


@pytest.mark.parametrize(
    "case",
    [
        two_files_for_a_split,
        formats_that_overlap,
        another_format_is_stated,
        two_lists_of_names,
        two_settings_files,
        only_the_images,
        images_in_subfolders_elsewhere,
        masks_under_an_unknown_name,
    ],
)
def test_the_advice_works(case, tmp_path, capsys):
    arguments, advice, follow = case(tmp_path / "set")
    assert main(["check", *map(str, arguments)]) == 1
    match = re.search(advice, capsys.readouterr().out)
    assert match and main(["check", *map(str, follow(match))]) == 0, capsys.readouterr().out
