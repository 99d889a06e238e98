import json
import weakref
from functools import partial

import numpy as np
import pytest
from PIL import Image

import detkit
from detkit.config.model import TilesConfig
from detkit.config.resolver import load_config
from detkit.data.transforms.geometry import tile_windows
from detkit.inference.backend import TorchBackend, unlabelled
from detkit.inference.predictions import Masks, Prediction
from detkit.inference.tiling import Tiled, merge_tiles
from detkit.structures.masks import Bitmap, Polygons
from tests.helpers import coco, prepare, rows_of, tiny_model, training_batches

SIZE, TILES = (700, 900), TilesConfig(size=256)


@pytest.mark.parametrize("seed", range(20))
def test_tiles_cover_the_image_with_their_overlap(seed):
    random = np.random.default_rng(seed)
    size = tuple(random.integers(1, 1500, 2).tolist())
    config = TilesConfig(size=128, overlap=random.uniform(0.05, 0.5), scale=random.uniform(0.3, 2))
    windows = np.array(tile_windows(size, config))
    sides = windows[:, 2:] - windows[:, :2]
    assert (sides == sides[0]).all() and (sides * config.scale <= 128).all()
    assert windows[0, :2].tolist() == [0, 0] and windows[-1, 2:].tolist() == list(size[::-1])
    for axis in (0, 1):
        assert (np.diff(np.unique(windows[:, axis])) <= sides[0, axis] * (1 - config.overlap)).all()


def seen_in(window, masks, labels, random):
    """What a perfect detector finds in a tile, with boxes that are up to a pixel off."""
    rows = [(piece, label) for mask, label in zip(masks, labels, strict=True) if (piece := mask.within(window)).area()]
    boxes = np.array([piece.extent() for piece, _ in rows], np.float32).reshape(-1, 4)
    boxes = (boxes + random.uniform(-0.4, 0.4, boxes.shape)).astype(np.float32)
    scores, own = random.uniform(0.5, 1, len(rows)).astype(np.float32), np.array([label for _, label in rows], np.int64)
    pieces = Masks((partial(Bitmap.moved, piece, 0, 0) for piece, _ in rows), window.size)
    return Prediction(window.size, boxes, scores, own, list(map(str, own)), pieces, 1.0)


@pytest.mark.parametrize("seed", range(20))
def test_each_object_comes_out_once_and_whole(seed):
    """Neighbours of one class, and two objects that are larger than a tile."""
    random, windows = np.random.default_rng(seed), tile_windows(SIZE, TILES)
    cells = np.stack(np.meshgrid(np.arange(0, 800, 100), np.arange(0, 600, 100)), -1).reshape(-1, 2) + random.uniform(
        0, 99, 2
    )
    boxes = [*np.hstack([cells, cells + random.uniform(10, 95, cells.shape)]), (30, 40, 800, 650), (9, 300, 880, 330)]
    masks, labels = [Polygons.of_box(*box).rasterise(SIZE, SIZE) for box in boxes], [0] * len(cells) + [1, 2]
    merged = merge_tiles([seen_in(window, masks, labels, random) for window in windows], windows, SIZE, 0.5)
    assert len(merged.boxes) == len(boxes) and (np.diff(merged.scores) <= 0).all()
    for box, mask, label in zip(boxes, masks, labels, strict=True):
        distances = np.abs(merged.boxes - box).max(1)
        assert distances.min() < 1.5 and merged.names[row := distances.argmin()] == str(label)
        assert np.array_equal(merged.masks[row].to_array(SIZE), mask.to_array(SIZE))


def test_tiles_without_detections():
    windows = tile_windows(SIZE, TILES)
    merged = merge_tiles([seen_in(window, [], [], np.random.default_rng(0)) for window in windows], windows, SIZE, 0.5)
    assert merged.boxes.shape == (0, 4) and len(merged.masks) == 0 and merged.size == SIZE


def test_a_large_image_is_freed_before_the_next_is_decoded():
    model = tiny_model("model.input.tiles.size=64").eval()
    decoded = []

    def decode(_):
        assert all(earlier() is None for earlier in decoded)
        pixels = np.zeros((64, 100, 3), np.uint8)
        decoded.append(weakref.ref(pixels))
        return unlabelled(pixels)

    found = Tiled(TorchBackend(model), model.config.input.tiles)(map(decode, range(2)), 0.5)
    assert [one.index for one in found] == [0, 1]


def test_training_crops_keep_the_resolution_and_find_the_few_objects(tmp_path):
    document = coco()
    for image in document["images"]:
        image.update(width=1280, height=640)
        Image.new("RGB", (1280, 640), image["id"]).save(tmp_path / image["file_name"])
    (tmp_path / "train.json").write_text(json.dumps(document))
    config = load_config("quickstart", ["model.input.tiles.size=128", "data.val_fraction=0"], tmp_path)
    batches = training_batches(prepare(config), config)
    samples = [sample for position in range(5) for sample in batches.samples(position)[0]]
    assert batches.sampler.epoch_steps == 2 * 50 // 4 and {sample.size for sample in samples} == {(128, 128)}
    boxes = np.concatenate([sample.instances.boxes for sample in samples])
    assert len(boxes) >= 10 and set((boxes[:, 3] - boxes[:, 1]).tolist()) >= {20, 28, 30}


def test_a_mosaic_is_trained_on_scored_and_predicted_in_tiles(run, shapes, tmp_path):
    document, mosaic = json.loads((shapes / "train.json").read_text()), Image.new("RGB", (320, 256))
    for number, image in enumerate(document["images"][:4]):
        mosaic.paste(Image.open(shapes / "images" / image["file_name"]), (number % 2 * 160, number // 2 * 128))
    document["annotations"] = [row for row in document["annotations"] if row["image_id"] <= 4]
    for row in document["annotations"]:
        shift = np.array([(row["image_id"] - 1) % 2 * 160, (row["image_id"] - 1) // 2 * 128])
        outline = (np.reshape(row["segmentation"], (-1, 2)) + shift).reshape(1, -1).tolist()
        row.update(image_id=1, bbox=[*(row["bbox"][:2] + shift), *row["bbox"][2:]], segmentation=outline)
        del row["keypoints"]
    document["images"] = [{"id": 1, "file_name": "mosaic.png", "width": 320, "height": 256}]
    mosaic.save(tmp_path / "mosaic.png")
    (path := tmp_path / "mosaic.json").write_text(json.dumps(document))

    tiles = [f"model.weights={run.checkpoint}", "model.input.tiles.size=160", "model.box_head.max_detections=10"]
    tiled = detkit.train(
        "quickstart",
        path,
        tmp_path / "run",
        [*tiles, f"data.val={path}", "data.allow_leaks=true", "train.max_steps=1", "train.optimizer.lr=1e-9"],
    )
    assert tiled.metrics["segm"]["AP50"] > 30 and rows_of(tiled.folder)[-1]["val/loss"] > 0
    found = detkit.load(tiled.checkpoint)(mosaic, 0.05)
    assert len(found.boxes) == sum(row["detections"] for row in tiled.metrics["bbox"]["per_class"].values())
