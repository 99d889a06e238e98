"""The verbs that put a trained model to use: predict, export and import."""

import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from typing import TYPE_CHECKING

from detkit.cli.arguments import add_data, add_overrides, add_threshold, split_overrides
from detkit.errors import abridge, printable

if TYPE_CHECKING:
    from detkit.api.predict import PredictedFiles


def predict_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--checkpoint", metavar="FILE", required=True, help="a weight file, or an exported .onnx file")
    parser.add_argument(
        "inputs", nargs="+", metavar="INPUT", help="images, videos, folders or globs; and any KEY=VALUE"
    )
    parser.add_argument("--out", metavar="DIR", help="where the results go (default: a new folder in runs/)")
    add_threshold(parser)
    parser.add_argument("--tile", metavar="SIZE", type=int, help="detect at full resolution, in tiles of this size")
    parser.add_argument("--no-overlays", action="store_true", help="do not draw the objects")
    parser.add_argument("--coco", action="store_true", help="also write dataset.json, to correct in a labelling tool")
    parser.add_argument("--csv", action="store_true", help="also write predictions.csv and images.csv, as tables")
    parser.add_argument("--pixel-size", metavar="NUMBER[UNIT]", type=_pixel_size, help="for sizes, such as 0.65um")
    parser.add_argument("--id-maps", action="store_true", help="also write a 16-bit PNG with a value for each object")
    parser.add_argument("--geojson", action="store_true", help="also write each image's polygons, for a map")
    parser.add_argument("--track", action="store_true", help="give each object an id across a video's frames")
    parser.add_argument("--colours", "--colors", choices=["class", "object"], help="what the overlays' colours show")
    parser.add_argument("--outlines", action=BooleanOptionalAction, help="draw masks as outlines alone")
    parser.add_argument("--captions", action=BooleanOptionalAction, help="draw each object's class and score")


def _pixel_size(text: str) -> tuple[float, str]:
    """A comma is a decimal one, unless it may be that of a thousand."""
    match = re.fullmatch(
        r"(?![1-9]\d*,\d{3}(?!\d))(\d*[.,]?\d+(?:[eE][-+]?\d+)?) *([^\W\d_]*)(?:/px|/pixel)?", text.strip()
    )
    side = float(match[1].replace(",", ".")) if match else 0
    if not match or not 1e-30 < side < 1e30:
        raise ArgumentTypeError(f"{text!r} is not a positive number with a unit or none, such as 0.65um or 1000")
    return side, match[2]


def run_predict(options: Namespace, parser: ArgumentParser) -> int:
    """Detect objects in images and videos, and write predictions.json and overlays."""
    inputs, overrides = split_overrides(options.inputs)
    if not inputs:
        parser.error("give at least one file, folder or glob")
    from detkit.api.predict import predict
    from detkit.drawing.style import Style
    from detkit.results import ExtraFiles
    from detkit.structures.measurements import PixelSize

    has_table = options.csv or (options.pixel_size is not None and not options.geojson)  # or sizes would go nowhere
    extras = ExtraFiles(
        not options.no_overlays, options.coco, has_table, options.id_maps, options.geojson, options.track
    )
    result = predict(
        options.checkpoint,
        inputs,
        options.out,
        overrides,
        threshold=options.threshold,
        tile=options.tile,
        extras=extras,
        pixel_size=options.pixel_size and PixelSize.square(*options.pixel_size),
        style=Style(options.colours, options.outlines, options.captions),
    )
    if result.images or result.frames:
        _print_counts(result)
    if result.unreadable:
        names = abridge(sorted(result.unreadable))
        fault = "files cannot be read whole" if result.frames else "images cannot be read"
        print(f"error: {len(result.unreadable)} of {len(result.files)} {fault}: {names}", file=sys.stderr)
        return 1
    return 0


def _print_counts(result: "PredictedFiles") -> None:
    found = abridge((f"{count} {name}" for name, count in result.counts.most_common()), 10) or "nothing"
    amounts = {"images": result.images, "frames": result.frames}
    seen = " and ".join(f"{count} {unit}" for unit, count in amounts.items() if count)
    print(f"found {found} above a score of {result.threshold:.3g}, in {seen}")
    for name, count in result.tracks.items():
        print(f"{printable(name)}: {count} distinct objects")
    print(f"results: {result.folder}")


def export_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--checkpoint", metavar="FILE", required=True, help="a weight file")
    parser.add_argument("--out", metavar="FILE", required=True, help="the .onnx file to write")
    parser.add_argument(
        "--input-size",
        metavar=("H", "W"),
        type=int,
        nargs=2,
        help="fix every shape, as TensorRT needs",
    )
    parser.add_argument("--batch", metavar="N", type=int, default=1, help="with --input-size, the images in one run")
    parser.add_argument("--half", action="store_true", help="with --input-size, float16 layers; boxes stay float32")
    parser.add_argument("--int8", action="store_true", help="quantise for OpenVINO, and say what that costs in AP")
    add_data(parser, "with --int8, the dataset (default: the training run's)")
    add_threshold(parser)
    parser.add_argument("--image", metavar="FILE", action="append", default=[], help="one of yours, to check it on")
    add_overrides(parser, "model.box_head.max_detections=20")


def run_export(options: Namespace, parser: ArgumentParser) -> int:
    """Write a model as ONNX, for onnxruntime, OpenVINO or TensorRT."""
    from detkit.api.export import export

    path = export(
        options.checkpoint,
        options.out,
        options.overrides,
        threshold=options.threshold,
        images=options.image,
        input_size=options.input_size,
        batch=options.batch,
        half=options.half,
        int8=options.int8,
        data=options.data,
    )
    print(f"wrote {path}")
    return 0


def import_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a .pth or .pkl file, a URL, or a name like torchvision/...")
    parser.add_argument("--out", metavar="FILE", required=True, help="the .safetensors file to write")
    parser.add_argument("--classes", metavar="NAMES", help="cat,dog in label order; or a COCO .json or a .txt file")
    add_overrides(parser, "model.input.short_side=600, if it was trained so")


def run_import(options: Namespace, parser: ArgumentParser) -> int:
    """Turn a torchvision or detectron2 checkpoint into a detkit weight file."""
    from detkit.api.import_weights import import_weights

    path = import_weights(options.file, options.out, options.classes, options.overrides)
    print(f"wrote {path}")
    return 0
