"""Geometry inside a file is either used or reported."""

import math

import numpy as np
import pytest
from pycocotools import mask as codec

from detkit.api.check import inspect
from detkit.data.formats.common.outlines import rotated_rectangle
from tests.data.writers import write_text
from tests.helpers import write_image

# A box of 20 x 10 around (32, 24), and the box that encloses it once it is turned.
ANGLE = math.atan2(3, 4)
DEGREES = math.degrees(ANGLE)
UPRIGHT = [22, 19, 20, 10]
ENCLOSING = [21, 14, 22, 20]
OUTLINE = rotated_rectangle(32, 24, 20, 10, ANGLE)
BNDBOX = "<bndbox><xmin>23</xmin><ymin>20</ymin><xmax>42</xmax><ymax>29</ymax></bndbox>"


def read(folder, name, content, *overrides):
    """The objects of one label file, and each finding's examples as one text."""
    write_image(folder / "a.jpg")
    write_text(folder / name, content)
    inspection = inspect(folder / name if name == "train.json" else folder, overrides=overrides)
    found = {finding.code: " ".join(finding.examples) for finding in inspection.findings}
    return inspection.repaired.get("train"), found


def coco(folder, fields, *overrides):
    document = {
        "images": [{"id": 1, "file_name": "a.jpg", "height": 48, "width": 64}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1} | fields],
    }
    return read(folder, "train.json", document, *overrides)


def voc(folder, shapes):
    return read(folder, "a.xml", f"<annotation><object><name>cat</name>{shapes}</object></annotation>")


def labelme(folder, kind, points):
    return read(folder, "a.json", {"shapes": [{"label": "cat", "shape_type": kind, "points": points}]})


def bdd100k(folder, labels, *overrides):
    return read(folder, "train.json", [{"name": "a.jpg", "labels": labels}], *overrides)


def box_of(train):
    (box,) = train.objects.boxes.round(3).tolist()
    return box


def points_xml(*points):
    return "<polygon>" + "".join(f"<pt><x>{x}</x><y>{y}</y></pt>" for x, y in points) + "</polygon>"


def test_a_positive_angle_turns_clockwise_on_screen():
    assert rotated_rectangle(0, 0, 4, 2, math.pi / 2) == [1, -2, 1, 2, -1, 2, -1, -2]


@pytest.mark.parametrize(
    ("fields", "overrides"),
    [
        ({"bbox": UPRIGHT, "attributes": {"occluded": False, "rotation": DEGREES}}, []),
        ({"bbox": UPRIGHT, "attributes": {"rotation": str(360 - DEGREES)}}, []),
        ({"bbox": [22, 19, 42, 29], "attributes": {"rotation": DEGREES}}, ["data.box_format=xyxy"]),
        ({"bbox": [32, 24, 20, 10, DEGREES]}, ["data.box_format=cxcywh"]),
        ({"bbox": [*UPRIGHT, -ANGLE]}, ["data.box_format=xywh"]),
        ({"bbox": [32, 24, 20, 10, DEGREES], "segmentation": [OUTLINE]}, []),
    ],
)
def test_cocos_rotated_boxes_become_masks(fields, overrides, tmp_path):
    train, found = coco(tmp_path, fields, *overrides)
    assert box_of(train) == ENCLOSING and found == {} and train.has_rotated_boxes()
    assert train.masks[0].area() == pytest.approx(200, abs=0.01)


@pytest.mark.parametrize("attributes", [{"rotation": 0.0}, {"rotation": "left"}, {}, [1, 2], None, "text"])
def test_other_attributes_turn_nothing(attributes, tmp_path):
    train, found = coco(tmp_path, {"bbox": UPRIGHT, "attributes": attributes, "isbbox": True, "angle": 0})
    assert box_of(train) == UPRIGHT and found == {}


@pytest.mark.parametrize(
    ("fields", "code", "cause"),
    [
        ({"bbox": [*UPRIGHT, 30]}, "bad_box", "data.box_format=cxcywh"),
        ({"bbox": [*UPRIGHT, 0.9]}, "bad_box", "a score or an angle"),
        ({"bbox": [40, 19, -20, 10], "attributes": {"rotation": 30}}, "bad_box", "-20"),
        ({"bbox": UPRIGHT, "rbbox": [32, 24, 20, 10, 1]}, "unread_geometry", "`rbbox`"),
        ({"bbox": UPRIGHT, "angle": 30}, "unread_geometry", "`angle`"),
        ({"bbox": UPRIGHT, "face_kpts": [1, 2, 2]}, "unread_geometry", "`face_kpts`"),
    ],
)
def test_what_cocos_reader_cannot_use_is_named(fields, code, cause, tmp_path):
    assert cause in coco(tmp_path, fields)[1][code]


def test_panoptic_is_refused_by_name(tmp_path):
    _, found = coco(tmp_path, {"segments_info": [{"bbox": UPRIGHT}]}, "data.format=coco")
    assert len(found) == 1 and "COCO panoptic" in str(found)


@pytest.mark.parametrize(
    "shapes",
    [
        f"<robndbox><cx>32</cx><cy>24</cy><w>20</w><h>10</h><angle>{ANGLE}</angle></robndbox>",
        f"{BNDBOX}<attributes><attribute><name>rotation</name><value>{DEGREES}</value></attribute></attributes>",
    ],
)
def test_vocs_rotated_boxes_become_masks(shapes, tmp_path):
    train, found = voc(tmp_path, shapes)
    assert box_of(train) == ENCLOSING and found == {} and train.masks[0].parts[0].ravel() == pytest.approx(OUTLINE)


@pytest.mark.parametrize(
    "shapes",
    [
        f"{BNDBOX}<polygon><x1>23</x1><y1>20</y1><x2>43</x2><y2>20</y2><x3>43</x3><y3>30</y3></polygon>",
        f"{BNDBOX.upper()}<Polygon><X1>23</X1><X2>43</X2><X3>43</X3><Y1>20</Y1><Y2>20</Y2><Y3>30</Y3></Polygon>",
        "<deleted>0</deleted><parts><hasparts>1,2</hasparts></parts>" + points_xml((22, 19), (42, 19), (42, 29)),
    ],
)
def test_vocs_polygons_are_read(shapes, tmp_path):
    train, found = voc(tmp_path, shapes)
    ((_, entry),) = train.entries()
    assert box_of(train) == UPRIGHT and found == {}
    assert entry.mask.parts[0].tolist() == [[22, 19], [42, 19], [42, 29]]


@pytest.mark.parametrize(
    ("shapes", "tag"),
    [
        ("<type>bounding_box</type>" + points_xml((22, 19), (42, 19), (42, 29), (22, 29)), None),
        (f"{BNDBOX}<polygon/><keypoints/><angle>0.0</angle>", None),
        (f"<part><name>head</name>{BNDBOX.replace('42', '30')}</part>{BNDBOX}", "<part>"),
        (f"{BNDBOX}<point><x>30</x><y>25</y></point>", "<point>"),
        (f"{BNDBOX}<keypoints><keypoint name='nose' x='30' y='25'/></keypoints>", "<keypoints>"),
        (f"{BNDBOX}{BNDBOX.replace('42', '30')}", "<bndbox>"),
        (BNDBOX.replace("</bndbox>", "<angle>0.5</angle></bndbox>"), "<angle>"),
        (f"{BNDBOX}</object>{BNDBOX}<object><deleted>1</deleted>", "outside any <object>"),
        (
            "<segm><box><xmin>22</xmin><ymin>19</ymin><xmax>42</xmax><ymax>29</ymax></box><mask>a.png</mask></segm>",
            "<segm>",
        ),
    ],
)
def test_vocs_other_geometry_is_reported(shapes, tag, tmp_path):
    train, found = voc(tmp_path, shapes)
    assert box_of(train) == UPRIGHT and not train.has_masks()
    assert tag in found["unread_geometry"] if tag else found == {}


def test_a_voc_polygon_that_lacks_a_coordinate_is_an_error(tmp_path):
    _, found = voc(tmp_path, f"{BNDBOX}<polygon><x1>23</x1><y1>20</y1><x2>43</x2></polygon>")
    assert "y2 in <polygon> is missing" in found["bad_entry"]


@pytest.mark.parametrize("kind", ["rotation", "oriented_rectangle"])
def test_labelmes_turned_boxes_keep_their_outline(kind, tmp_path):
    train, found = labelme(tmp_path, kind, np.reshape(OUTLINE, (4, 2)).tolist())
    assert box_of(train) == ENCLOSING and train.objects.area == pytest.approx(200) and found == {}


def test_an_unknown_labelme_shape_is_no_polygon(tmp_path):
    assert "'cuboid'" in labelme(tmp_path, "cuboid", [[1, 1], [9, 1], [9, 9], [1, 9]] * 2)[1]["bad_mask"]


@pytest.mark.parametrize("corners", [3, 4])
def test_vias_open_lines_are_closed_and_reported(corners, tmp_path):
    shape = {"name": "Polyline ", "all_points_x": [1, 9, 9, 1][:corners], "all_points_y": [2, 2, 7, 2][:corners]}
    regions = [{"shape_attributes": shape, "region_attributes": {"kind": "cat"}}]
    train, found = read(tmp_path, "train.json", {"a": {"filename": "a.jpg", "regions": regions}})
    assert box_of(train) == [1, 2, 8, 5] and list(found) == (["open_outline"] if corners == 3 else [])


@pytest.mark.parametrize(
    ("overrides", "last"),
    [
        ([], [("truck", True)]),
        (["data.rename_classes.trailer=trailer"], [("trailer", False)]),
        (["data.rename_classes.trailer=truck"], [("truck", False)]),
        (["data.keep_classes=[truck, trailer]"], [("trailer", False)]),
        (["data.drop_classes=[trailer]"], []),
    ],
)
def test_bdds_ignored_classes_are_crowd_regions_unless_a_rule_names_them(overrides, last, tmp_path):
    labels = [
        {"category": "truck", "box2d": {"x1": 22, "y1": 19, "x2": 41, "y2": 28}},
        {"category": "trailer", "box2d": {"x1": 1, "y1": 1, "x2": 9, "y2": 9}},
    ]
    train, found = bdd100k(tmp_path, labels, *overrides)
    objects = [(train.categories[entry.category], entry.crowd) for _, entry in train.entries()]
    assert objects == [("truck", False), *last] and train.objects.boxes[0].tolist() == UPRIGHT
    assert list(found) == ([] if overrides else ["ignored_class"])


def test_bdds_rle_is_a_mask_and_its_graph_is_reported(tmp_path):
    pixels = np.zeros((48, 64), np.uint8, order="F")
    pixels[19:29, 22:42] = 1
    rle = {"size": [48, 64], "counts": codec.encode(pixels)["counts"].decode()}
    train, found = bdd100k(tmp_path, [{"category": "car", "box2d": None, "rle": rle, "graph": {"nodes": []}}])
    assert box_of(train) == UPRIGHT and train.has_masks() and "`graph`" in found["unread_geometry"]
