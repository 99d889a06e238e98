"""Each file is told for what it is, and none for a damaged file of another format."""

import json

import pytest

import detkit
from detkit.data.formats.recognise import HEAD_BYTES, LABEL_SUFFIXES, UnsupportedFormat, format_of

BOX = {"x": 1, "y": 2, "width": 3, "height": 4}
RESULT = {"from_name": "label", "original_width": 9, "original_height": 9, "value": BOX}
READ = [
    ("coco", "a.json", {"annotations": [{"image_id": 1, "attributes": {"shapes": 1, "coordinates": BOX}}]}),
    ("coco", "a.json", {"info": {"description": "ISAT"}, "images": [], "categories": [{"isthing": 1}]}),
    ("labelme", "a.json", {"shapes": [], "imagePath": "a.jpg"}),
    ("createml", "a.json", [{"image": "a.jpg", "annotations": [{"label": "cat", "coordinates": BOX}]}]),
    ("createml", "a.json", [{"imagefilename": "a.jpg", "annotation": []}]),
    ("label_studio", "a.json", [{"id": 1, "annotations": [{"result": [RESULT]}], "data": {"image": "a.jpg"}}]),
    ("label_studio", "a.json", {"result": [RESULT], "task": {"data": {"image": "a.jpg"}}}),
    ("label_studio", "a.json", [{"image": "a.jpg", "label": [BOX | {"original_width": 9, "original_height": 9}]}]),
    ("label_studio", "a.json", '[{"id": 1, "annotations": [{"result": [{"value": {"rle": [0, 1, '),
    ("voc", "a.XML", '<?xml version="1.0"?><!-- <annotations> --><annotation verified="no"/>'),
    ("cvat", "a.xml", "<annotations><meta><mode>interpolation</mode></meta><image/></annotations>"),
    ("table", "a.csv", "Boxes, by image\n\nFile Name;X Min;Y Min;X Max;Y Max;Class\n"),
    ("table", "a.csv", "ImageID,LabelName,Confidence,XMin,XMax,YMin,YMax\n1,/m/1,1,0.1,0.2,0.1,0.2"),
    ("table", "a.csv", "a.jpg,,,,,\nb.jpg,1,2,3,4,cat"),
    ("table", "gt.txt", "00000.ppm;774;411;815;446;11"),
    ("table", "a.txt", "image_id\tx1\ty1\tx2\ty2\n1\t2\t3\t4\t5"),
    ("yolo", "a.txt", "0 0.5 0.5 0.1 0.1"),
    ("yolo", "a.txt", "1,0.5,0.5,0.1,0.1"),
    ("yolo", "a.txt", "1 0,5 0,5 0,1 0,1"),
    ("yolo", "a.txt", "1,0,0,1,0,1,1,0,1"),
    ("yolo", "a.txt", "1 30 20 10 10"),
    ("yolo", "a.txt", "1,30,20,10,10"),
    ("yolo", "a.txt", "class x y w h\n1 0.5 0.5 0.1 0.1"),
    ("yolo", "a.txt", "1 0.1 0.1 0.5 0.1 0.5 0.5 0.1 oops"),
    ("yolo", "a.txt", "cat 0.5 0.5 0.1 0.1\n1 0.5 0.5 0.1 0.1"),
]
REFUSED = [
    ("VisDrone", "a.txt", "684,8,273,116,0,0,0,0\n406,119,265,70,1,4,0,1,"),
    ("VisDrone video", "a.txt", "1,0,593,43,174,190,0,0,0,0"),
    ("MOT", "gt.txt", "1,1,912,484,97,109,0,7,0.86"),
    ("ICDAR", "a.txt", "377,117,463,117,465,130,378,130,Theatre"),
    ("KITTI", "a.txt", "Car 0.00 0 -1.58 587.01 173.33 614.12 200.12 1.65 1.67 3.64 -0.65 1.71 46.70 -1.59"),
    ("Keras", "_annotations.txt", "a.jpg\nb c.jpg 1,2,30,40,0 5,6,70,80,1"),
    ("WIDER", "a.txt", "0--Parade/a.jpg\n1\n449 330 122 149 0 0 0 0 0 0 "),
    ("OIDv4", "a.txt", "Traffic light 1.5 2.5 30.0 40.0"),
    ("COCO panoptic", "a.json", {"images": [], "annotations": [{"segments_info": []}]}),
    ("ISAT", "a.json", {"info": {"description": "ISAT"}, "objects": []}),
    ("DeepFashion2", "a.json", {"item1": {"bounding_box": [], "category_id": 1}, "source": "user"}),
    ("Supervisely", "a.json", {"objects": [{"classTitle": "cat"}]}),
    ("Cityscapes", "a.json", {"imgHeight": 1, "objects": []}),
    ("Datumaro", "a.json", {"categories": {"label": {}}, "items": [{"annotations": []}]}),
    ("VoTT", "a.json", {"asset": {}, "regions": []}),
    ("CVAT for video", "a.xml", "<annotations><track><box/></track></annotations>"),
    ("dlib", "a.xml", "<dataset><images><image/></images></dataset>"),
    ("VIA's CSV", "a.csv", "filename,file_size,region_id,region_shape_attributes,region_attributes"),
    ("run lengths", "a.csv", "ImageId,EncodedPixels\na.jpg,1 2 3 4"),
    ("JSON Lines", "a.jsonl", {"file_name": "a.jpg", "objects": {"bbox": []}}),
    ("TFRecord", "a.tfrecord", ""),
    ("workbook", "a.xlsx", ""),
]
NO_LABELS = [
    ("a.json", [{"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4], "score": 0.5}]),
    ("a.csv", "file_name,class,score,x0,y0,x1,y1\na.jpg,cat,0.9,1,2,3,4"),
    ("a.csv", "epoch,train/box_loss,lr,box,cls\n1,0.5,0.5,0.1,0.1"),
    ("a.csv", "image,label\na.jpg,cat"),
    ("a.jsonl", {"step": 1, "loss_box": 0.5, "box": 0.2}),
    ("a.txt", "10,13,  16,30,  33,23,  30,61,  62,45,  59,119"),
    ("a.txt", "0.57273, 0.677385, 1.87446, 2.06253, 3.33843, 5.47434, 7.88282, 3.52778"),
    ("a.txt", "data/a 1 2 3.jpg\ndata/b.jpg"),
    ("a.txt", "000005\n000007"),
    ("a.txt", "000005 -1\n000007  1"),
    ("a.txt", ""),
    ("README.txt", "Each row has image xmin ymin xmax ymax class\nand so on, for each of the boxes"),
    ("a.xml", "<project><annotation/></project>"),
]


def told(folder, name, content, encoding="utf-8"):
    path = folder / name
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding)
    assert path.suffix.lower() in LABEL_SUFFIXES
    return format_of(path)


@pytest.mark.parametrize(("format", "name", "content"), READ)
def test_a_format_that_is_read(format, name, content, tmp_path):
    assert told(tmp_path, name, content) == told(tmp_path, name, content, "utf-16") == format


@pytest.mark.parametrize(("words", "name", "content"), REFUSED)
def test_a_format_that_is_refused_by_name(words, name, content, tmp_path):
    format = told(tmp_path, name, content)
    assert isinstance(format, UnsupportedFormat) and words in format.name


@pytest.mark.parametrize(("name", "content"), NO_LABELS)
def test_a_file_without_labels(name, content, tmp_path):
    assert told(tmp_path, name, content) is None


def test_panoptic_annotations_beyond_the_head(tmp_path):
    images = [{"file_name": "a" * HEAD_BYTES[".json"]}]
    told(tmp_path, "a.json", {"images": images, "annotations": [{"segments_info": []}]})
    (finding,) = detkit.check(tmp_path)["findings"]
    assert finding["level"] == "error" and "COCO panoptic" in finding["examples"][0]
