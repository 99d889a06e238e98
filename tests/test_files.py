import json
import random

import pytest

import detkit
from detkit import files
from detkit.config.resolver import load_config
from detkit.data.formats.common import values
from tests.helpers import findings, write_dataset

ASCII = ["cat", "dog", "x1", "person", "traffic light", "BMW"]
WESTERN = [*ASCII, "café", "thé", "Größe", "Bär", "niño", "Ångström", "œuf", "É", "€5", "20°", "“a”"]
ANY = [*WESTERN, "猫", "犬", "自転車", "кошка", "고양이", "Łódź", "🐱"]
LAYOUTS = [
    "\n".join,
    lambda names: json.dumps({"names": names}, ensure_ascii=False),
    lambda names: "names:\n" + "".join(f"  - {name}\n" for name in names),
    lambda names: '<?xml version="1.0" encoding="utf-8"?>\n<a>' + "<b/>".join(names) + "</a>",
    lambda names: "id,name\r\n" + "".join(f"{id},{name}\r\n" for id, name in enumerate(names)),
]
BINARY = b"\x89PNG\r\n\x1a\n" + bytes(range(256))


def ways_to_save(text):
    yield text.encode()
    for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"):
        yield f"\ufeff{text}".encode(encoding)
    if len(text) >= 5 and text[0].isascii():  # without a byte order mark, UTF-16 is detected by its zero bytes
        yield text.encode("utf-16-le")
        yield text.encode("utf-16-be")
    if set(text) <= set(bytes(range(256)).decode("cp1252", "ignore")):
        yield text.encode("cp1252")


@pytest.mark.parametrize("text", ["", "a", "cat", "café", "cat\ndog", "café\nthé", "Größe\nBär", "猫\n犬"])
def test_a_very_short_text_reads_as_it_was_written(text):
    for raw in ways_to_save(text):
        assert files.decode_text(raw) == text, raw


def test_seeded_texts_read_as_they_were_written():
    draw = random.Random(0)
    for _ in range(100):
        names = draw.choices(draw.choice([ASCII, WESTERN, ANY]), k=draw.choice([1, 2, 3, 20]))
        text = draw.choice(LAYOUTS)(names)
        for raw in ways_to_save(text):
            assert files.decode_text(raw) == text, raw


def test_the_only_accent_may_be_at_the_end_of_a_large_file():
    text = json.dumps({"boxes": [[1.5, 2, 30, 40]] * 70_000, "name": "café"}, ensure_ascii=False)
    assert all(files.decode_text(raw) == text for raw in ways_to_save(text))


@pytest.mark.parametrize("raw", [BINARY, b"cat \x81 dog", "cat\ndog".encode("utf-16")[:-1]], ids=range(3))
def test_what_is_not_text_ends_in_each_callers_own_error(raw, tmp_path):
    path = tmp_path / "train.json"
    path.write_bytes(raw)
    with pytest.raises(ValueError, match=r"train\.json is not text"):
        values.read_lines(path)
    with pytest.raises(detkit.DetkitError, match="the config cannot be read"):
        load_config(path)
    assert detkit.check(path)["findings"][0]["code"] == "unreadable_file"


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "new/a.txt"
    files.write_text(path, "old")
    with pytest.raises(OSError, match="disk full"), files.atomic_write(path) as temporary:
        temporary.write_text("half")
        raise OSError("disk full")
    assert path.read_text() == "old" and list(path.parent.iterdir()) == [path]


def test_a_new_run_folder_takes_the_first_free_number(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for expected in ("runs/a", "runs/a-2", "runs/a-3"):
        folder = files.new_run_folder("a")
        assert folder.as_posix() == expected
        folder.mkdir(parents=True)


def test_a_file_may_end_in_an_accent():
    for text in ("cat\ncafé", "vélo\ncafé"):
        assert files.decode_text(text.encode("cp1252")) == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_that_is_too_short_to_detect_is_refused(encoding):
    with pytest.raises(UnicodeError, match="save it as UTF-8"):
        files.decode_text("cat".encode(encoding))


def test_a_list_of_classes_may_be_in_gbk():
    assert files.decode_text("猫\n狗\n".encode("gbk")) == "猫\n狗\n"


@pytest.mark.parametrize(
    ("encoding", "first", "second"),
    [("gbk", "狗", "猫"), ("shift_jis", "猫", "犬"), ("cp1251", "кошка", "собака"), ("euc_kr", "고양이", "개")],
)
@pytest.mark.parametrize("format", ["yolo", "coco", "voc"])
def test_class_names_in_another_code_page_are_not_garbled_in_silence(format, encoding, first, second, tmp_path):
    write_dataset(tmp_path)
    if format == "coco":
        path = tmp_path / "train.json"
        text = path.read_text().replace('cat"', f'{first}"').replace("dog", second)
    else:
        (tmp_path / "train.json").unlink()
        (tmp_path / "labels").mkdir()
    if format == "yolo":
        (tmp_path / "labels/1.txt").write_text("0 0.5 0.5 0.5 0.5\n1 0.4 0.4 0.5 0.5\n")
        path = tmp_path / "classes.txt"
        text = f"{first}\n{second}\n"
    if format == "voc":
        path = tmp_path / "labels/1.xml"
        box = "<bndbox><xmin>2</xmin><ymin>2</ymin><xmax>30</xmax><ymax>30</ymax></bndbox>"
        text = f"<annotation><filename>1.jpg</filename><object><name>{first}</name>{box}</object></annotation>"

    path.write_text(text, encoding)
    (example,) = findings(tmp_path)["names_not_utf8"]["examples"]
    assert example.startswith(str(path))

    for unicode in ("utf-8", "utf-16"):
        path.write_text(text, unicode)
        assert "names_not_utf8" not in findings(tmp_path)
