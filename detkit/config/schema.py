"""The whole config. docs/config.md explains every key."""

import re
from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from detkit.config.augment import AugmentConfig
from detkit.config.model import ModelConfig
from detkit.config.section import Contradiction, Fraction, Section, Text

CONFIG_VERSION = 1
DEVICE_NAME = r"auto|cpu|cuda(:\d+)?"
Format = Literal["coco", "voc", "yolo", "labelme", "via", "bdd100k", "masks"]
# One path, or a list of them.
Paths = Annotated[tuple[Text, ...], BeforeValidator(lambda given: [given] if isinstance(given, str) else given or ())]


class DataConfig(Section):
    train: Paths = ()
    val: Paths = ()
    images: Text | None = None
    val_fraction: Annotated[float, Field(ge=0, le=0.5)] = 0.15
    split_seed: NonNegativeInt = 0
    keep_classes: tuple[Text, ...] = ()
    drop_classes: tuple[Text, ...] = ()
    rename_classes: dict[Text, Text] = Field(default_factory=dict)
    drop_bad_records: bool = False
    format: Format | None = None
    box_format: Literal["xywh", "xyxy", "cxcywh", "yxyx"] | None = None
    coordinates: Literal["pixels", "fractions"] | None = None
    crowds: Literal["ignore", "learn"] = "ignore"
    default_class: Text | None = None
    class_attribute: Text | None = None
    repeat_threshold: Fraction = 0
    workers: NonNegativeInt | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if both := sorted(set(self.drop_classes) & set(self.rename_classes)):
            raise Contradiction(
                f"class {both[0]!r} is both dropped and renamed",
                ("drop_classes", "rename_classes"),
                "remove it from one of them",
            )
        if self.keep_classes and self.drop_classes:
            raise Contradiction(
                "classes are both kept and dropped", ("keep_classes", "drop_classes"), "use one of them"
            )
        return self


class OptimizerConfig(Section):
    type: Literal["sgd", "adamw"] = "adamw"
    lr: PositiveFloat = 1e-4
    lr_batch_size: PositiveInt | None = None
    backbone_factor: NonNegativeFloat = 1
    weight_decay: NonNegativeFloat = 0.05
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.type == "sgd" and self.weight_decay >= 0.01:
            raise Contradiction(
                f"a weight decay of {self.weight_decay} suits AdamW; under SGD it wipes out the weights",
                ("type", "weight_decay"),
                "with SGD set weight_decay=1e-4, and lr near 0.00125 for each image of the batch",
            )
        return self


class ScheduleConfig(Section):
    type: Literal["cosine", "step"] = "cosine"
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.1
    milestones: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = (2 / 3, 11 / 12)
    gamma: Annotated[float, Field(gt=0, le=1)] = 0.1

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        points = [self.warmup, *self.milestones]
        if self.type == "step" and points != sorted(set(points)):
            raise Contradiction(
                "the milestones must come after the warm-up, in rising order",
                ("milestones", "warmup"),
                "give all of them as fractions of the run, like warmup: 0.01, milestones: [0.67, 0.92]",
            )
        if self.type == "cosine" and (self.milestones, self.gamma) != ((2 / 3, 11 / 12), 0.1):
            raise Contradiction(
                "milestones and gamma have no effect on a cosine schedule",
                ("type", "milestones", "gamma"),
                "set type: step, or leave them out",
            )
        return self


class TrainConfig(Section):
    epochs: PositiveFloat | None = 12
    max_steps: PositiveInt | None = None
    batch_size: PositiveInt = 2
    accumulate: PositiveInt = 1
    seed: NonNegativeInt = 0
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    compile: bool = False
    gradient_checkpointing: bool = False
    sync_bn: bool = False
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    clip_norm: PositiveFloat | None = None
    ema: Annotated[float, Field(gt=0, lt=1)] | None = None
    eval_every: PositiveFloat = 1
    patience: PositiveInt | None = None
    save_every_minutes: PositiveFloat = 10
    log_every: PositiveInt = 10

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.epochs is None and self.max_steps is None:
            raise Contradiction("the run has no length", ("epochs", "max_steps"), "set one of them")
        if self.batch_size % self.accumulate:
            raise Contradiction(
                f"a step's {self.batch_size} images cannot be dealt into {self.accumulate} equal micro-batches",
                ("batch_size", "accumulate"),
                "batch_size counts all the images of a step, so make it a multiple of accumulate",
            )
        return self


class InferenceConfig(Section):
    batch_size: PositiveInt | None = None


class Config(Section):
    version: PositiveInt = CONFIG_VERSION
    device: str = "auto"
    ops: Literal["auto", "cuda", "portable"] = "auto"
    data: DataConfig = DataConfig()
    augment: AugmentConfig = AugmentConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    inference: InferenceConfig = InferenceConfig()

    @model_validator(mode="before")
    @classmethod
    def _known_version(cls, tree: object) -> object:
        """Comes first, because a newer config's unknown keys are no spelling mistakes."""
        version = str(tree.get("version", "")) if isinstance(tree, dict) else ""
        if version.isdecimal() and int(version) > CONFIG_VERSION:
            raise Contradiction(
                f"this config has format {version}, and this detkit reads up to {CONFIG_VERSION}",
                ("version",),
                "upgrade detkit",
            )
        return tree

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not re.fullmatch(DEVICE_NAME, self.device):
            raise Contradiction(f"{self.device!r} is no device", ("device",), "use auto, cpu, cuda or cuda:N")
        return self

    @model_validator(mode="after")
    def _norms_can_train(self) -> Self:
        backbone = self.model.backbone
        if backbone.norm == "bn" and self.train.batch_size == 1:
            raise Contradiction(
                "BatchNorm cannot learn its statistics from one image at a time",
                ("model.backbone.norm", "train.batch_size"),
                "use a larger batch, frozen_bn with pretrained weights, or gn",
            )
        from_scratch = self.model.weights is None and backbone.weights is None
        if from_scratch and (backbone.norm == "frozen_bn" or backbone.frozen_stages > 0):
            raise Contradiction(
                "the backbone has no pretrained weights, so its frozen layers would stay random",
                ("model.backbone.weights", "model.backbone.norm", "model.backbone.frozen_stages"),
                "give model.weights or model.backbone.weights; or, to train from scratch, "
                "set model.backbone.norm=gn model.backbone.frozen_stages=0",
            )
        for name in ("neck", "rpn", "box_head", "mask_head") if self.model.weights is None else ():
            if (part := getattr(self.model, name)) and part.norm == "frozen_bn":
                raise Contradiction(
                    f"the {name} has no pretrained weights, so its frozen BatchNorm would have no statistics",
                    (f"model.{name}.norm", "model.weights"),
                    "give model.weights, or use none, gn or bn",
                )
        return self
