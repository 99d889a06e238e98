"""`detkit.export`: a trained model as an ONNX file."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from detkit.api.load import ONNX_PACKAGES, threshold_for
from detkit.api.truth import truth_in_files
from detkit.config.resolver import DataPaths
from detkit.config.source import read_overrides
from detkit.data.annotations import Annotations
from detkit.data.loading.dataset import Dataset
from detkit.distributed.world import World
from detkit.engine.device import move_to_device
from detkit.errors import DataError, DetkitError, require_packages
from detkit.evaluation.evaluator import SplitEvaluator, require_a_shared_class
from detkit.evaluation.metrics import KIND_NAMES, Metrics, by_kind
from detkit.inference.pixels import ImageLike
from detkit.inference.predictor import assemble
from detkit.models.crowds import Growth
from detkit.outputs import Output, job_name
from detkit.public import public
from detkit.structures.threshold import checked_threshold
from detkit.weights.build import Restored, model_file, restore

if TYPE_CHECKING:
    from detkit.onnx.file import ExportedModel

log = logging.getLogger(__name__)

INT8_PACKAGES = ("openvino", "nncf")
NOTABLE_AP_LOSS = 1


@public
def export(
    checkpoint: str | Path,
    out: str | Path,
    overrides: Sequence[str] = (),
    *,
    threshold: float | None = None,
    images: Sequence[ImageLike] = (),
    input_size: Sequence[int] | None = None,
    batch: int = 1,
    half: bool = False,
    int8: bool = False,
    data: DataPaths = None,
) -> Path:
    """Write a weight file's model as ONNX, as `detkit export` does, and return the file's path.

    The file takes one image of any size. With `input_size`, a height and a width, all its shapes
    are fixed: it takes a `batch` of images, and its layers can be `half` precision.
    It is checked against PyTorch on drawn images, and on your `images`.

    With `int8`, it is quantised for OpenVINO and scored on `data`, by default the training run's.
    """
    out = model_file(out, ".onnx")
    _require_compatible_options(input_size is not None, batch, half, int8, data)
    require_packages([*ONNX_PACKAGES, "onnxscript"], "exporting")
    require_packages(INT8_PACKAGES if int8 else (), "--int8")
    from detkit.onnx.exporting import exported_model
    from detkit.onnx.file import serialised
    from detkit.onnx.shape import FixedShape

    shape = None if input_size is None else FixedShape.checked(input_size, batch)
    on_the_cpu = [*(text for text in overrides if not text.startswith("device=")), "device=cpu"]
    restored = restore(checkpoint, on_the_cpu, data=data)
    move_to_device(restored.model, "cpu")
    if threshold is None:
        threshold = threshold_for(restored.checkpoint, restored.config, overrides)
    threshold = checked_threshold(threshold)
    if restored.config.inference.has_tta:
        log.warning("the file leaves out test-time augmentation; for a flip, run it in detkit with inference.flip=true")

    # Refuse what can be refused before the slow part.
    output = Output(out.parent, job_name("export", checkpoint))
    output.claim([out])
    splits = _splits_for_int8(checkpoint, restored) if int8 else None

    adds_slots = Growth.unless_stated(read_overrides(overrides)).for_weights(restored.config.model.box_head).detections
    model = exported_model(restored, threshold, images, shape, half, bool(shape) and not int8, adds_slots)
    if splits:
        model = _in_int8(model, *splits)
    output.write_bytes(out, serialised(model))
    return out


def _require_compatible_options(is_fixed: bool, batch: int, half: bool, int8: bool, data: DataPaths) -> None:
    if half and int8:
        raise DetkitError("a file is in float16 or in int8, not both", "--half and --int8", "leave one out")
    if not is_fixed and (half or batch != 1):
        flag = "--half" if half else "--batch"
        raise DetkitError(f"{flag} is for a file with fixed shapes", flag, "give --input-size H W too")
    if data is not None and not int8:
        raise DetkitError("only --int8 needs a dataset", "--data", "leave it out, or check on an --image")


def _splits_for_int8(checkpoint: str | Path, restored: Restored) -> tuple[Annotations, Annotations]:
    """The training split to calibrate on, and the validation split to score on."""
    if not restored.config.data.train:
        raise DataError("--int8 needs images, and the weights name no dataset", checkpoint, "give --data")
    trained_on, seen = restored.checkpoint.config.data, restored.checkpoint.seen
    train = truth_in_files(checkpoint, restored.config, trained_on, seen, "train")
    val = truth_in_files(checkpoint, restored.config, trained_on, seen, "val")
    require_a_shared_class(restored.model, val)
    return train, val


def _in_int8(model: "ExportedModel", train: Annotations, val: Annotations) -> "ExportedModel":
    """Quantise a model, and say what that does to its AP. Single detections change too much to compare."""
    from detkit.onnx.backend import OnnxBackend, OpenVino
    from detkit.onnx.quantisation import quantised

    def metrics_of(model: "ExportedModel") -> Metrics:
        detector = assemble(OnnxBackend(model, OpenVino(model.graph)))
        return SplitEvaluator(detector, val, Dataset(val, (), model.config.input), World())().metrics

    log.info("calibrating int8 on %s", train.path)
    in_int8 = quantised(model, Dataset(train, (), model.config.input))
    before = metrics_of(model)
    after = metrics_of(in_int8)

    aps = {kind: (before[kind]["AP"] or 0, after[kind]["AP"] or 0) for kind in by_kind(before)}
    changes = ", ".join(f"{KIND_NAMES[kind]} AP from {old:.1f} to {new:.1f}" for kind, (old, new) in aps.items())
    log.info("in OpenVINO, on %d images of %s, int8 takes %s", len(val.images), val.path, changes)
    loss = max(old - new for old, new in aps.values())
    if loss >= NOTABLE_AP_LOSS:
        log.warning("int8 costs this model %.1f AP; without --int8 it loses none", loss)
    return in_int8
