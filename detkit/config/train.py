"""The section `train`, with its optimiser and its schedule."""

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

from detkit.config.section import Contradiction, PathText, Section, as_list

WriterName = Literal["tensorboard", "wandb", "mlflow"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]

# The classic 1x schedule, whose learning rate drops tenfold after epochs 8 and 11 of 12.
DEFAULT_MILESTONES = (2 / 3, 11 / 12)
DEFAULT_GAMMA = 0.1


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
    writers: Annotated[tuple[WriterName, ...], BeforeValidator(as_list)] = ("tensorboard",)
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
