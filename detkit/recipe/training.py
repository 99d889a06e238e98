"""The rules for training: what the device can afford, the batch size, the optimiser and the schedule."""

import math

from detkit.config.features import backbone_type
from detkit.config.model import ModelConfig
from detkit.data.loading.sampler import LEAST_LABELLED_SHARE
from detkit.recipe import from_data
from detkit.recipe.choices import Budget, Choices, Machine
from detkit.recipe.survey import Survey

# These are for a model without a `model.size`. A ResNet-18 takes about a quarter of an hour on two cores.
CPU_BUDGET = Budget(short_sides=(320, 640), small_object_side=24, crop=384, tile=512, images_seen=1600, epochs=(3, 60))
GPU_BUDGET = Budget(
    short_sides=(640, 1024), small_object_side=32, crop=1024, tile=1024, images_seen=40_000, epochs=(12, 100)
)
# In a size's minutes, two of the fastest cores see about this many crops. A faster CPU ends sooner.
CPU_IMAGES_SEEN = 8000
# A mask or keypoint head that trains on this many RoIs costs about as much as the rest of the model.
ROIS_OF_EQUAL_COST = 128
EVALUATIONS = 4  # in a whole run
# Learning rates for a batch of two images.
SHORT_RUN_LR = 2e-3  # for new heads on a CPU, which have only about a thousand steps
LR = 6e-4
VIT_LR = 1e-4  # for the last block
CNN_LR = 3e-4


def device_budget(choices: Choices, machine: Machine) -> Budget:
    """What the device can afford, within the config's `budget`, which a size sets."""
    budget = GPU_BUDGET if machine.gpu_memory else CPU_BUDGET
    budget = budget._replace(
        short_sides=choices.get("budget.short_sides", budget.short_sides),
        small_object_side=choices.get("budget.small_object_side", budget.small_object_side),
    )
    if machine.gpu_memory:
        return budget._replace(crop=max(budget.short_sides), tile=max(budget.short_sides))

    if minutes := choices.get("budget.cpu_minutes"):
        budget = budget._replace(images_seen=CPU_IMAGES_SEEN, epochs=(1, 100), minutes=minutes)
    return budget._replace(crop=choices.get("budget.cpu_crop", budget.crop))


def backbone_kind(choices: Choices, trained: ModelConfig | None) -> str:
    """The backbone's `type`, which is that of the `trained` detector if the run starts from one."""
    return trained.backbone.type if trained else backbone_type(choices.merged().get("model.backbone"))


def object_heads(choices: Choices) -> list[str]:
    """The config keys of the mask and keypoint heads, if the model has them."""
    return [head for head in ("model.mask_head", "model.keypoint_head") if choices.has(head)]


def choose_batch_size(choices: Choices, data: Survey, machine: Machine) -> None:
    """Choose the total batch size, over all processes and accumulated micro-batches."""
    if machine.gpu_memory:
        per_process = _images_per_gpu(machine.gpu_memory, data)
        reason = f"each GPU has {machine.gpu_memory:.0f} GiB, and there are {data.images} images"
    else:
        per_process = 2
        reason = "on a CPU, more steps beat larger ones"

    accumulate = choices.get("train.accumulate")
    choices.choose({"train.batch_size": per_process * machine.processes * accumulate}, reason)


def choose_optimiser(choices: Choices, machine: Machine, trained: ModelConfig | None) -> None:
    """Choose the optimiser, its learning rates, gradient clipping and the EMA.

    `trained` is the detector that the run starts from, if any.
    """
    is_vit = backbone_kind(choices, trained) == "vit"
    # Muon leaves large weights, which the usual rate for fine-tuning would hardly move.
    suits_muon = trained is None or trained.size is not None
    if suits_muon:
        choices.choose({"train.optimizer.type": "muon"}, "it teaches the heads in fewer steps than AdamW")

    kind = choices.get("train.optimizer.type")
    if kind == "sgd":
        settings = {"lr": 0.01, "lr_batch_size": 16, "weight_decay": 1e-4}
        reason = "these are usual for SGD"
    elif not suits_muon:
        settings = {"lr": 1e-4, "lr_batch_size": 4}
        reason = "a trained detector needs only a low learning rate"
    else:
        lr = SHORT_RUN_LR if trained is None and not machine.gpu_memory else LR
        backbone_lr = VIT_LR if is_vit else CNN_LR
        backbone_factor = min(1, backbone_lr / choices.get("train.optimizer.lr", lr))
        settings = {"lr": lr, "lr_batch_size": 2, "backbone_factor": round(backbone_factor, 3)}
        reason = "the heads have more to learn than the backbone"
    choices.choose({f"train.optimizer.{key}": value for key, value in settings.items()}, reason)

    if is_vit:
        choices.choose({"train.optimizer.layer_decay": 0.8}, "a ViT's early blocks have least to learn")

    reason = "gradient clipping and an EMA steady a run of small batches"
    choices.choose({"train.clip_norm": 5, "train.ema": 0.998}, reason)


def choose_schedule(choices: Choices, data: Survey, budget: Budget) -> None:
    """Choose as many epochs as the device can afford, and how often to evaluate."""
    affordable_samples = budget.images_seen / _sample_cost(choices, budget)
    epoch_samples = _samples_per_epoch(choices, data, budget)
    least, most = budget.epochs
    if choices.get("data.unlabelled"):  # the labelled images then come less often, and are memorised later
        most = round(most / LEAST_LABELLED_SHARE)
    epochs = min(max(round(affordable_samples / epoch_samples), least), most)

    unit = "crops" if choices.has("model.input.tiles") else "images"
    reason = f"an epoch has {epoch_samples:.0f} {unit}, and the device can afford about {affordable_samples:.0f}"
    choices.choose({"train.epochs": epochs}, reason)
    if budget.minutes:
        choices.choose({"train.max_minutes": budget.minutes}, "a slow CPU should end on time; give it more for more AP")

    eval_every = max(1, math.ceil(_stated_epochs(choices, data, budget) / EVALUATIONS))
    reason = "with this many epochs between them, evaluations show the progress and cost little time"
    choices.choose({"train.eval_every": eval_every}, reason)


def _images_per_gpu(gpu_memory: float, data: Survey) -> int:
    if gpu_memory >= 38 and data.images >= 1000:
        return 8
    if gpu_memory >= 20:
        return 4
    return 2


def _sample_cost(choices: Choices, budget: Budget) -> float:
    """Estimate the cost of one training sample, where a box detector's largest crop costs 1."""
    if choices.has("model.input.tiles"):
        side = choices.get("model.input.tiles.size", budget.tile)
    else:
        side = choices.get("model.input.short_side")
        if crop := choices.get("augment.crop"):
            side = math.sqrt(min(min(crop), side) * min(max(crop), choices.get("model.input.max_side")))

    # The heads cost as much on a small crop as on a large one, so cost falls less than area.
    relative_side = side / budget.crop
    size_factor = max(relative_side, relative_side**2)

    extra_heads = len(object_heads(choices))
    samples = choices.get("model.box_head.samples", 128)  # a trained model's is not known here, so this is a guess
    positives = samples * choices.get("model.box_head.positive_fraction")
    heads_factor = 1 + extra_heads * positives / ROIS_OF_EQUAL_COST
    return size_factor * heads_factor


def _samples_per_epoch(choices: Choices, data: Survey, budget: Budget) -> float:
    """Count an epoch's samples: its images, or with tiles, the crops that would cover them; and their repeats."""
    repeats = data.mean_repeats(choices.get("data.repeat_threshold"))
    if not choices.has("model.input.tiles"):
        return repeats * data.images

    scale = choices.get("model.input.tiles.scale")
    tile = choices.get("model.input.tiles.size", budget.tile)
    return repeats * from_data.tiles_per_epoch(data, tile, scale)


def expected_epochs(choices: Choices, data: Survey, budget: Budget) -> float:
    """The run's length, after `choose_schedule`. If only a time limit ends it, this is an estimate."""
    if epochs := _stated_epochs(choices, data, budget):
        return epochs
    share = choices.get("train.max_minutes", 0) / budget.minutes if budget.minutes else 1
    return share * budget.images_seen / _sample_cost(choices, budget) / _samples_per_epoch(choices, data, budget)


def _stated_epochs(choices: Choices, data: Survey, budget: Budget) -> float:
    """The run ends at `train.epochs` or at `train.max_steps`. It is 0 if only a time limit ends the run."""
    max_samples = choices.get("train.max_steps", math.inf) * choices.get("train.batch_size")
    epochs = min(choices.get("train.epochs", math.inf), max_samples / _samples_per_epoch(choices, data, budget))
    return epochs if math.isfinite(epochs) else 0
