"""GeoJSON in and out, and mosaics."""

import json
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import rasterio
from PIL import Image
from rasterio import Affine
from rasterio.features import rasterize
from rasterio.warp import transform_geom
from rasterio.windows import Window

import detkit
from detkit.api.check import inspect
from detkit.cli.main import main
from detkit.config.model import InputConfig
from detkit.config.resolver import load_config
from detkit.data.images.decoding import read_image
from detkit.data.images.geo import Georeference, block_path
from detkit.data.preparation import check_training_data
from detkit.data.seen import NOTHING_SEEN
from detkit.errors import DataError
from detkit.inference.fusion import box_iou
from detkit.weights.file import read_checkpoint, write_checkpoint
from tests.engine.recipes import TINY
from tests.helpers import findings

UTM = "EPSG:32633", Affine(0.5, 0, 500_000, 0, -0.5, 5_000_000)
PLACES = {
    "utm": UTM,
    "degrees": ("EPSG:4326", Affine(1e-5, 0, -71.1, 0, -1e-5, 60)),
    "rotated": ("EPSG:3857", Affine.translation(1e6, 8_399_738) @ Affine.rotation(25) @ Affine.scale(2, -2)),
}


def write_geotiff(path, pixels, crs=UTM[0], transform=UTM[1], size=None, at=(0, 0), **options):
    """With `size`, the rest of the file has no data, and takes no room."""
    height, width = size or pixels.shape[:2]
    path.parent.mkdir(parents=True, exist_ok=True)
    layout = {"count": pixels.shape[2], "dtype": pixels.dtype, "tiled": True, "sparse_ok": True}
    with rasterio.open(path, "w", "GTiff", width, height, crs=crs, transform=transform, **layout, **options) as file:
        window = Window(at[1], at[0], pixels.shape[1], pixels.shape[0])
        file.write(pixels.transpose(2, 0, 1), window=window)
    return path


def feature(x, y, side, name="roof"):
    ring = [UTM[1] @ point for point in [(x, y), (x + side, y), (x + side, y + side), (x, y + side), (x, y)]]
    return {"type": "Feature", "properties": {"Class": name}, "geometry": {"type": "Polygon", "coordinates": [ring]}}


def write_layer(path, features, crs="urn:ogc:def:crs:EPSG::32633"):
    stated = {"crs": {"type": "name", "properties": {"name": crs}}} if crs else {}
    path.write_text(json.dumps({"type": "FeatureCollection", **stated, "features": features}))


def noise(side, bands=3):
    return np.random.default_rng(0).integers(0, 256, (side, side, bands), np.uint8)


@pytest.fixture(scope="module")
def photo(photo_file):
    return np.asarray(Image.open(photo_file))


@pytest.mark.parametrize("place", PLACES)
def test_gdal_puts_the_geojson_on_the_very_pixels_and_it_reads_back(place, run, photo, tmp_path):
    crs, transform = PLACES[place]
    image = write_geotiff(tmp_path / "map/field.tif", photo, crs, transform)
    assert main(["predict", "--checkpoint", str(run.checkpoint), str(image), "--geojson", "--out", "out"]) == 0

    text = Path("out/field.geojson").read_text()
    masks = np.asarray(detkit.load(run.checkpoint)(image).masks)
    assert len(masks) > 0
    for one, mask in zip(json.loads(text)["features"], masks, strict=True):
        burnt = rasterize([transform_geom("EPSG:4326", crs, one["geometry"])], mask.shape, transform=transform)
        assert (burnt == mask).all()
        # At 60 degrees north, a degree of longitude is half as long, and Web Mercator doubles all lengths.
        square_metres = {"utm": 0.25, "degrees": 0.558 * 1.114, "rotated": 1}[place]
        assert one["properties"]["area"] == pytest.approx(mask.sum() * square_metres, rel=0.005)
        assert one["properties"]["unit"] == "m"

    image.with_suffix(".geojson").write_text(text)
    assert detkit.evaluate(data=image.parent, detections="out/predictions.json")["segm"]["AP"] == pytest.approx(100)


def test_holes_pieces_and_each_way_to_state_coordinates(tmp_path):
    write_geotiff(tmp_path / "a.tif", noise(100))
    holed, parts = feature(10, 10, 40), feature(60, 60, 10, "shed")
    holed["geometry"]["coordinates"] += feature(20, 20, 10)["geometry"]["coordinates"]
    pieces = [one["geometry"]["coordinates"] for one in (parts, feature(80, 80, 10))]
    parts["geometry"] = {"type": "MultiPolygon", "coordinates": pieces}
    point = {"type": "Feature", "properties": None, "geometry": {"type": "Point", "coordinates": [1, 2]}}
    lon_lat = [one | {"geometry": transform_geom(UTM[0], "EPSG:4326", one["geometry"])} for one in (holed, parts)]

    for features, crs in [([holed, parts], "EPSG:32633"), ([holed, parts], None), (lon_lat, None)]:
        write_layer(tmp_path / "a.geojson", [*features, point], crs)
        inspection = inspect(tmp_path)
        labels = inspection.repaired["train"]
        assert labels.objects.boxes.tolist() == [[10, 10, 40, 40], [60, 60, 30, 30]]
        assert [labels.masks[row].rasterise((100, 100), (100, 100)).area() for row in (0, 1)] == [1500, 200]
        assert labels.class_counts() == {"roof": 1, "shed": 1}
        assert "not_an_object" in [finding.code for finding in inspection.findings]


def test_one_layer_labels_all_the_images_that_it_covers(tmp_path):
    for tile in range(3):
        write_geotiff(tmp_path / f"{tile}.tif", noise(100) + tile, transform=UTM[1] @ Affine.translation(100 * tile, 0))
    diamond = feature(0, 0, 1)
    diamond["geometry"]["coordinates"] = [[UTM[1] @ point for point in [(110, 60), (130, 80), (110, 100), (90, 80)]]]
    write_layer(tmp_path / "roofs.geojson", [feature(10, 10, 20), feature(90, 10, 20), diamond, feature(900, 0, 20)])

    inspection = inspect(tmp_path)
    labels = inspection.repaired["train"]
    assert [(image.path.name, entry.box, entry.crowd) for image, entry in labels.entries()] == [
        ("0.tif", (10, 10, 20, 20), False),
        ("0.tif", (90, 10, 10, 20), False),
        ("0.tif", (90, 70, 10, 20), True),  # an eighth of the diamond
        ("1.tif", (0, 10, 10, 20), False),
        ("1.tif", (0, 60, 30, 40), False),
    ]
    assert len(labels.images) == 2 and not inspection.findings.errors()
    assert findings(tmp_path)["beyond_the_images"]["count"] == 1
    assert len(inspect(tmp_path, overrides=["data.images_without_labels=background"]).repaired["train"].images) == 3

    write_layer(tmp_path / "roofs.geojson", [feature(10, 10, 20)], "EPSG:32634")
    assert "check the coordinate systems" in findings(tmp_path)["unreadable_label_file"]["examples"][0]


@pytest.mark.parametrize(("dtype", "missing"), [("float32", -10000), ("int16", -10000), ("uint16", 60000)])
def test_a_files_own_no_data_value_does_not_decide_the_levels(dtype, missing, tmp_path):
    heights = (noise(100, bands=1).astype(dtype) + 1000).astype(dtype)
    heights[:, :40] = missing
    path = write_geotiff(tmp_path / "a.tif", heights, nodata=missing)
    for file in (path, block_path(path, (0, 0, 80, 80))):
        pixels = read_image(file, InputConfig(white_level="per_image"))
        assert not pixels[:, :40].any() and np.ptp(pixels[:, 40:]) > 40


def test_labels_on_a_map_need_an_image_on_one(tmp_path):
    Image.fromarray(noise(100)).save(tmp_path / "a.png")
    write_layer(tmp_path / "a.geojson", [feature(10, 10, 40)])
    assert "a.png has no place on a map" in findings(tmp_path)["unreadable_label_file"]["examples"][0]
    assert Georeference.of(tmp_path / "a.png") is None


def test_one_mosaic_trains_in_blocks_and_is_scored_on_others(tmp_path):
    write_geotiff(tmp_path / "data/site.tif", noise(1200), size=(14_000, 14_000), at=(2000, 3000))
    corners = [(3000 + x, 2000 + y) for x in range(20, 1150, 130) for y in range(20, 1150, 130)]
    write_layer(tmp_path / "data/roofs.geojson", [feature(x, y, 30) for x, y in corners])

    splits = check_training_data(load_config("quickstart", [], tmp_path / "data"))
    assert 16 <= len(splits.train.images) + len(splits.val.images) <= 36 and splits.is_held_out
    assert {image.path for image in splits.train.images}.isdisjoint(image.path for image in splits.val.images)
    assert splits.train.objects.area.sum() + splits.val.objects.area.sum() == pytest.approx(len(corners) * 900)

    settings = [text for text in TINY if not text.startswith("model.input")]
    run = detkit.train("quickstart", tmp_path / "data", "run", [*settings, "train.max_steps=1"])
    assert detkit.load(run.checkpoint).model.config.input.tiles
    for data in (None, run.folder / "held_out.json"):
        counts = detkit.evaluate(run.checkpoint, data)["bbox"]["per_class"]["roof"]
        assert counts["objects"] == (~splits.truth.objects.crowd).sum()


def test_a_mosaic_is_predicted_by_windows_and_only_where_it_has_data(run, photo, tmp_path):
    path = write_geotiff(tmp_path / "site.tif", photo, size=(1000, 1000), at=(300, 500), nodata=0)
    whole = np.zeros((1000, 1000, 3), np.uint8)
    whole[300 : 300 + len(photo), 500 : 500 + photo.shape[1]] = photo
    detector = detkit.load(run.checkpoint, ["model.input.tiles.size=256"])

    found, expected = detector(path), detector(whole)
    is_near = (abs(expected.centres - (500 + photo.shape[1] / 2, 300 + len(photo) / 2)) < 150).all(1)
    assert len(found) and found.boxes == pytest.approx(expected[is_near].boxes)
    assert (np.asarray(found.masks) == np.asarray(expected[is_near].masks)).all()
    assert found.plot().size == (1000, 1000) and found.crops()[0].tolist() == expected[is_near].crops()[0].tolist()


def test_a_model_without_tiles_sees_a_large_map_at_the_scale_of_its_training(run, photo, tmp_path):
    # At half the input size the model shrinks its images, so tiles at full resolution would be wrong too.
    side = len(photo)
    photo = np.ascontiguousarray(photo[:, :side])  # just the first tile
    detector = detkit.load(run.checkpoint, [f"model.input.short_side={side // 2}", f"model.input.max_side={side}"])
    large = write_geotiff(tmp_path / "site.tif", photo, size=(8 * side, 8 * side), nodata=0)
    small = write_geotiff(tmp_path / "chip.tif", photo)

    expected, in_large, in_small = detector([photo, large, small], threshold=0.05)
    assert np.array_equal(in_small.boxes, expected.boxes)
    assert box_iou(expected.boxes, in_large.boxes).max() > 0.999
    assert in_large.plot().size == (8 * side, 8 * side)


def test_a_mosaic_past_the_limit_takes_little_memory(run, photo, tmp_path):
    path = write_geotiff(tmp_path / "site.tif", photo, size=(14_000, 14_000), at=(9000, 12_000))
    older = replace(read_checkpoint(run.checkpoint), seen=NOTHING_SEEN)
    write_checkpoint(older, tmp_path / "older.safetensors")
    with pytest.raises(DataError, match="--tile"):
        detkit.load(tmp_path / "older.safetensors")(path)
    assert main(["predict", "--checkpoint", str(run.checkpoint), str(path), "--id-maps", "--out", "refused"]) == 1
    assert not list(Path("refused").iterdir())

    detector = detkit.load(run.checkpoint, ["model.input.tiles.size=512"])
    tracemalloc.start()
    found = detector(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 14_000**2 / 4 and (abs(found.centres - (12_000, 9000)) < 512).all(1).any()


def test_a_sites_own_coordinates_and_a_tiff_that_is_none_are_still_measured(run, photo):
    write_geotiff(Path("site.tif"), photo, crs='LOCAL_CS["site",UNIT["metre",1]]')
    Image.fromarray(photo).save("misnamed.tif", "PNG")
    assert (
        main(["predict", "--checkpoint", str(run.checkpoint), "site.tif", "misnamed.tif", "--geojson", "--out", "o"])
        == 0
    )

    site, plain = (json.loads(Path(f"o/{name}.geojson").read_text())["features"][0] for name in ("site", "misnamed"))
    assert (site["properties"]["unit"], plain["properties"]["unit"]) == ("m", "px")
    assert site["properties"]["area"] == plain["properties"]["area"] / 4
