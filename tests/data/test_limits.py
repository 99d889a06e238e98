"""Past a limit, a clear refusal instead of a hang."""

import json
import os
import struct
import zlib

import pytest
from PIL import Image

import detkit
from detkit.config.resolver import load_config
from tests.data import writers
from tests.helpers import coco, findings, write_dataset

ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]\n" for i in range(1, 12))


@pytest.mark.parametrize(
    ("text", "message"),
    [(ALIASES, "more than 100,000 values"), ("a: " + "[" * 5000, "too deeply"), ("#" * 2**21, "larger than")],
    ids=["aliases", "nesting", "size"],
)
def test_yaml(text, message, tmp_path):
    (writers.write(writers.yolo, tmp_path) / "labels/data.yaml").write_text(f"names: [a, b]\n{text}")
    with pytest.raises(detkit.DetkitError, match=message):
        load_config(tmp_path / "labels/data.yaml")
    assert message in str(findings(tmp_path))


@pytest.mark.parametrize("where", ["images", "annotations"])
def test_json_nesting(where, tmp_path):
    text = json.dumps(coco() | {where: ["NEST"]}).replace('"NEST"', "[" * 200_000 + "]" * 200_000)
    (tmp_path / "train.json").write_text(text)
    assert "nested too deeply" in findings(tmp_path)["unreadable_file"]["examples"][0]


def test_xml_entities(tmp_path):
    text = '<!DOCTYPE a [<!ENTITY e SYSTEM "classes.txt">]><annotation><filename>&e;</filename></annotation>'
    (writers.write(writers.voc, tmp_path) / "labels/a.xml").write_text(text)
    assert "entities" in findings(tmp_path)["unreadable_label_file"]["examples"][0]


@pytest.mark.parametrize("size", [(30_000, 30_000), (200_000, 1)])
def test_pixels_are_refused_from_the_header_or_the_listed_size(size, tmp_path):
    Image.new("L", (1, 1)).save(path := write_dataset(tmp_path) / "images/2.jpg", "PNG")
    header = b"IHDR" + struct.pack(">II", *size) + path.read_bytes()[24:29]
    path.write_bytes(path.read_bytes()[:12] + header + struct.pack(">I", zlib.crc32(header)) + path.read_bytes()[33:])
    assert "too many pixels" in findings(tmp_path)["unreadable_image"]["examples"][0]
    document = coco()
    document["images"][0] |= {"width": size[0], "height": size[1]}
    assert "image_too_large" in findings(write_dataset(tmp_path, document), labels_only=True)


def test_objects_in_an_image_and_the_length_of_an_outline(tmp_path):
    document = coco()
    document["annotations"][0]["segmentation"] = [[4, 6, 1e300, 6, 24, -1e300]]
    document["annotations"] += [document["annotations"][2] | {"id": -id} for id in range(50_000)]
    found = findings(write_dataset(tmp_path, document))
    assert "50001" in found["too_many_objects"]["examples"][0] and "absurdly long" in found["bad_mask"]["examples"][0]


def test_pipes_links_in_a_circle_and_postscript(tmp_path):
    write_dataset(tmp_path)
    (tmp_path / "images/again").symlink_to(tmp_path)
    (tmp_path / "images/1.jpg").unlink()
    for name in ("images/1.jpg", "val.json"):
        os.mkfifo(tmp_path / name)
    Image.new("RGB", (64, 48)).save(tmp_path / "images/2.jpg", "EPS")
    assert {"missing_image", "unreadable_image"} <= set(findings(tmp_path))
