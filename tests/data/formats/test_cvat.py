import numpy as np
import pytest

from detkit.api.check import inspect
from detkit.data.formats.readers import subsets_of
from tests.data.formats.reading import boxes_of, masks_of, read_files
from tests.data.writers import write_images

BOX = '<box label="cat" xtl="10" ytl="20" xbr="30" ybr="26" {}/>'
SKELETON = """<skeleton label="pose" {}>
    <points label="nose" outside="0" occluded="0" points="11.00,21.00"/>
    <points label="ear" outside="0" occluded="1" points="15.00,25.00"/>
    <points label="tail" outside="1" occluded="0" points="50.00,40.00"/>
</skeleton>"""


def image(shapes, name="a.jpg", more=""):
    return f'<image id="0" name="{name}" width="64" height="48" {more}>{shapes}</image>'


def write(folder, body):
    path = folder / "annotations.xml"
    path.write_text(f"<annotations><version>1.1</version>{body}</annotations>")
    return path


def test_the_classes_come_in_the_order_of_the_labels(tmp_path):
    labels = """<label><name>dog</name></label><label><name>sunny</name><type>tag</type></label>
        <label><name>cat</name><attributes><attribute><name>age</name></attribute></attributes></label>
        <label><name>nose</name><parent>pose</parent></label>"""
    body = f"<meta><job><labels>{labels}</labels></job></meta>{image(BOX.format(''), 'frame_000001')}"
    annotations, found = read_files(write(tmp_path, body))
    assert list(annotations.categories.values()) == ["dog", "cat"] and found == {}
    assert boxes_of(annotations) == [("frame_000001.*", "cat", 10, 20, 20, 6)]


def test_shapes_turn_clockwise_about_their_centre(tmp_path):
    ellipse = '<ellipse label="cat" cx="32" cy="24" rx="20" ry="3" rotation="45"/>'
    annotations, found = read_files(write(tmp_path, image(BOX.format('rotation="90.00"') + ellipse)))
    assert boxes_of(annotations)[0] == ("a.jpg", "cat", 17, 13, 6, 20) and found == {}
    assert annotations.objects.has_mask.tolist() == [False, True]
    (mask,) = masks_of(annotations.with_objects(annotations.objects.has_mask))
    assert mask[34, 42] and not mask[14, 42]


def test_a_painted_mask_runs_along_rows_and_joins_its_group(tmp_path):
    painted = '<mask label="cat" rle="1, 3, 2" left="5" top="7" width="3" height="2" group_id="4"/>'
    polygon = '<polygon label="cat" points="20,20;22,20;22,22;20,22" group_id="4"/>'
    annotations, found = read_files(write(tmp_path, image(painted + polygon)))
    (mask,) = masks_of(annotations)
    assert np.argwhere(mask[:20]).tolist() == [[7, 6], [7, 7], [8, 5]] and mask.sum() == 7 and found == {}


def test_a_mask_past_the_edge_is_cut(tmp_path):
    painted = '<mask label="cat" rle="0, 16" left="-2" top="46" width="4" height="4"/>'
    annotations, _ = read_files(write(tmp_path, image(painted)))
    assert boxes_of(annotations) == [("a.jpg", "cat", 0, 46, 2, 2)]


def test_grouped_boxes_stay_apart(tmp_path):
    annotations, _ = read_files(write(tmp_path, image(BOX.format('group_id="1"') * 2)))
    assert len(annotations.objects) == 2


def test_a_skeleton_belongs_to_the_box_in_its_group_or_else_is_an_object(tmp_path):
    shapes = SKELETON.format('group_id="1"') + BOX.format('group_id="1"') + SKELETON.format("")
    annotations, found = read_files(write(tmp_path, image(shapes)))
    assert boxes_of(annotations) == [("a.jpg", "cat", 10, 20, 20, 6), ("a.jpg", "pose", 11, 21, 4, 4)]
    assert annotations.skeleton.names == ("nose", "ear", "tail") and found == {}
    assert annotations.objects.keypoints.tolist() == [[[11, 21, 2], [15, 25, 1], [0, 0, 0]]] * 2


@pytest.mark.parametrize(
    ("shape", "code", "words"),
    [
        ('<polyline label="lane" points="1,2;3,4"/>', "not_an_object", "<polyline> called 'lane'"),
        ('<points label="dot" points="1,2"/>', "not_an_object", "<points>"),
        ('<cuboid label="car"/>', "not_an_object", "<cuboid>"),
        ('<spline label="car"/>', "bad_entry", "<spline> is not a shape"),
        ('<box label="cat" xtl="1e308" rotation="9"/>', "bad_entry", "xtl is 1e+308"),
        ('<box label="cat" xtl="1"/>', "bad_entry", "ytl is missing"),
        ('<mask label="cat" rle="1, 9" left="5" top="7" width="3" height="2"/>', "bad_entry", "covers 10 pixels"),
        ('<mask label="cat" rle="0, 1" left="99" top="7" width="1" height="1"/>', "bad_entry", "outside the image"),
    ],
)
def test_what_is_left_out_is_reported(shape, code, words, tmp_path):
    annotations, found = read_files(write(tmp_path, image(shape + BOX.format(""))))
    assert len(annotations.objects) == 1 and list(found) == [code] and words in found[code]


def test_a_project_is_read_by_subset(tmp_path):
    path = write(tmp_path, image(BOX.format(""), more='subset="Train"') + image("", more='subset="Test"') + image(""))
    assert subsets_of("cvat", path) == ["Train", "Test", ""]
    for subset, name in [("Train", "Train/a.jpg"), ("Test", "Test/a.jpg"), ("", "a.jpg")]:
        assert [image.file_name for image in read_files(path, subset=subset)[0].images] == [name]
    path.write_text("<annotations")
    assert subsets_of("cvat", path) == []


def test_tracks_below_the_images_are_refused(tmp_path):
    _, found = read_files(write(tmp_path, image("") + '<track label="cat"/>'))
    assert "CVAT for video" in found["unreadable_file"]


def test_each_subset_of_a_project_finds_its_own_images(tmp_path):
    subsets = {"train": "Train", "val": "Validation"}
    for seed, subset in enumerate(subsets.values()):
        write_images(tmp_path / "images" / subset, seed)
    write(tmp_path, "".join(image(BOX.format(""), more=f'subset="{subset}"') for subset in subsets.values()))
    found = {split: annotations.images[0].path for split, annotations in inspect(tmp_path).repaired.items()}
    assert found == {split: tmp_path / "images" / subset / "a.jpg" for split, subset in subsets.items()}
