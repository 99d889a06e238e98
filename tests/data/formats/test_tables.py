import pytest

from detkit.data.formats.readers import subsets_of
from tests.data.formats.reading import boxes_of, read_files

HEADER = "filename,class,xmin,ymin,xmax,ymax\n"
CAT = ("a.jpg", "cat", 10, 20, 30, 5)
SAME_BOX = {
    "TensorFlow": "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,100,50,cat,10,20,40,25",
    "TensorFlow without a header": "a.jpg,100,50,cat,10,20,40,25",
    "RetinaNet": "empty.jpg,,,,,\na.jpg,10,20,40,25,cat",
    "VoTT": '"image","xmin","ymin","xmax","ymax","label"\n"a.jpg",10,20,40,25,"cat"',
    "makesense": "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height\n"
    "cat,10,20,30,5,a.jpg,100,50",
    "makesense without a header": "cat,10,20,30,5,a.jpg,100,50",
    "Kaggle": "image_id,width,height,x,y,w,h,label\na.jpg,100,50,10,20,30,5,cat",
    "a listed box": 'image,bbox,class_id,class_name\na.jpg,"[10.0, 20.0, 30.0, 5.0]",3,cat',
    "a centre": "img,category,x_centre,y_centre,width,height\na.jpg,cat,25,22.5,30,5",
    "the box's size beside its corners": "file,label,x1,y1,x2,y2,width,height\na.jpg,cat,10,20,40,25,30,5",
    "fractions": "path,width,height,label,XMin,XMax,YMin,YMax\na.jpg,100,50,cat,0.1,0.4,0.4,0.5",
    "pandas' index": ",name,class,xmin,ymin,xmax,ymax\n0,a.jpg,cat,10.000,20.000,40.000,25.000",
    "a spreadsheet": "sep=;\nBoxes;;\nDrawn by Ann, in May\n;;\n;Y Max (px);LABEL;x_min;Photo;Y min;X max\n;;\n"
    ";25,0; cat ;10;a.jpg;20;40,00\n\n",
    "tabs": "filename\tclass\tleft\ttop\tright\tbottom\na.jpg\tcat\t10\t20\t40\t25",
    "joined tables": f"{HEADER}{HEADER}a.jpg,cat,10,20,40,25",
}


def read(folder, text, **settings):
    (folder / "boxes.csv").write_text(text)
    return read_files(folder / "boxes.csv", **settings)


@pytest.mark.parametrize("tool", SAME_BOX)
def test_each_layout_gives_the_same_box(tool, tmp_path):
    annotations, found = read(tmp_path, SAME_BOX[tool])
    assert boxes_of(annotations) == [CAT] and found == {}


def test_automl_has_splits_and_fractions(tmp_path):
    rows = "TRAIN,gs://b/a.jpg,cat,0.1,0.2,,,0.3,0.5,,\nTEST,gs://b/b.jpg,cat,0.1,0.2,0.3,0.2,0.3,0.5,0.1,0.5"
    for subset, name in [("TRAIN", "a"), ("TEST", "b")]:
        annotations, found = read(tmp_path, rows, subset=subset)
        assert boxes_of(annotations) == [(f"gs://b/{name}.jpg", "cat", 1000, 2000, 2000, 3000)] and found == {}
    assert subsets_of("table", tmp_path / "boxes.csv") == ["TRAIN", "TEST"]


def test_open_images_has_ids_and_groups(tmp_path):
    text = "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax,IsGroupOf\n"
    annotations, found = read(tmp_path, text + "00a,x,/m/1,1,0,1,0,0.5,1\n00a,x,/m/1,1,0,1,0,0.4,-1")
    assert annotations.objects.crowd.tolist() == [True, False] and found == {}
    assert boxes_of(annotations)[0] == ("00a.*", "/m/1", 0, 0, 10000, 5000)


@pytest.mark.parametrize(
    ("text", "settings", "words"),
    [
        ('image,label,bbox\na.jpg,cat,"[10, 20, 40, 25]"', {"box_format": "xyxy"}, "may be corners"),
        ("Bild;Art;links;oben;rechts;unten\na.jpg;cat;10;20;40;25", {"box_format": "xyxy"}, "links, oben"),
        ("a.jpg,10,20,30,5,cat", {"box_format": "xywh"}, "no header"),
        (
            "image,label,x,y,w,h,img_w,img_h\na.jpg,cat,.25,.45,.3,.1,100,50",
            {"box_format": "cxcywh"},
            "or the centre",
        ),
        ("image,x,y,w,h,kind\na.jpg,10,20,30,5,cat", {"class_attribute": "Kind"}, "other columns are kind"),
        ("image,x,y,w,h,source\na.jpg,10,20,30,5,farm", {"default_class": "cat"}, "data.default_class"),
        ("image,x,y,w,h,class,label\na.jpg,10,20,30,5,pet,cat", {"class_attribute": "label"}, "class, label"),
    ],
)
def test_a_doubt_is_refused_until_a_setting_settles_it(text, settings, words, tmp_path):
    ((code, example),) = read(tmp_path, text)[1].items()
    assert code.startswith("ambiguous") and words in example
    annotations, found = read(tmp_path, text, **settings)
    assert boxes_of(annotations) == [CAT] and found == {}


@pytest.mark.parametrize(
    ("cells", "box"),
    [
        ("1.200,5;2;1.300;4", (1200.5, 2, 99.5, 2)),
        ("1,200.5;2;1,300;4", (1200.5, 2, 99.5, 2)),
        ("1 200;2;1'300;4", (1200, 2, 100, 2)),
        ("1,250;2,5;3;4", (1.25, 2.5, 1.75, 1.5)),
    ],
)
def test_the_other_numbers_tell_thousands_from_decimals(cells, box, tmp_path):
    annotations, found = read(tmp_path, f"{HEADER.replace(',', ';')}a.jpg;cat;{cells}")
    assert boxes_of(annotations) == [("a.jpg", "cat", *box)] and found == {}


@pytest.mark.parametrize(
    ("row", "code", "words"),
    [
        ('a.jpg,cat,"1,200",2,1300,4', "bad_entry", "may be 1.200 or 1200"),
        ("a.jpg,cat,1,5,2,30,40", "bad_entry", "line 3: it has 7 cells"),
        ("a.jpg,cat,1,2,30", "bad_entry", "ymax is missing"),
        ("a.jpg,cat,1,two,30,40", "bad_entry", "ymin is 'two'"),
        (",cat,1,2,30,40", "bad_entry", "name is missing"),
        ('a.jpg,"cat,1,2,30,40\na.jpg,cat,1,2,30,40', "unreadable_file", "line 3 has a stray quote"),
        ("a.jpg,,1,2,30,40", "no_class", "on line 3"),
        ("b.jpg,No finding,NaN,NaN,NaN,NaN", "not_an_object", "'No finding' without a box"),
        ("Total,,11,22,70,65", "not_an_object", "Total"),
        ("Checked by Ann", "not_an_object", "Ann"),
    ],
)
def test_a_row_that_gives_no_object_is_reported(row, code, words, tmp_path):
    _, found = read(tmp_path, f"{HEADER}a.jpg,cat,10,20,40,25\n{row}")
    assert list(found) == [code] and words in found[code]


def test_geometry_that_is_dropped_is_reported(tmp_path):
    _, found = read(tmp_path, "image,label,cx,cy,w,h,angle,nose_x,rotation,note\na.jpg,cat,9,9,4,4,30,8,0,x")
    assert [line.split()[-1] for line in found["unread_geometry"].splitlines()] == ["'angle'", "'nose_x'"]

    annotations, found = read(tmp_path, "image,label,x1,y1,x2,y2,x3,y3,x4,y4\na.jpg,cat,10,22,30,20,40,23,20,25")
    assert boxes_of(annotations) == [CAT] and found == {} and annotations.has_rotated_boxes()


def test_several_boxes_in_a_cell(tmp_path):
    text = "image_name,BoxesString\na.jpg,10 20 40 25;1 2 3 4\nb.jpg,no_box"
    annotations, found = read(tmp_path, text, box_format="xyxy", default_class="cat")
    assert boxes_of(annotations) == [CAT, ("a.jpg", "cat", 1, 2, 2, 2)] and len(annotations.images) == 2 and not found


def test_a_table_for_each_image(tmp_path):
    header = "class,xmin,ymin,xmax,ymax\n"
    for stem, text in {"a": f"{header}cat,10,20,40,25", "b": header, "c": "", "d": "what,is,this"}.items():
        (tmp_path / f"{stem}.csv").write_text(text)
    annotations, found = read_files(*sorted(tmp_path.iterdir()))
    assert [image.file_name for image in annotations.images] == ["a.*", "b.*", "c.*"]
    assert boxes_of(annotations) == [("a.*", *CAT[1:])] and "what,is,this" in found["unreadable_label_file"]
