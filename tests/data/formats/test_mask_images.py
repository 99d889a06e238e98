import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageFilter

from detkit.config.data import DataConfig
from detkit.data.findings import Findings
from detkit.data.formats.label_files import LabelFiles
from detkit.data.formats.readers import read_labels

SIZE = (96, 128)
LEFT, RIGHT = [10, 20, 30, 41], [70, 35, 37, 30]
PURPLE, YELLOW = (68, 1, 84), (253, 231, 36)


def paint(*objects, background=0, dtype=np.uint8):
    pixels = np.full((*SIZE, *np.shape(background)), background, dtype)
    for value, (x, y, w, h) in objects:
        pixels[y : y + h, x : x + w] = value
    return pixels


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)


def blurred(pixels, sigma=1):
    return Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(sigma))


def read(folder, **settings):
    """The annotations, and each finding's examples by its code."""
    files = tuple(sorted(path for path in folder.rglob("*") if path.is_file()))
    findings = Findings()
    config = DataConfig(default_class="thing", **settings)
    annotations = read_labels(LabelFiles("masks", folder, files), config, findings, False).finish()
    return annotations, {finding.code: " ".join(finding.examples) for finding in findings}


def assert_read(folder, boxes, codes=(), atol=0, **settings):
    annotations, found = read(folder, **settings)
    assert set(found) == set(codes), found
    np.testing.assert_allclose(annotations.objects.boxes, boxes, atol=atol)
    return found


@pytest.mark.parametrize("suffix", ["png", "tif", "bmp", "gif", "webp", "pgm"])
@pytest.mark.parametrize("values", [(1, 2), (128, 255), (254, 255), (1, 255)])
def test_lossless_formats(suffix, values, tmp_path):
    save(tmp_path / f"a.{suffix}", paint(*zip(values, [LEFT, RIGHT], strict=True)), lossless=True)
    assert_read(tmp_path, [LEFT, RIGHT])


@pytest.mark.parametrize("dtype", ["u2", ">u2", "i4", "u4", "i8", "f4", "f8"])
def test_deep_tiffs(dtype, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", paint((26001, LEFT), (26002, RIGHT), dtype=dtype))
    assert_read(tmp_path, [LEFT, RIGHT])


def test_16_bit_colours_alpha_alone_and_a_reordered_palette(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), paint(((3, 0, 0), LEFT), background=(0, 0, 0), dtype=np.uint16))
    save(tmp_path / "b.png", paint(((0, 0, 0, 255), LEFT), background=(0, 0, 0, 0)))
    indexed = Image.fromarray(paint((0, LEFT), background=1))
    indexed.putpalette([255, 255, 255, 0, 0, 0])
    save(tmp_path / "c.png", indexed)
    assert_read(tmp_path, [LEFT] * 3)


@pytest.mark.parametrize("value", [255, 100, (255, 255, 255), (200, 0, 0)], ids=str)
def test_two_levels_with_soft_edges_are_thresholded(value, tmp_path):
    pixels = paint((value, LEFT), background=np.zeros_like(value))
    image = Image.fromarray(pixels)
    for sigma in (0.5, 1, 3):
        save(tmp_path / f"blur {sigma}.png", blurred(pixels, sigma))
    for method in ("BILINEAR", "BICUBIC", "LANCZOS"):
        save(tmp_path / f"{method}.png", image.resize((200, 150), Image.Resampling[method]).resize(image.size))
    for quality in (30, 75, 95):
        save(tmp_path / f"{quality}.jpg", image, quality=quality)
    save(tmp_path / "was_jpeg.png", Image.open(tmp_path / "75.jpg"))
    save(tmp_path / "lossy.webp", image)
    save(tmp_path / "palette.gif", blurred(pixels))
    assert_read(tmp_path, [LEFT] * 12, ["soft_mask"], atol=2)


def test_painted_masks_stay_as_they_are(tmp_path):
    draw = np.random.default_rng(0)
    dots = np.zeros(SIZE, np.uint8)
    dots[::8, ::8] = np.arange(1, 193).reshape(12, 16)
    lines = np.zeros(SIZE, np.uint8)
    for number in range(1, 9):
        cv2.line(lines, (number * 10, 5), (120 - number * 9, 90), number * 30)
    tiles = np.kron(np.arange(1, 193, dtype=np.uint8).reshape(12, 16), np.ones((8, 8), np.uint8))
    centres = draw.uniform(0, SIZE, (250, 2))
    cells = np.linalg.norm(np.indices(SIZE).transpose(1, 2, 0)[:, :, None] - centres, axis=3).argmin(2)
    rings = paint((85, [10, 10, 60, 60]), (170, [14, 14, 52, 52]), (255, [18, 18, 44, 44]))
    outlined = paint((1, [9, 19, 32, 43]), (2, LEFT))

    for number, pixels in enumerate([dots, lines, tiles, cells.astype(np.uint8), rings, outlined]):
        save(tmp_path / f"{number}/a.png", pixels)
        annotations, found = read(tmp_path / str(number))
        _, areas = np.unique(pixels[pixels > 0], return_counts=True)
        assert annotations.objects.area.tolist() == areas.tolist() and "soft_mask" not in found, number


def test_what_is_no_mask_is_refused_for_its_true_cause(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (*SIZE, 3), np.uint8)
    y, x = np.indices(SIZE)
    two_objects = paint((120, LEFT), (255, RIGHT))
    cases = {
        "noise.png": (noise, "photo"),
        "clouds.jpg": (cv2.resize(noise[:9, :9], SIZE, interpolation=cv2.INTER_CUBIC), "photo"),
        "heat.png": ((255 * np.exp(-((x - 60) ** 2 + (y - 40) ** 2) / 200)).astype(np.uint8), "smooth map"),
        "depth.png": ((x // 3 + 50).astype(np.uint8), "smooth map"),
        "float.tif": ((x * y / 1e4).astype(np.float32), "smooth map"),
        "levels.png": (blurred(two_objects), "several levels"),
        "levels.jpg": (two_objects, "several levels"),
        "colours.jpg": (paint(((255, 0, 0), LEFT), ((0, 255, 0), RIGHT), background=(0, 0, 0)), "several levels"),
        "ids.jpg": (paint((1, LEFT), (2, RIGHT)), "too close together"),
    }
    for number, (name, (pixels, cause)) in enumerate(cases.items()):
        save(tmp_path / str(number) / name, pixels)
        assert cause in read(tmp_path / str(number))[1].get("unreadable_label_file", ""), name

    page = Image.fromarray(two_objects)
    save(tmp_path / "stack/a.tif", page, save_all=True, append_images=[page])
    assert "several pages" in read(tmp_path / "stack")[1]["unreadable_label_file"]


@pytest.mark.parametrize(
    ("background", "value", "shown"), [(PURPLE, YELLOW, "[68,1,84]"), (255, 0, "255"), (1, 2, "1")]
)
def test_a_background_that_is_not_0(background, value, shown, tmp_path):
    save(tmp_path / "a.png", paint((value, LEFT), background=background))
    save(tmp_path / "b.png", paint((value, RIGHT), background=background))
    save(tmp_path / "empty.png", paint(background=background))
    found = assert_read(tmp_path, [LEFT, RIGHT], ["mask_background"])
    assert found["mask_background"].endswith(f"the background is {shown}")
    assert_read(tmp_path, [LEFT, RIGHT], mask_background=background)


def test_jpeg_shifts_the_background_a_little(tmp_path):
    for name in ("a.jpg", "b.png", "c.jpg"):
        save(tmp_path / name, paint((YELLOW, LEFT), background=PURPLE), quality=40)
    assert_read(tmp_path, [LEFT] * 3, ["mask_background", "soft_mask"], atol=1)


def test_an_object_that_fills_one_mask_is_no_background(tmp_path):
    for name in "abc":
        save(tmp_path / f"{name}.png", paint((255, LEFT)))
    save(tmp_path / "d.png", paint(background=255))
    boxes = [LEFT, LEFT, LEFT, [0, 0, 128, 96]]
    assert "d.png" in assert_read(tmp_path, boxes, ["background_as_object"])["background_as_object"]
    assert_read(tmp_path, boxes, mask_background=0)


def test_a_sea_might_be_the_background_so_the_user_chooses(tmp_path):
    save(tmp_path / "a.png", paint((255, [0, 10, 128, 86])))
    assert_read(tmp_path, [[0, 10, 128, 86]], ["ambiguous_background"])
    assert_read(tmp_path, [[0, 10, 128, 86]], mask_background=0)
    assert_read(tmp_path, [[0, 0, 128, 10]], mask_background=255)


def test_an_inverted_mask_among_others_is_refused(tmp_path):
    for name in "abc":
        save(tmp_path / f"{name}.png", paint((255, LEFT)))
    save(tmp_path / "d.png", paint((0, LEFT), background=255))
    assert "d.png" in read(tmp_path)[1]["ambiguous_background"]


@pytest.mark.parametrize(
    ("common", "folders", "classes"),
    [
        ("masks", ["cat", "dog"], ["cat", "dog"]),
        ("masks/train", ["cat", "dog"], ["cat", "dog"]),
        ("masks", ["cat/train", "dog/train"], ["cat", "dog"]),
        ("masks", ["face_mask", "helmet"], ["face_mask", "helmet"]),
        ("masks/cat", ["."], ["cat"]),
        ("masks/val/cat", ["."], ["cat"]),
        ("face_masks/masks", ["."], ["thing"]),
        ("masks/pets/train_masks", ["."], ["thing"]),
        ("masks/pets/truth", ["."], ["thing"]),
        ("masks/pets/truth", ["day_1"], ["thing"]),
    ],
)
def test_a_folder_names_a_class_only_below_a_mask_folder(common, folders, classes, tmp_path):
    for folder in folders:
        save(tmp_path / common / folder / "a.png", paint((1, LEFT)))
    annotations, _ = read(tmp_path / common)
    assert list(annotations.categories.values()) == classes and len(annotations.images) == 1
