"""The whole config. The docstrings under the fields become docs/config.md."""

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

from detkit.config.augment import AugmentConfig, Side
from detkit.config.migration import CONFIG_VERSION
from detkit.config.model import ModelConfig
from detkit.config.section import Contradiction, Fraction, PathText, Section, Text

DEVICE_NAME = r"auto|cpu|cuda(:\d+)?"
Format = Literal[
    "coco",
    "voc",
    "yolo",
    "labelme",
    "via",
    "bdd100k",
    "masks",
    "cvat",
    "table",
    "label_studio",
    "createml",
    "dota",
    "geojson",
]
WriterName = Literal["tensorboard", "wandb", "mlflow"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]

# The classic 1x schedule, whose learning rate drops tenfold after epochs 8 and 11 of 12.
DEFAULT_MILESTONES = (2 / 3, 11 / 12)
DEFAULT_GAMMA = 0.1


def _as_list(given: object) -> object:
    """One text stands for a list of one, and null for an empty list."""
    if isinstance(given, str):
        return [given]
    return given or ()


Paths = Annotated[tuple[PathText, ...], BeforeValidator(_as_list)]


class DataConfig(Section):
    """`data`: where the dataset is, and how to read and filter its labels."""

    train: Paths = ()
    """The training data: a [dataset folder or annotation file](data.md), or a list of them to
    merge. `builtin:shapes` is a dataset that detkit draws itself."""
    val: Paths = ()
    """The validation split, or a list of them, if it is not in the training folder."""
    unlabelled: Paths = ()
    """A folder of images or videos without labels, or a list of them, for `train.teacher` to
    [label](label-less.md#a-teacher-and-unlabelled-images)."""
    images: PathText | None = None
    """The folder that holds the images, if detkit does not find it."""
    names: PathText | None = None
    """The file that names the classes of YOLO labels or masks, if detkit does not find it or finds
    several: a `data.yaml`, or a list with one name on each line."""
    val_fraction: Annotated[float, Field(ge=0, le=0.5)] = 0.15
    """The fraction of the images that is held out for validation, if there is no validation
    split."""
    split_seed: NonNegativeInt = 0
    """The seed that decides which images are held out."""
    group_related: bool = True
    """Whether copies of the same photo, or frames of the same video,
    [stay in the same split](data.md#without-a-validation-split)."""
    split_version: Annotated[int, Field(ge=1, le=2)] = 2
    """The rules that choose the held-out images. 1 repeats the split of a run whose config has `version: 1`,
    which may lack a class, and may separate re-saved copies or the frames that `predict --coco` wrote."""
    allow_leaks: bool = False
    """Whether an image may be [both learnt from and scored](data.md#images-in-two-splits), which makes AP
    too high. Set it to check that a model can overfit."""
    keep_classes: tuple[Text, ...] = ()
    """The only classes to use, by name or id."""
    drop_classes: tuple[Text, ...] = ()
    """The classes to leave out. Use either this or `keep_classes`."""
    rename_classes: dict[Text, Text] = Field(default_factory=dict)
    """Maps a class's name or id to a new name. Classes that get the same name are merged."""
    merge_similar_classes: bool = True
    """Whether names that differ only in case, spacing or punctuation are [one class](data.md#classes)."""
    merge_repeated_images: bool = True
    """Whether an image that a split has twice, as one file or as two equal files, becomes one image
    with the objects of both."""
    images_without_labels: Literal["auto", "background", "skip"] = "auto"
    """What to do with [images that may not be labelled yet](data.md#images-without-labels).
    `background` means that they show no objects, and `skip` leaves them out. `auto` takes a few for background."""
    labelled_classes: Literal["auto", "listed", "used", "all"] = "auto"
    """Which classes a dataset [is labelled for](data.md#partly-labelled-data). Objects of other classes
    may be unlabelled in its images, so they are not trained as background. `listed` means the classes
    that the dataset lists or, as in LVIS, that each image lists. `used` means the listed classes that
    have at least one object. `auto` means the listed classes, less the unused ones that are too common
    in the other datasets to be absent by chance. `all` means every class, whatever the files say."""
    accept: tuple[Literal["many_crowds", "mostly_mismatched", "class_order_differs"], ...] = ()
    """The [errors](errors.md#findings) to treat as warnings, because you have checked that the data is right."""
    drop_bad_records: bool = False
    """Whether to leave out the images and objects that have
    [errors](errors.md#errors-in-single-records)."""
    format: Format | None = None
    """The annotation format. Unset: it is detected."""
    box_format: Literal["xywh", "xyxy", "cxcywh", "yxyx"] | None = None
    """The meaning of a box's four numbers in a COCO file, or in a table whose column names do not show
    it. Unset: detkit checks that they are COCO's `xywh`."""
    results_box_format: Literal["xywh", "xyxy", "cxcywh", "yxyx"] | None = None
    """Like `box_format`, for the results file of `eval --detections`."""
    coordinates: Literal["pixels", "fractions"] | None = None
    """The unit of a COCO file's or a table's coordinates. Unset: detkit checks that a COCO file is
    in pixels, and detects a table's unit from the size of its numbers."""
    crowds: Literal["ignore", "learn"] = "ignore"
    """How to treat objects that are marked as crowds. `ignore` makes them regions to ignore, and
    `learn` makes them ordinary objects."""
    default_class: Text | None = None
    """The class to give objects whose annotation has no class."""
    class_attribute: Text | None = None
    """The VIA attribute, table column, GeoJSON property or Label Studio control that holds an object's class."""
    mask_background: int | tuple[int, int, int] | None = None
    """The background's value in mask images, or its `[red, green, blue]`. Unset: 0, unless the masks
    have another value along their borders."""
    mask_values: Literal["ids", "classes", "plain"] | None = None
    """What the values in [mask images](data.md#mask-images) stand for. With `ids` each value is an object,
    and with `classes` each blob is. `plain` is `ids` without looking for class masks or void outlines.
    Unset: it is detected for each dataset."""
    grouped_points: Literal["keypoints", "ignore"] = "keypoints"
    """How to read LabelMe's points that are in a group with an object."""
    repeat_threshold: Fraction = 0
    """The threshold of repeat-factor sampling. If a class is in a fraction f of the images, and f
    is under this, those images are repeated sqrt(threshold / f) times in an epoch."""
    workers: NonNegativeInt | None = None
    """The number of data loader processes. Unset: up to 12 for a GPU; for a CPU, one for each 8
    cores, and at most 2. [Fewer](training.md#windows-and-macos) on Windows and macOS."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        dropped_and_renamed = set(self.drop_classes) & set(self.rename_classes)
        if dropped_and_renamed:
            raise Contradiction(
                f"class {min(dropped_and_renamed)!r} is both dropped and renamed",
                ("drop_classes", "rename_classes"),
                "remove it from one of them",
            )
        if self.keep_classes and self.drop_classes:
            raise Contradiction(
                "keep_classes and drop_classes are both set",
                ("keep_classes", "drop_classes"),
                "use only one of them",
            )
        return self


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


class OptimizerConfig(Section):
    """`train.optimizer`: SGD, AdamW or Muon, and the learning rate."""

    type: Literal["sgd", "adamw", "muon"] = "adamw"
    """The optimiser. [`muon`](training.md#muon) suits new heads and short runs. Backbone weights
    such as `timm/resnet18.a1_in1k`, with `a1` in their name, fine-tune poorly with SGD."""
    lr: PositiveFloat = 1e-4
    """The peak learning rate. If you set it, an inherited `lr_batch_size` is dropped, so your value
    is not scaled."""
    lr_batch_size: PositiveInt | None = None
    """The batch size that `lr` was tuned for. The learning rate is scaled from it to
    `train.batch_size`: linearly for SGD, and by the square root for the others."""
    backbone_factor: NonNegativeFloat = 1
    """The backbone's learning rate, as a multiple of `lr`. A ViT's adapter is new, and gets all of `lr`."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1
    """Layer-wise learning rate decay: each block of a ViT gets this fraction of the next block's rate."""
    weight_decay: NonNegativeFloat = 0.05
    """The weight decay. It is not applied to biases and normalisation layers."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """SGD's and Muon's momentum, and AdamW's first beta."""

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
    """`train.schedule`: the learning rate schedule, in fractions of the run."""

    type: Literal["cosine", "step"] = "cosine"
    """How the learning rate decays after the warm-up."""
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """The fraction of the run over which the learning rate rises from zero."""
    milestones: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = DEFAULT_MILESTONES
    """For `step`: the fractions of the run after which the learning rate drops."""
    gamma: Annotated[float, Field(gt=0, le=1)] = DEFAULT_GAMMA
    """For `step`: the factor on the learning rate at each milestone."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        points = [self.warmup, *self.milestones]
        is_rising = points == sorted(set(points))
        if self.type == "step" and not is_rising:
            raise Contradiction(
                "the milestones must come after the warm-up, in rising order",
                ("milestones", "warmup"),
                "give all of them as fractions of the run, like warmup: 0.01, milestones: [0.67, 0.92]",
            )

        sets_step_keys = self.milestones != DEFAULT_MILESTONES or self.gamma != DEFAULT_GAMMA
        if self.type == "cosine" and sets_step_keys:
            raise Contradiction(
                "milestones and gamma have no effect on a cosine schedule",
                ("type", "milestones", "gamma"),
                "set type: step, or leave them out",
            )
        return self


class TrainConfig(Section):
    """`train`: the length of the run, the batch, the optimiser, and when to evaluate and save."""

    epochs: PositiveFloat | None = 12
    """The length of the run in epochs, which need not be a whole number."""
    max_steps: PositiveInt | None = None
    """The length of the run in steps. It replaces an inherited `epochs`. If you set both in the same
    file or on the command line, the run ends at the shorter."""
    max_minutes: PositiveFloat | None = None
    """The length of the run in minutes, from the start of the command to its report. The schedule is
    [fitted to the measured speed](training.md#a-time-limit). It replaces an inherited `epochs` or
    `max_steps`, and each of those replaces an inherited `max_minutes`. If you set several in the same
    file or on the command line, the run ends at the shortest."""
    folds: Annotated[int, Field(ge=2)] | None = None
    """[Cross-validation](label-less.md#folds-for-a-tiny-dataset): the number of folds. `--folds` sets it."""
    fold: PositiveInt | None = None
    """The one of the `folds` that this run is scored on. Unset: all are run, after a model on all images."""
    teacher: PathText | None = None
    """The weights of a [larger model to learn from](label-less.md#a-teacher-and-unlabelled-images)."""
    batch_size: PositiveInt = 2
    """The total number of images in a step, over all processes and micro-batches."""
    accumulate: PositiveInt = 1
    """Gradient accumulation: the number of micro-batches that each process splits its images into.
    It does not change the batch size. detkit splits further if the [memory](gpu.md#memory) requires it."""
    seed: NonNegativeInt = 0
    """The seed for the initial weights, the order of the images, the augmentation, and the sampled
    anchors and RoIs."""
    precision: Precision = "auto"
    """The precision of training. `auto` [depends on the device](fast-paths.md#precision): bf16 or
    fp16 on a GPU with tensor cores, and fp32 elsewhere unless `model.bf16_on_cpu` is set."""
    compile: bool = False
    """Whether training uses `torch.compile` for the backbone, the neck and the RPN's head."""
    gradient_checkpointing: bool = False
    """Saves memory by running the backbone's blocks and the heads' convolutions again in the
    backward pass. detkit turns it on if the smallest micro-batch does not fit otherwise."""
    sync_bn: bool = False
    """SyncBN: `bn` layers take their statistics from the images of all processes."""
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    clip_norm: PositiveFloat | None = None
    """Gradients are clipped to this norm. Unset: they are not clipped."""
    ema: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The decay of an exponential moving average (EMA) of the weights, such as 0.999. The EMA
    weights are the ones that are evaluated and saved."""
    eval_every: PositiveFloat = 1
    """The number of epochs between evaluations, each of which also saves a checkpoint."""
    patience: PositiveInt | None = None
    """Early stopping: the run ends after this many evaluations without a higher AP."""
    save_every_minutes: PositiveFloat = 10
    """The longest time between two checkpoints, in minutes."""
    log_every: PositiveInt = 10
    """The number of steps between rows of `metrics.jsonl`."""
    writers: Annotated[tuple[WriterName, ...], BeforeValidator(_as_list)] = ("tensorboard",)
    """The [logs](training.md#logs) to write besides `metrics.jsonl`. If one fails, the run goes on."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.epochs is None and self.max_steps is None and self.max_minutes is None:
            raise Contradiction("the run has no length", ("epochs", "max_steps", "max_minutes"), "set one of them")
        if self.batch_size % self.accumulate:
            raise Contradiction(
                f"a step's {self.batch_size} images cannot be split into {self.accumulate} equal micro-batches",
                ("batch_size", "accumulate"),
                "batch_size counts all the images of a step, so make it a multiple of accumulate",
            )
        if self.fold and self.fold > (self.folds or 0):
            raise Contradiction(f"there is no fold {self.fold}", ("fold", "folds"), "leave fold out")
        if self.folds and self.patience:
            what = "early stopping would choose each fold's model by the images that it is scored on"
            raise Contradiction(what, ("patience", "folds"), "leave patience out")
        return self

    def for_one_model(self) -> Self:
        """With folds, the models share the time. Each is scored only at its end, so no image chooses a checkpoint."""
        if not self.folds:
            return self
        minutes = self.max_minutes and self.max_minutes / (self.folds + 1)
        return self.model_copy(update={"max_minutes": minutes, "eval_every": 1e9})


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
