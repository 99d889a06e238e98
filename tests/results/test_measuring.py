import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import detkit
from detkit.cli.main import main
from detkit.drawing.picture import class_colour
from detkit.inference.predictions import Masks, Prediction
from detkit.map_files import id_map
from detkit.structures.masks import Bitmap


def table(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


def squares(corners, side=12, size=(200, 200)):
    boxes = np.array([[x, y, x + side, y + side] for x, y in corners], np.float32)
    masks = Masks([lambda x=x, y=y: Bitmap(x, y, np.ones((side, side), bool)) for x, y in corners], size)
    count = len(corners)
    return Prediction(size, boxes, np.full(count, 0.9, np.float32), np.zeros(count, int), ["cell"] * count, masks, 0.9)


@pytest.mark.parametrize("written", ["0.002mm", "0,002 mm", "2e-3mm/px"])
def test_the_table_is_in_the_users_unit_and_agrees_with_the_id_maps(written, run, photo_file):
    flags = ["--pixel-size", written, "--csv", "--id-maps", "--out", "out"]
    assert main(["predict", "--checkpoint", str(run.checkpoint), str(photo_file), *flags]) == 0

    rows, ids = table("out/predictions.csv"), np.asarray(Image.open(f"out/id_maps/{photo_file.stem}.png"))
    assert ids.dtype == np.uint16 and (ids == 1).sum() == int(rows[0]["mask_area"])
    for row in rows:
        assert float(row["area"]) == pytest.approx(int(row["mask_area"]) * 4e-6, rel=1e-3) and row["unit"] == "mm"
        assert (ids == int(row["object_id"])).sum() <= int(row["mask_area"])
    (counts,) = table("out/images.csv")
    by_class = [int(counts[f"count_{name}"]) for name in detkit.load(run.checkpoint).classes]
    assert int(counts["count"]) == len(rows) == sum(by_class)


@pytest.mark.parametrize("written", ["0", "-1um", "um", "1,000nm", "nan", "1=A1"])
def test_a_pixel_size_that_is_none_or_ambiguous_is_refused(written, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["predict", "--checkpoint", "any", "a.png", f"--pixel-size={written}"])
    assert "such as 0.65um" in capsys.readouterr().err


def test_in_an_id_map_the_surer_object_wins(tmp_path):
    (tmp_path / "ids.png").write_bytes(id_map(squares([(10, 10), (16, 10)])))
    assert np.bincount(np.asarray(Image.open(tmp_path / "ids.png")).ravel())[1:].tolist() == [144, 72]


def test_which_objects_touch_the_border():
    rows = squares([(0, 50), (1, 50), (50, 188), (187, 187)]).rows()
    assert [row["touches_border"] for row in rows] == [True, False, True, False]


def test_a_dense_scene_gets_a_colour_for_each_object_and_only_one_caption():
    corners = [(x, y) for x in range(10, 190, 24) for y in range(30, 190, 24)]
    found, black = squares(corners), np.zeros((200, 200, 3), np.uint8)
    picture = np.asarray(found.plot(black))
    assert len({tuple(picture[y + 11, x + 6]) for x, y in corners}) == len(corners)
    assert not any(picture[y + 6, x + 6].any() for x, y in corners)
    assert picture[:28, :60].any() and not picture[:28, 100:].any()

    overruled = np.asarray(found.plot(black, colours="class", outlines=False, captions=True))
    assert {tuple(overruled[y + 6, x]) for x, y in corners[-3:]} == {class_colour(0)} and overruled[:28, 100:].any()
    assert all(overruled[y + 6, x + 6].any() for x, y in corners)
