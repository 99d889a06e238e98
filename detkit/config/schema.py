"""The whole config. The docstrings under the fields become docs/config.md."""

import re
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    PositiveInt,
    model_validator,
)

from detkit.config.augment import AugmentConfig, Side
from detkit.config.data import DataConfig
from detkit.config.migration import CONFIG_VERSION
from detkit.config.model import ModelConfig
from detkit.config.section import Contradiction, Paths, Section
from detkit.config.train import Precision, TrainConfig

DEVICE_NAME = r"auto|cpu|cuda(:\d+)?"


class BudgetConfig(Section):
    """`budget`: the limits within which settings are chosen from the data."""

    short_sides: tuple[Side, Side] | None = None
    """The least and the most for `model.input.short_side`."""
    small_object_side: PositiveInt | None = None
    """The side, in pixels, that 95% of the objects should reach after resizing."""
    cpu_crop: Side | None = None
    """On a CPU, the largest side of a training crop, unless the objects need more."""
    cpu_minutes: PositiveInt | None = None
    """On a CPU, the time after which a run ends, even if it has not had all of its epochs."""


class InferenceConfig(Section):
    """`inference`: how the model is run for evaluation and prediction."""

    batch_size: PositiveInt | None = None
    """The number of images or tiles in each process's batch. Unset: 8 on a GPU, 1 on a CPU. It is
    halved if it does not fit, and does not change the results."""
    precision: Precision = "auto"
    """The precision of inference. `auto` [depends on the device](fast-paths.md#precision), as in
    training. Boxes are always computed in fp32."""
    runtime: Literal["onnxruntime", "openvino", "tensorrt"] | None = None
    """What [runs an ONNX file](deploying.md#run-and-score-it). Unset: onnxruntime, or OpenVINO
    for an int8 file."""
    flip: bool = False
    """[Test-time augmentation](prediction.md#test-time-augmentation): also detect in the mirrored
    image."""
    scales: tuple[Annotated[float, Field(ge=0.25, le=4)], ...] = (1.0,)
    """Test-time augmentation: detect at each of these factors on the input size, like
    `[0.8, 1, 1.25]`."""

    @property
    def has_tta(self) -> bool:
        """Whether the model sees anything but the plain image at its input size."""
        return self.flip or self.scales != (1,)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.scales or len(set(self.scales)) < len(self.scales):
            raise Contradiction(
                "a scale is listed twice" if self.scales else "there is no scale to detect at",
                ("scales",),
                "list each factor on the input size once, like [1] or [0.8, 1, 1.25]",
            )
        return self


class Config(Section):
    """Every setting of a run, validated and immutable. `ConfigResolver` and `load_config` make
    one."""

    version: PositiveInt = CONFIG_VERSION
    """The format of this config. An older format is converted as it is read, and a newer one is
    refused. A file without this key has the current format."""
    device: str = "auto"
    """The device to run on: `auto` (the first GPU, or else the CPU), `cpu`, `cuda` or `cuda:N`."""
    ops: Literal["auto", "cuda", "portable"] = "auto"
    """Whether to use [the CUDA kernels](gpu.md): `auto` uses them where they work, `cuda` fails
    if they do not work, and `portable` never uses them."""
    fast_paths: Literal["auto", "always", "off"] = "auto"
    """When a GPU uses [CUDA graphs and `cudnn.benchmark`](fast-paths.md): `auto` in long jobs,
    `always` in every job, and `off` never. With `off`, inference is in fp32 unless a precision is set."""
    allow_imports: Paths = Field((), exclude=True)
    """The modules from which a checkpoint or a resumed run may import [custom
    parts](models.md#your-own-parts). It is never stored, so you must give it every time."""
    data: DataConfig = DataConfig()
    """Where the labels are, and how to read them. See [data.md](data.md)."""
    augment: AugmentConfig = AugmentConfig()
    """Random changes to the training images. See [training.md](training.md#augmentation)."""
    model: ModelConfig = ModelConfig()
    """The detector's architecture and its input. The number of classes is not a setting: it comes
    from the data."""
    budget: BudgetConfig = BudgetConfig()
    """The limits within which detkit chooses the image size and the length of a run. Each
    [size](training.md#sizes) sets them."""
    train: TrainConfig = TrainConfig()
    """The optimiser and the length of the run. See [training.md](training.md)."""
    inference: InferenceConfig = InferenceConfig()
    """How the model is run for evaluation and prediction."""

    @model_validator(mode="after")
    def _known_device(self) -> Self:
        if not re.fullmatch(DEVICE_NAME, self.device):
            raise Contradiction(
                f"{self.device!r} is not a device",
                ("device",),
                "use auto, cpu, cuda or cuda:N",
            )
        return self

    @model_validator(mode="after")
    def _unlabelled_images_have_a_teacher(self) -> Self:
        if self.data.unlabelled and not self.train.teacher:
            raise Contradiction(
                "unlabelled images need a teacher to label them",
                ("data.unlabelled", "train.teacher"),
                "train a larger size on your labels first, and give its best.safetensors as train.teacher",
            )
        return self

    @model_validator(mode="after")
    def _flips_only_what_learnt_flips(self) -> Self:
        if self.inference.flip and not self.augment.flip:
            raise Contradiction(
                "the model is trained without flips, so it may mistake left for right in a mirrored image",
                ("inference.flip", "augment.flip"),
                "set inference.flip=false; or, if a flip keeps the labels true, set augment.flip=0.5 too",
            )
        return self

    @model_validator(mode="after")
    def _batch_norm_has_a_batch(self) -> Self:
        if self.model.backbone.norm == "bn" and self.train.batch_size == 1:
            raise Contradiction(
                "BatchNorm cannot learn its statistics from one image at a time",
                ("model.backbone.norm", "train.batch_size"),
                "use a larger batch, frozen_bn with pretrained weights, or gn",
            )
        return self

    @model_validator(mode="after")
    def _frozen_backbone_is_pretrained(self) -> Self:
        backbone = self.model.backbone
        from_scratch = self.model.weights is None and backbone.weights is None
        if from_scratch and (backbone.norm == "frozen_bn" or backbone.frozen_stages > 0) and not backbone.is_own:
            trainable_norm = "bn" if backbone.type == "timm" else "gn"  # a timm model cannot use gn
            norm_fix = "" if backbone.type == "vit" else f"model.backbone.norm={trainable_norm} "
            raise Contradiction(
                "the backbone has no pretrained weights, so its frozen layers would stay random",
                ("model.backbone.weights", "model.backbone.norm", "model.backbone.frozen_stages"),
                "give model.backbone.weights or model.weights; or begin the config with `base: small`, "
                "which finds a ResNet's weights; or, to train from scratch, "
                f"set {norm_fix}model.backbone.frozen_stages=0",
            )
        return self

    @model_validator(mode="after")
    def _layer_decay_has_layers(self) -> Self:
        if self.train.optimizer.layer_decay < 1 and self.model.backbone.type != "vit":
            raise Contradiction(
                "layer_decay has no effect on a backbone that is not a vit",
                ("train.optimizer.layer_decay", "model.backbone.type"),
                "leave it out, and use backbone_factor",
            )
        return self

    @model_validator(mode="after")
    def _frozen_batch_norm_is_pretrained(self) -> Self:
        if self.model.weights is not None:
            return self
        for name in ("neck", "rpn", "box_head", "mask_head", "keypoint_head"):
            part = getattr(self.model, name)
            if part is not None and part.norm == "frozen_bn":
                raise Contradiction(
                    f"the {name} has no pretrained weights, so its frozen BatchNorm would have no statistics",
                    (f"model.{name}.norm", "model.weights"),
                    "give model.weights, or use none, gn or bn",
                )
        return self
