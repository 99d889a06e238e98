"""Measures memory in the cases where it usually runs out.

    python -m scripts.benchmark_memory CASE [KEY=VALUE ...]

crowded [--config NAME]    a step on 2000 objects, against one on 10
long [--steps N]           a whole run, over its steps
masks                      300 large masks on a 24-megapixel image
tiles [--config NAME]      `detkit predict` on 10,000 x 10,000 pixels
mosaic [--config NAME]     `detkit predict --geojson` on a GeoTIFF of 40,000 x 40,000 pixels
classes                    scoring and the report, for 1,300 and 13,000 classes
detections                 the same for 5,000 and 50,000 detections in one image

Each figure is the resident memory of a process of its own. Scoring runs under a 6 GB cap on address
space. Linux only.
"""

import argparse
import json
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from detkit.api.evaluate import evaluate
from detkit.cli.process import tune_process
from detkit.config.resolver import ConfigResolver, load_config
from detkit.data.loading.collate import collate
from detkit.data.shapes import draw_image
from detkit.data.transforms.geometry import resize
from detkit.engine.train_step import StepSettings, TrainStep
from detkit.engine.writers import read_rows
from detkit.inference.backend import TorchBackend
from detkit.inference.predictor import Predictor
from detkit.structures.category import Category
from detkit.structures.instances import Instances, Sample
from detkit.structures.masks import Polygons
from detkit.weights.build import initial_model, resolve_with_weights
from detkit.weights.file import Checkpoint, write_checkpoint

ADDRESS_SPACE = 6 * 10**9  # in bytes


class _Results(NamedTuple):
    """The size of a results file's ground truth. Each object is detected twice."""

    classes: int
    images: int
    objects: int


def main() -> None:
    tune_process()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=["crowded", "long", "masks", "tiles", "mosaic", "classes", "detections"])
    parser.add_argument("--config", default="mask_rcnn_r18_small")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_intermixed_args()

    if options.case == "crowded":
        crowded_image(options.config, options.overrides)
    elif options.case == "long":
        long_run(options.steps, options.overrides)
    elif options.case == "masks":
        large_masks()
    elif options.case == "classes":
        many_classes(options.overrides)
    elif options.case == "detections":
        many_detections(options.overrides)
    else:
        tiled_image(options.config, options.overrides, is_mosaic=options.case == "mosaic")


def crowded_image(config_name: str, overrides: list[str]) -> None:
    """Print the peak of a training step on 2000 objects, against that of one on 10."""
    few, base = _in_own_process(_step_peak, config_name, overrides, 10)
    many, _ = _in_own_process(_step_peak, config_name, overrides, 2000)
    print(f"peak with 10 objects {few} MiB, with 2000 {many} MiB: {many / few:.2f}x")
    print(f"beyond the {base} MiB before the step: {(many - base) / (few - base):.2f}x")


def long_run(steps: int, overrides: list[str]) -> None:
    """Print the peak in each tenth of a training run.

    Scale jitter gives nearly every step a new shape, which fragments memory and fills caches.
    """
    recipe = [f"train.max_steps={steps}", "train.batch_size=2", "augment.scale_jitter=[0.6, 1.2]"]
    peaks: dict[int, int] = {}
    with tempfile.TemporaryDirectory() as folder:
        command = _detkit("train", "--config", "quickstart", "--out", folder, *recipe, *overrides)
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
            while run.poll() is None:
                rows = read_rows(Path(folder, "metrics.jsonl"))
                if rows and rows[-1]["step"] < steps:
                    tenth = 10 * rows[-1]["step"] // steps
                    peaks[tenth] = max(peaks.get(tenth, 0), _mebibytes("VmRSS", run.pid))
                time.sleep(0.5)

    if run.returncode:
        sys.exit(f"the run failed: {' '.join(command)}")
    print(f"the most MiB in each tenth of {steps} steps: {', '.join(map(str, peaks.values()))}")


def large_masks() -> None:
    """Print what detection, run lengths and the overlay add for 300 masks on 24 megapixels."""
    count, megapixels, added = _in_own_process(_masks_peak)
    masks = f"{count} masks over {megapixels:.0f} megapixels in all"
    print(f"{masks}: {added} MiB beyond the image and the model")


def tiled_image(config_name: str, overrides: list[str], is_mosaic: bool) -> None:
    """Print the peak of the whole `detkit predict` command on a huge image, with its overlay.

    Without `model.weights`, every tile is full of false detections.
    """
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Path(folder, "weights.safetensors")
        image = Path(folder, "large.tif" if is_mosaic else "large.jpg")
        out = Path(folder, "out")
        _in_own_process(_write_tile_inputs, config_name, overrides, checkpoint, image)

        flags = ["--tile", 1024, *(["--geojson"] if is_mosaic else [])]
        command = _detkit("predict", "--checkpoint", checkpoint, image, *flags, "--out", out)
        with subprocess.Popen(command) as run:
            _, status, usage = os.wait4(run.pid, 0)

    if status != 0:
        sys.exit("the prediction failed")
    print(f"peak {usage.ru_maxrss // 1024} MiB")


def many_classes(overrides: list[str]) -> None:
    """Print what scoring and the report take for 1,300 and 13,000 classes, each with 2 objects."""
    sizes = [_Results(classes, images=classes // 10, objects=2 * classes) for classes in (1_300, 13_000)]
    _compare_scoring(sizes, overrides)


def many_detections(overrides: list[str]) -> None:
    """Print what scoring and the report take for 5,000 and 50,000 detections in one image."""
    sizes = [_Results(classes=1, images=1, objects=objects) for objects in (2_500, 25_000)]
    _compare_scoring(sizes, overrides)


def _compare_scoring(sizes: list[_Results], overrides: list[str]) -> None:
    additions = []
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            _write_results(Path(folder), size)
            peak, before, seconds, ap = _in_own_process(_scoring_peak, Path(folder), overrides)
        additions.append(peak - before)
        print(f"{size.classes} classes, {2 * size.objects} detections: AP {ap:.1f}, {seconds:.1f} CPU s, ", end="")
        print(f"peak {peak} MiB, {peak - before} beyond the imports")
    print(f"ten times as much takes {additions[1] / additions[0]:.1f}x the memory beyond the imports")


def _write_results(folder: Path, size: _Results) -> None:
    """Write truth.json and found.json, with boxes that cover a quarter of each image, and the images."""
    random = np.random.default_rng(0)
    side = round(40 * (size.objects / size.images) ** 0.5)
    images = [{"id": id, "file_name": f"{id}.png", "width": side, "height": side} for id in range(size.images)]
    for image in images:
        Image.new("L", (side, side)).save(folder / str(image["file_name"]))

    objects = []
    detections = []
    for id in range(size.objects):
        box = np.concatenate([random.uniform(0, side - 24, 2), random.uniform(16, 24, 2)])
        place = {"image_id": id % size.images, "category_id": id % size.classes}
        objects.append(place | {"id": id, "bbox": box.tolist()})
        for moved in box + random.uniform(-3, 3, (2, 4)):
            detections.append(place | {"bbox": moved.tolist(), "score": random.random()})

    categories = [{"id": id, "name": f"class {id}"} for id in range(size.classes)]
    truth = {"images": images, "categories": categories, "annotations": objects}
    (folder / "truth.json").write_text(json.dumps(truth))
    (folder / "found.json").write_text(json.dumps(detections))


def _scoring_peak(folder: Path, overrides: list[str]) -> tuple[int, int, float, float]:
    """The peak MiB of scoring with a report, the MiB before it, its CPU seconds, and the box AP."""
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
    before = _mebibytes("VmRSS")
    start = time.process_time()
    metrics = evaluate(
        data=folder / "truth.json",
        detections=folder / "found.json",
        overrides=overrides,
        report=folder / "report.html",
    )
    return _mebibytes("VmHWM"), before, time.process_time() - start, metrics["bbox"]["AP"]


def _step_peak(config_name: str, overrides: list[str], objects: int) -> tuple[int, int]:
    """The peak MiB of two steps on one image at the largest input size, and the MiB before them."""
    config = load_config(config_name, overrides)
    input_config = config.model.input
    sample = _random_sample(input_config.short_side, input_config.max_side, objects)
    model = initial_model(config, [Category(1, "thing")], None)
    train_step = TrainStep(model, StepSettings(config.train))

    before = _mebibytes("VmRSS")
    for _ in range(2):
        train_step([collate([resize(sample, input_config)], classes=1)], 0.0)
    return _mebibytes("VmHWM"), before


def _random_sample(height: int, width: int, objects: int) -> Sample:
    """An image of noise, with small objects whose masks fill their boxes."""
    random = np.random.default_rng(0)
    corners = random.uniform(0, 0.9, (objects, 2)) * (width, height)
    sides = random.uniform(0.03, 0.1, (objects, 2)) * height
    boxes = np.hstack([corners, corners + sides])
    instances = Instances.of(
        boxes,
        labels=[0] * objects,
        crowd=[False] * objects,
        masks=[Polygons.of_box(*box) for box in boxes],
        ids=range(objects),
    )
    image = random.integers(0, 256, (height, width, 3), np.uint8)
    return Sample("", image, instances)


def _masks_peak() -> tuple[int, float, int]:
    """The number of masks, their boxes' megapixels, and the MiB that they add.

    An untrained model's boxes, scaled up, are larger than most real ones.
    """
    overrides = ["model.box_head.max_detections=300", "model.rpn.test_proposals.per_image=300"]
    config = load_config("quickstart", overrides)
    classes = [Category(id, str(id)) for id in range(5)]
    predictor = Predictor(TorchBackend(initial_model(config, classes, None).eval()), 0.0)
    predictor(np.zeros((128, 160, 3), np.uint8))  # so that the model's own memory is not counted
    image = np.random.default_rng(0).integers(0, 256, (4000, 6000, 3), np.uint8)

    before = _mebibytes("VmRSS")
    prediction = predictor(image)
    rows = list(prediction.coco_rows())
    prediction.draw(image)
    added = _mebibytes("VmHWM") - before

    pixels = sum(row["bbox"][2] * row["bbox"][3] for row in rows)
    return len(rows), pixels / 1e6, added


def _write_tile_inputs(config_name: str, overrides: list[str], checkpoint: Path, image: Path) -> None:
    config, trained = resolve_with_weights(ConfigResolver.of(config_name, overrides))
    classes = trained.classes if trained else [Category(1, "thing")]
    model = initial_model(config, classes, trained)
    write_checkpoint(Checkpoint(model.state_dict(), config, model.classes), checkpoint)

    shapes = draw_image(np.random.default_rng(0))[0]  # 128 x 160 pixels
    if image.suffix == ".jpg":
        Image.fromarray(np.tile(shapes, (79, 63, 1))[:10_000, :10_000]).save(image)
        return

    import rasterio

    side = 40_000
    strip = np.tile(shapes.repeat(4, 0).repeat(4, 1), (1, 63, 1))[:, :side].transpose(2, 0, 1)  # 512 rows
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.1, 0, 500_000, 0, -0.1, 5_000_000)}
    with rasterio.open(image, "w", "GTiff", side, side, 3, dtype="uint8", tiled=True, bigtiff="yes", **place) as file:
        for top in range(0, side, 512):
            file.write(strip[:, : side - top], window=((top, min(top + 512, side)), (0, side)))


def _detkit(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "detkit", *map(str, arguments)]


def _in_own_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _mebibytes(figure: str, process: int | str = "self") -> int:
    """A process's resident memory: `VmRSS` is the present figure, and `VmHWM` its peak."""
    status = Path(f"/proc/{process}/status").read_text()
    kibibytes = status.partition(f"{figure}:")[2].split()[0]
    return int(kibibytes) // 1024


if __name__ == "__main__":
    main()
