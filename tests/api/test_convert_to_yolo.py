import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
import yaml
from PIL import ExifTags, Image

import detkit
from detkit.api.check import inspect
from detkit.cli.main import main
from detkit.structures.masks import Bitmap
from tests.data.formats.test_mask_images import save
from tests.data.writers import write_text
from tests.helpers import coco, write_dataset, write_image


def masks_of(split):
    return [entry.mask.rasterise(image.size, image.size).to_array(image.size) for image, entry in split.entries()]


@pytest.mark.parametrize("to", ["yolo", "yolo-pose"])
def test_detkit_reads_back_what_it_wrote(to, shapes, caplog):
    for _ in range(2):
        assert main(["convert", str(shapes), "--out", "out", "--to", to]) == 0
    assert ("the masks are left out" if to == "yolo-pose" else "the keypoints are left out") in caplog.text

    before, after = inspect(shapes), inspect("out")
    assert not list(after.findings)
    for split in ("train", "val"):
        old, new = before.repaired[split], after.repaired[split]
        assert [entry.category for _, entry in old.entries()] == [entry.category + 1 for _, entry in new.entries()]
        np.testing.assert_allclose(old.objects.boxes, new.objects.boxes, atol=0.02)
        if to == "yolo":
            for (_, one), (_, other) in zip(old.entries(), new.entries(), strict=True):
                np.testing.assert_allclose(one.mask.parts, other.mask.parts, atol=0.001)
        else:
            np.testing.assert_allclose(old.objects.keypoints, new.objects.keypoints, atol=0.01)
            assert new.skeleton.names == old.skeleton.names


def test_pieces_holes_crowds_and_images_with_one_stem(tmp_path, caplog):
    pixels = np.zeros((48, 64), bool)
    pixels[6:36, 4:12] = pixels[6:36, 16:24] = True
    pixels[10:20, 6:10] = False
    document = coco()
    document["annotations"][0] |= {"segmentation": Bitmap.crop(pixels).to_rle((48, 64)).encode((48, 64))}
    document["annotations"][1]["iscrowd"] = 1
    document["images"].append(document["images"][0] | {"id": 3, "file_name": "1.png"})
    document["categories"][0]["name"] = "no: #1"
    write_image(write_dataset(tmp_path, document) / "images/1.png", seed=9)

    assert detkit.convert(tmp_path, "out", to="yolo") == [Path("out/data.yaml")]
    assert yaml.safe_load(Path("out/data.yaml").read_text()) == {
        "train": "images/train",
        "names": {0: "no: #1", 1: "dog"},
    }
    assert Path("out/labels/train/1.png.txt").read_text() == "" and "1 crowd regions" in caplog.text
    read = inspect("out").repaired["train"]
    assert len(read.images) == 3 and len(read.objects) == 2 and np.array_equal(masks_of(read)[0], pixels)


def test_nothing_is_written_outside_or_among_other_labels(tmp_path):
    document = coco()
    document["images"][0]["file_name"] = "../../../up.jpg"
    (tmp_path / "train.json").write_text(json.dumps(document))
    detkit.convert(tmp_path / "train.json", "out", labels_only=True, to="yolo")
    assert sorted(path.name for path in Path("out/labels/train").iterdir()) == ["2.txt", "up.txt"]

    Path("out/labels/train/mine.txt").touch()
    with pytest.raises(detkit.DetkitError, match="mix with"):
        detkit.convert(tmp_path / "train.json", "out", labels_only=True, to="yolo")


def as_ultralytics_reads(settings_file, split):
    """Each image's pixels and label rows, by Ultralytics' rules.

    Without `path`, a split's folder starts at the YAML file's. It takes the files below it that are not hidden and
    have a known suffix. Their labels are under `labels` in place of the last `images`. OpenCV decodes them, which
    applies the EXIF orientation, drops alpha, and keeps the high byte of 16 bits.
    """
    settings = yaml.safe_load(settings_file.read_text("utf-8"))
    assert "path" not in settings and not Path(settings[split]).is_absolute()
    folder = (settings_file.parent / settings[split]).resolve()
    found = []
    for file in sorted(folder.rglob("*.*")):
        is_hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
        if not is_hidden and file.suffix.lower() in (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp"):
            images = next(above for above in file.parents if above.name == "images")
            labels = (images.with_name("labels") / file.relative_to(images)).with_suffix(".txt")
            pixels = cv2.imdecode(np.fromfile(file, np.uint8), cv2.IMREAD_COLOR)[..., ::-1]
            found.append((pixels, np.loadtxt(labels, ndmin=2)))
    return found


def assert_the_box_is_on_the_bright_patch(pixels, rows):
    ys, xs = np.nonzero(pixels.min(2) > 128)
    height, width = pixels.shape[:2]
    ((_, x, y, w, h),) = rows * [1, width, height, width, height]
    np.testing.assert_allclose(
        [x - w / 2, y - h / 2, w, h], [xs.min(), ys.min(), np.ptp(xs) + 1, np.ptp(ys) + 1], atol=1
    )


def patch(x=8):
    pixels = np.zeros((48, 64), np.uint8)
    pixels[8:24, x : x + 16] = 255
    return pixels


def one_box(x=8):
    return f"0 {(x + 8) / 64} {16 / 48} {16 / 64} {16 / 48}"


def test_ultralytics_finds_the_labels_of_names_that_repeat(tmp_path):
    for x, folder in [(0, "train/day"), (12, "train/night"), (24, "valid")]:
        write_text(tmp_path / f"set/{folder}/labels/1.txt", one_box(x))
        save(tmp_path / f"set/{folder}/images/1.png", patch(x))
    (settings,) = detkit.convert(tmp_path / "set", tmp_path / "images/out", to="yolo")
    train, val = (as_ultralytics_reads(settings, split) for split in ("train", "val"))
    assert (len(train), len(val)) == (2, 1) and (settings.parent / "images/val/1.png").is_file()
    for pixels, rows in train + val:
        assert_the_box_is_on_the_bright_patch(pixels, rows)


@pytest.mark.parametrize("exif", ["apply", "ignore"])
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1)])
def test_ultralytics_sees_an_image_the_way_up_that_it_was_labelled(exif, suffix, orientation, turns, tmp_path):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    stored = np.rot90(patch(), turns) if exif == "apply" else patch()
    save(tmp_path / f"set/images/a.{suffix}", stored, exif=tags)
    write_text(tmp_path / "set/labels/a.txt", one_box())
    (settings,) = detkit.convert(tmp_path / "set", "out", overrides=[f"model.input.exif={exif}"], to="yolo")
    ((pixels, rows),) = as_ultralytics_reads(settings, "train")
    assert_the_box_is_on_the_bright_patch(pixels, rows)
    if suffix == "jpg":  # it is not compressed again
        assert np.array_equal(Image.open("out/images/train/a.jpg"), Image.open(tmp_path / "set/images/a.jpg"))


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("a.gif", patch()),
        ("a.pgm", patch()),
        ("a.jfif", patch()),
        ("12 bits.png", patch().astype(np.uint16) * 16),
        ("float.tif", patch().astype(np.float32) / 255),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ultralytics_sees_files_of_any_type_and_depth(name, pixels, tmp_path):
    save(tmp_path / "set/images" / name, pixels)
    write_text((tmp_path / "set/labels" / name).with_suffix(".txt"), one_box())
    (settings,) = detkit.convert(tmp_path / "set", "out", to="yolo")
    ((seen, rows),) = as_ultralytics_reads(settings, "train")
    assert_the_box_is_on_the_bright_patch(seen, rows)


def test_ultralytics_gets_other_bands_as_pages(tmp_path):
    bands = np.dstack([patch(8 * band) for band in range(5)])
    write_text(tmp_path / "set/a.txt", one_box())
    tifffile.imwrite(tmp_path / "set/a.tif", bands, photometric="minisblack", planarconfig="contig")
    (settings,) = detkit.convert(tmp_path / "set", "out", overrides=["model.input.channels=5"], to="yolo")
    _, pages = cv2.imreadmulti("out/images/train/a.tif", flags=cv2.IMREAD_UNCHANGED)
    assert yaml.safe_load(settings.read_text())["channels"] == 5 and np.array_equal(np.dstack(pages), bands)
