"""Whatever a folder holds, each file, page and frame is in the results or is named, and the exit status says which."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from detkit.cli.main import main
from detkit.config.model import InputConfig
from detkit.data.images.decoding import read_image
from detkit.results import ExtraFiles, Place, ResultsFolder
from tests.results.videos import numbered, write_video

STILL, UNREADABLE, NO_PICTURE = "still", "unreadable", "no picture"


def photo(format):
    def write(path, count):
        Image.fromarray(numbered(count)).save(path, format)
        return STILL

    return write


def stack(format):
    def write(path, count):
        first, *others = (Image.fromarray(numbered(number)) for number in range(count))
        first.save(path, format, save_all=True, append_images=others)
        return count

    return write


def video(format, codec):
    def write(path, count):
        write_video(path, [numbered(number) for number in range(count)], codec, format=format)
        return count

    return write


def damaged_video(path, count):
    content = write_video(path, [numbered(number) for number in range(count + 1)], "mjpeg", format="avi").read_bytes()
    second = [match.start() for match in re.finditer(b"\xff\xd8\xff", content)][1]
    path.write_bytes(content[: second - 8] + bytes(900) + content[second + 892 :])
    return count + 1


def raw_photo(path, count):
    photo("TIFF")(path, count)  # as its thumbnail is
    return UNREADABLE


def broken_link(path, count):
    path.symlink_to("gone")
    return UNREADABLE


def holding(content, kind):
    def write(path, count):
        path.write_bytes(content)
        return kind

    return write


HEIC = b"\0\0\0\x18ftypheic" + bytes(40)
KINDS = [
    *[(suffix, photo("JPEG")) for suffix in (".jpg", ".JPEG", "", ".jpe")],
    (".png", photo("PNG")),
    (".gif", photo("GIF")),
    (".tif", stack("TIFF")),
    (".GIF", stack("GIF")),
    (".apng", stack("PNG")),
    (".webp", stack("WEBP")),
    (".MP4", video("mp4", "libx264")),
    (".ts", video("mpegts", "libx264")),
    ("", video("matroska", "mjpeg")),
    (".avi", damaged_video),
    (".dng", raw_photo),
    *[(suffix, broken_link) for suffix in (".jpg", ".mov", "")],
    *[(suffix, holding(HEIC, UNREADABLE)) for suffix in (".HEIC", ".jpg", "")],
    *[(suffix, holding(b"", UNREADABLE)) for suffix in (".png", ".mkv")],
    *[(suffix, holding(b"BMW 0.5 0.5 0.1 0.1\n", NO_PICTURE)) for suffix in (".txt", ".md", "")],
    (".ts", holding(b"export const a = 1;\n", NO_PICTURE)),
    (".m4a", holding(b"\0\0\0\x18ftypisom", NO_PICTURE)),
]
READABLE_KINDS = KINDS[:13] + KINDS[-5:]


def table(name):
    return list(csv.DictReader(Path("out", name).read_text("utf-8-sig").splitlines()))


@pytest.mark.parametrize("seed, kinds, given", [(0, KINDS, "in"), (1, READABLE_KINDS, "in/**/*")])
def test_nothing_is_dropped(run, capsys, seed, kinds, given):
    random = np.random.default_rng(seed)
    Path("in/deep").mkdir(parents=True)
    Path("in/.hidden.jpg").touch()
    files = {}
    for index in random.permutation(len(kinds)):
        suffix, write = kinds[index]
        names = (f"{folder}{stem}{suffix}" for stem in "abcde" for folder in random.permutation(["", "deep/"]))
        name = next(name for name in names if name.lower() not in map(str.lower, files))  # so stems repeat
        files[name] = write(Path("in", name), int(random.integers(2, 4)))

    status = main(["predict", "--checkpoint", str(run.checkpoint), given, "--out", "out", "--csv", "--coco"])
    named = dict(re.findall(r"/in/(\S+): (.*)", capsys.readouterr().err))
    done = [(row["file_name"], row["frame"]) for row in table("images.csv")]

    expected = [(name, "") for name, kind in files.items() if kind == STILL]
    expected += [(name, str(frame)) for name, kind in files.items() if isinstance(kind, int) for frame in range(kind)]
    lost = {(name, "1") for name in files if name.endswith(".avi")}
    assert sorted(done) == sorted(set(expected) - lost)
    assert set(named) == {name for name, kind in files.items() if kind == UNREADABLE} | dict(lost).keys()
    assert all(named[name].endswith("damaged: 1") for name, _ in lost)
    assert status == (1 if kinds is KINDS else 0)

    images = json.loads(Path("out/dataset.json").read_text())["images"]
    assert len({image["id"] for image in images}) == len(done)
    assert all(Path("out/images", image["file_name"]).is_file() for image in images)
    assert {(row["video_id"], str(row["frame"])) for row in images if "frame" in row} == {r for r in done if r[1]}

    videos = {name for name, frame in done if frame and Path(name).suffix in (".MP4", ".ts", "", ".avi")}
    assert len(list(Path("out/overlays").rglob("*.mp4"))) == len(videos)
    assert len(list(Path("out/overlays").rglob("*.jpg"))) == sum(name not in videos for name, _ in done)


def test_each_page_gives_what_it_gives_as_an_image_and_a_dark_one_is_just_dark(run, shapes):
    pixels = read_image(shapes / "images/train_0001.png", InputConfig())
    Path("in").mkdir()
    Image.fromarray(pixels).save("in/still.png")
    tifffile.imwrite("in/stack.tif", np.stack([pixels // 99, pixels * np.uint16(257)]), photometric="rgb")

    arguments = ["--checkpoint", str(run.checkpoint), "in", "--out", "out", "--csv", "--threshold", "0.1"]
    assert main(["predict", *arguments]) == 0
    rows = json.loads(Path("out/predictions.json").read_text())
    still, page = ([row["bbox"] for row in rows if row.get("frame") == frame] for frame in (None, 1))
    counts = [int(row["count"]) for row in table("images.csv")]
    assert still and page == still and counts == [len(still), len(rows) - 2 * len(still), len(still)]


def test_the_frames_of_a_model_with_other_bands_keep_them_in_the_dataset():
    pixels = np.dstack([numbered(1), numbered(2)])[..., :5]
    folder = ResultsFolder(Path("out"), "predict", {}, ExtraFiles(coco=True))
    folder.add_to_dataset(Place(1, "stack.tif", 3, ".tif"), pixels)
    assert np.array_equal(read_image(Path("out/images/stack.tif/stack_000003.tif"), InputConfig(channels=5)), pixels)
