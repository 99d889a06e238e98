import io
import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageSequence

import detkit
from detkit.config.model import InputConfig
from detkit.data.images.bands import choose_bands
from detkit.data.images.decoding import pages_of, read_image, read_size

RANDOM = np.random.default_rng(0)
GRAY = RANDOM.integers(0, 256, (6, 8, 10), np.uint8).repeat(8, 1).repeat(8, 2)  # six pages
RGB = np.stack([GRAY, GRAY[::-1], GRAY // 2], -1)


def pages(path, **settings):
    config = InputConfig(**settings)
    with Path(path).open("rb") as file:
        return [choose_bands(page(), config).pixels for page in pages_of(file, config, splits_channels=True)]


def save(name, arrays, **options):
    first, *others = map(Image.fromarray, arrays)
    first.save(name, save_all=True, append_images=others, **options)
    return name


@pytest.mark.parametrize(
    "name, stack, options",
    [
        ("a.gif", GRAY, {}),
        ("a.png", RGB, {}),
        ("a.webp", RGB, {"lossless": True}),
        ("a.tif", RGB, {"compression": "tiff_lzw"}),
        ("a.tif", GRAY * np.uint16(257), {"compression": "tiff_lzw"}),
        ("a.tif", [GRAY[0], GRAY[1, ::2, ::2], GRAY[2].T], {}),  # a scan, whose smaller page is no copy
    ],
)
def test_each_page_of_an_animation_or_a_stack(name, stack, options):
    for found, page in zip(pages(save(name, stack, **options)), stack, strict=True):
        assert (found == np.atleast_3d(page)).all()


@pytest.mark.parametrize(
    "stack, options",
    [
        (GRAY, {"imagej": True}),
        (GRAY * np.uint16(257), {"imagej": True, "truncate": True, "byteorder": ">", "metadata": {"axes": "TYX"}}),
        (GRAY.astype(np.float32), {"ome": True, "bigtiff": True, "metadata": {"axes": "ZYX"}}),
        (RGB * np.uint16(257), {"photometric": "rgb", "compression": "zlib"}),
    ],
)
def test_each_page_of_a_microscope_s_stack_keeps_its_depth(stack, options):
    tifffile.imwrite("a.tif", stack, **options)
    for found, page in zip(pages("a.tif"), stack, strict=True):
        assert found.dtype == page.dtype and (found == np.atleast_3d(page)).all()


def test_pages_that_are_bands_are_no_frames():
    assert np.array_equal(pages(save("plain.tif", GRAY), channels=6), [GRAY.transpose(1, 2, 0)])
    assert len(pages("plain.tif", channels=1)) == 6
    series = GRAY.reshape(3, 2, 64, 80)
    tifffile.imwrite("imagej.tif", series, imagej=True, metadata={"axes": "TCYX"})
    tifffile.imwrite("ome.tif", series.swapaxes(0, 1), ome=True, photometric="minisblack", metadata={"axes": "CZYX"})
    for name in ("imagej.tif", "ome.tif"):
        assert np.array_equal(pages(name, channels=2), series.transpose(0, 2, 3, 1))


def test_a_page_that_was_saved_with_the_description_of_its_stack_is_one_picture():
    tifffile.imwrite("a.tif", GRAY.reshape(2, 3, 64, 80), ome=True, photometric="minisblack", metadata={"axes": "TCYX"})
    Image.open("a.tif").save("first.tif", description=tifffile.tiffcomment("a.tif"))
    assert np.array_equal(pages("first.tif"), GRAY[:1, ..., None].repeat(3, -1))


def test_a_pyramid_a_mask_and_a_preview_are_no_frames():
    with tifffile.TiffWriter("marked.tif") as file:
        file.write(RGB[0])
        file.write(RGB[1, :9, :9], subfiletype=1)
        file.write(GRAY[0] > 0, subfiletype=4, photometric="mask")
    assert np.array_equal(pages("marked.tif"), RGB[:1])
    assert len(pages(save("phone.jpg", [RGB[0], RGB[0, ::2, ::2]], format="MPO"))) == 1


def test_the_picture_behind_a_thumbnail_is_read():
    with tifffile.TiffWriter("a.tif") as file:
        file.write(RGB[0, ::8, ::8], subfiletype=1)
        file.write(RGB[0])
    assert np.array_equal(pages("a.tif"), RGB[:1]) and np.array_equal(read_image(Path("a.tif"), InputConfig()), RGB[0])
    assert read_size(Path("a.tif"), InputConfig()) == (64, 80)


@pytest.mark.parametrize("name", ["a.tif", "a.gif", "a.png"])
def test_a_stack_that_is_cut_short_says_so(name):
    content = Path(save(name, GRAY)).read_bytes()
    with pytest.raises((ValueError, OSError)):
        for page in pages_of(io.BytesIO(content[: len(content) * 6 // 10]), InputConfig()):
            page()


def test_a_detector_refuses_a_stack_and_takes_its_pages(run):
    detector = detkit.load(run.checkpoint)
    with pytest.raises(detkit.DetkitError, match=r"(?s)several pages.*ImageSequence.all_frames"):
        detector(save("stack.tif", RGB[:2]))
    assert len(detector(ImageSequence.all_frames(Image.open("stack.tif")))) == 2


def test_a_labelled_image_with_several_pages_is_an_error_until_the_first_is_chosen():
    Path("data").mkdir()
    save("data/a.tif", RGB[:2])
    document = {
        "images": [{"id": 1, "file_name": "a.tif", "height": 64, "width": 80}],
        "categories": [{"id": 1, "name": "cell"}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [9, 9, 30, 30]}],
    }
    Path("data/train.json").write_text(json.dumps(document))

    def errors(*overrides):
        findings = detkit.check("data", overrides=overrides)["findings"]
        return [finding["code"] for finding in findings if finding["level"] == "error"]

    assert errors() == ["several_pages"] and errors("model.input.extra_bands=ignore") == []
