import cv2
import numpy as np
import pytest
from pycocotools.coco import COCO
from skimage.measure import regionprops

from detkit.structures.masks import Bitmap, Polygons
from detkit.structures.measurements import Measurements, PixelSize, convex_iou, corners_of, rotated_box
from tests.helpers import SHARED, needs_shared

PIXEL = PixelSize.square()


def drawn(box, size=(300, 300)):
    return Polygons((corners_of(np.array(box, float)),)).rasterise(size, size)


def assert_as_regionprops(pixels):
    (region,) = regionprops(pixels.astype(np.uint8))
    ours = Measurements.of_mask(Bitmap.crop(pixels), PIXEL)
    theirs = region.area, region.equivalent_diameter_area, region.feret_diameter_max
    assert ours[:3] == pytest.approx(theirs, rel=0.01)
    if region.eccentricity > 0.1:  # its orientation is anticlockwise, from the y axis
        assert (ours.angle + np.degrees(region.orientation)) % 180 == pytest.approx(90, abs=0.01)


@pytest.mark.parametrize("seed", range(10))
def test_blobs_measure_as_in_scikit_image(seed):
    noise = np.random.default_rng(seed).random((8, 8))
    assert_as_regionprops(cv2.resize(noise, (120, 70), interpolation=cv2.INTER_CUBIC) > 0.8)


@needs_shared
@pytest.mark.parametrize("name", ["cells", "worms"])
def test_real_masks_measure_as_in_scikit_image(name):
    truth = COCO(SHARED / "data/sets" / name / "val.json")
    for annotation in list(truth.anns.values())[::4]:
        assert_as_regionprops(Bitmap.crop(truth.annToMask(annotation)).pixels)


@pytest.mark.parametrize("degrees", [0, 17, -35, 60, -90])
def test_a_drawn_box_gives_its_sides_and_its_angle_back(degrees):
    mask = drawn([150, 140, 200, 40, degrees])
    assert rotated_box(mask) == pytest.approx([150, 140, 200, 40, degrees], abs=1.2)
    measured = Measurements.of_mask(mask, PixelSize.square(0.5, "um"))
    assert measured[:4] == pytest.approx([2000, 50.46, np.hypot(100, 20), 20], rel=0.03)
    assert np.cos(np.radians(measured.angle - degrees)) ** 2 > 0.9999


def test_oblong_pixels_and_the_smallest_masks():
    oblong = PixelSize(np.diag([1.0, 10.0]), "m")
    assert Measurements.of_mask(Bitmap(3, 4, np.ones((10, 20), bool)), oblong)._asdict() == pytest.approx(
        {"area": 2000, "diameter": 50.46, "length": 101.79, "width": 20, "angle": 90}, abs=0.01
    )
    assert Measurements.of_box(np.array([0, 0, 20, 10]), oblong) == pytest.approx((2000, 50.46, 100, 20, 90), abs=0.01)
    assert Measurements.of_mask(Bitmap(0, 0, np.ones((1, 1), bool)), PIXEL).length == 1
    assert Measurements.of_mask(Bitmap(0, 0, np.zeros((2, 2), bool)), PIXEL) == (0, 0, 0, 0, 0)


def test_the_iou_of_rotated_boxes_is_that_of_their_pixels():
    random = np.random.default_rng(0)
    for _ in range(20):
        boxes = random.uniform([130, 130, 100, 30, -90], [170, 170, 200, 90, 90], (2, 5))
        one, other = (drawn(box).to_array((300, 300)) for box in boxes)
        far_out = [corners_of(box) + 100_000 for box in boxes]
        assert convex_iou(*far_out) == pytest.approx((one & other).sum() / (one | other).sum(), abs=0.01)
        assert convex_iou(far_out[0], far_out[0]) == pytest.approx(1, abs=1e-4)
