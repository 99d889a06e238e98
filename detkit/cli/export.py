"""Write a model as ONNX, for onnxruntime, OpenVINO or TensorRT."""

from argparse import ArgumentParser, Namespace

from detkit.cli.arguments import add_overrides, add_threshold


def add_arguments(parser: ArgumentParser) -> None:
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
    parser.add_argument("--data", metavar="PATH", help="with --int8, the dataset (default: the training run's)")
    add_threshold(parser)
    parser.add_argument("--image", metavar="FILE", action="append", default=[], help="one of yours, to check it on")
    add_overrides(parser, "model.box_head.max_detections=20")


def run(options: Namespace, parser: ArgumentParser) -> int:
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
