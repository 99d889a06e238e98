"""Chooses a recipe, by one set of rules for all datasets: the model, its input and the augmentation.

A rule decides which keys to set, and says why. The values that depend on the data come from from_data.py.
"""

from detkit.config.features import resnet_depth
from detkit.config.heads import AnchorConfig
from detkit.config.model import InputConfig, ModelConfig
from detkit.config.sizes import BACKBONE, DEFAULT_SIZE, SIZE, names_a_model, size_settings
from detkit.config.source import ConfigSource
from detkit.recipe import from_data
from detkit.recipe.choices import Budget, Choices, Machine
from detkit.recipe.survey import Survey
from detkit.recipe.training import (
    backbone_kind,
    choose_batch_size,
    choose_optimiser,
    choose_schedule,
    device_budget,
    expected_epochs,
    object_heads,
)

SHORT_SIDE, MAX_SIDE, TILES = "model.input.short_side", "model.input.max_side", "model.input.tiles"
FEWEST_PROPOSALS = 400
FEWEST_PROBED_CLASSES = 5  # the box head alone soon tells fewer apart
LEAST_EPOCHS_TO_ROTATE = 20  # in fewer, a model memorises too little for rotation to pay
OBJECT_HEAD_CONVS = {"model.mask_head": 2, "model.keypoint_head": 4}  # the U-Net has three more


def choose_recipe(user: ConfigSource, data: Survey, machine: Machine, trained: ModelConfig | None = None) -> Choices:
    """Choose settings for the keys that the `user` has not set, each with its reason.

    A rule looks at the data, the machine and the choices before it, so their order matters.
    `trained` is the model in the user's `model.weights`; the rules keep what it has learnt.
    """
    choices = Choices(user)

    _choose_task(choices, data, trained)
    _choose_starting_model(choices, machine, trained)
    budget = device_budget(choices, machine)
    is_fine_tuning = choices.has("model.weights")  # a whole detector's, not only a backbone's
    if not is_fine_tuning:
        _choose_new_heads(choices, machine)
        _choose_probe(choices, data)
    if choices.has("model.mask_head"):
        choices.choose({"model.mask_head.dice_weight": 1}, "a thin mask should count as much as a full one")

    # torchvision's COCO detectors know objects of every size.
    if trained and not str(choices.get("model.weights")).startswith("torchvision/"):
        _keep_resolution(choices, data, budget, trained.input)
    _choose_resolution(choices, data, budget)

    if is_fine_tuning:
        trained = trained or ModelConfig()  # the COCO detectors have the default anchors and counts
    _choose_anchors(choices, data, trained.rpn.anchors if trained else None)
    _choose_jitter_and_crop(choices, data, budget)
    if not is_fine_tuning:
        _choose_box_counts(choices, data)
        _choose_mixing(choices, data, budget)
    _choose_repeats(choices, data)

    choose_batch_size(choices, data, machine)
    choose_optimiser(choices, machine, trained)
    choose_schedule(choices, data, budget)
    _choose_rotation(choices, data, budget)
    return choices


def _choose_task(choices: Choices, data: Survey, trained: ModelConfig | None) -> None:
    """Choose among Keypoint, Mask and Faster R-CNN, by what the objects are labelled with.

    A head of the `trained` model stays, as it is, if the labels can train it.
    """
    keypoint_head = trained.keypoint_head if trained else None
    mask_head = trained.mask_head if trained else None

    if data.keypoint_share >= 0.25 or (keypoint_head and data.keypoint_share > 0):
        reason = f"{data.keypoint_share:.0%} of the objects have keypoints: a Keypoint R-CNN"
        choices.choose({"model.keypoint_head.type": keypoint_head.type if keypoint_head else "standard"}, reason)
    elif keypoint_head:
        choices.choose({"model.keypoint_head": None}, "no object has keypoints")

    has_keypoints = choices.has("model.keypoint_head")
    if has_keypoints and not mask_head:
        return

    reason = f"{data.masked_share:.0%} of the objects have masks"
    if data.masked_share < 0.5:
        choices.choose({"model.mask_head": None}, reason if has_keypoints else f"{reason}: a Faster R-CNN")
    else:
        head_type = mask_head.type if mask_head else "standard"
        choices.choose({"model.mask_head.type": head_type}, f"{reason}: a Mask R-CNN")


def _choose_starting_model(choices: Choices, machine: Machine, trained: ModelConfig | None) -> None:
    """Unless the user has named a model, a GPU starts from a COCO detector, and a CPU gets a size."""
    if machine.gpu_memory and not choices.has(SIZE) and not choices.set_by_user(BACKBONE):
        choices.choose({"model.weights": _coco_detector(choices)}, "a GPU can afford a COCO-trained ResNet-50 detector")
    elif not machine.gpu_memory and not names_a_model(choices.user):
        reason = "DINOv2 learns most from few labels; model.size=nano is faster, and medium is a larger model"
        choices.choose({SIZE: DEFAULT_SIZE}, reason)

    kind = backbone_kind(choices, trained)
    if kind == "resnet" and not choices.has("model.weights"):
        _choose_imagenet_resnet(choices, machine)

    if kind == "vit" and not machine.gpu_memory:
        choices.choose({"model.backbone.frozen_stages": 5}, "frozen blocks leave a CPU time for more steps")
        if choices.has("model.backbone.cnn_weights") and not trained:
            reason = "the ResNet gives the detail, so the ViT can do with under half of the patches"
            choices.choose({"model.backbone.token_stride": 24}, reason)


def _coco_detector(choices: Choices) -> str:
    if choices.has("model.keypoint_head"):
        return "torchvision/keypointrcnn_resnet50_fpn"
    if choices.has("model.mask_head"):
        return "torchvision/maskrcnn_resnet50_fpn_v2"
    return "torchvision/fasterrcnn_resnet50_fpn_v2"


def _choose_imagenet_resnet(choices: Choices, machine: Machine) -> None:
    """Choose a depth and weights that match. The user may have set either of the two."""
    depth = 50 if machine.gpu_memory else 18
    depth = choices.get("model.backbone.depth", resnet_depth(choices.get("model.backbone.weights")) or depth)

    reason = "a small ImageNet network suits a CPU" if depth == 18 else "the depth and the weights must match"
    choices.choose({"model.backbone.depth": depth, "model.backbone.weights": f"timm/resnet{depth}.a1_in1k"}, reason)


def _choose_new_heads(choices: Choices, machine: Machine) -> None:
    """Shape the neck and the heads of a model in which they are trained from scratch."""
    if not choices.has(SIZE):
        size = size_settings("large" if machine.gpu_memory else DEFAULT_SIZE, choices.user)
        parts = ("model.neck", "model.box_head")
        borrowed = {f"{part}.{key}": value for part in parts for key, value in size.get(part).items()}
        choices.choose(borrowed, f"the neck and the box head of the size {size.get(SIZE)} suit the device")

    for head in object_heads(choices):
        layers = {"channels": choices.get("model.neck.channels"), "norm": "gn", "convs": OBJECT_HEAD_CONVS[head]}
        choices.choose({f"{head}.{key}": value for key, value in layers.items()}, "this head should match the neck")
    if choices.has("model.mask_head"):
        masks = {"model.mask_head.unet": True, "model.mask_head.refine": True}
        choices.choose(masks, "thin and overlapping objects then get better masks")
        choices.choose({"model.mask_head.predictor_init": "shared"}, "masks are then learnt much sooner")
        choices.choose({"model.mask_head.rescore": True}, "an object with an unsure mask should rank lower")


def _choose_probe(choices: Choices, data: Survey) -> None:
    is_pretrained_vit = backbone_kind(choices, None) == "vit" and choices.has("model.backbone.weights")
    if is_pretrained_vit and (classes := len(set(data.labels.tolist()))) >= FEWEST_PROBED_CLASSES:
        reason = f"the ViT's own features tell {classes} classes apart from fewer objects than the box head needs"
        choices.choose({"model.backbone.linear_probe": True}, reason)


def _keep_resolution(choices: Choices, data: Survey, budget: Budget, trained: InputConfig) -> None:
    """Keep the image size or the tiles of a trained model, which knows objects at that scale.

    They are not kept if the user sets a size, or if the images need tiles and the model has none.
    """
    if choices.set_by_user(SHORT_SIDE, MAX_SIDE):
        if trained.tiles:
            choices.choose({TILES: None}, "an image size is set, which tiles would ignore")
        return

    if trained.tiles:
        tiles = {f"{TILES}.size": trained.tiles.size, f"{TILES}.scale": trained.tiles.scale}
        choices.choose(tiles, "the weights were trained on such tiles")
    vanish = data.has_blocks or from_data.objects_vanish(data, trained.short_side)
    needs_tiles = vanish and from_data.needs_tiles(data, budget)
    if not choices.has(TILES) and not needs_tiles:
        small_side = data.small_object_side(trained.short_side)
        reason = f"the weights were trained at this size, at which the small objects measure {small_side:.0f} px"
        choices.choose({SHORT_SIDE: trained.short_side, MAX_SIDE: trained.max_side}, reason)


def _choose_resolution(choices: Choices, data: Survey, budget: Budget) -> None:
    """Scale images so that small objects can be found, or tile those that are too large for it."""
    if choices.has(TILES) or (choices.has(SHORT_SIDE) and choices.has(MAX_SIDE)):
        return

    if not choices.set_by_user(SHORT_SIDE, MAX_SIDE, TILES) and from_data.needs_tiles(data, budget):
        shrunk = data.median_object_side(max(budget.short_sides))
        reason = f"the images are large, and without tiles their objects would shrink to {shrunk:.0f} px"
        reason = "a mosaic is detected in tiles" if data.has_blocks else reason
        choices.choose({f"{TILES}.size": budget.tile, f"{TILES}.scale": from_data.tile_scale(data, budget)}, reason)
        return

    # The user may have set either side, and the other has to fit it.
    best = from_data.short_side(data, budget)
    short_side = choices.get(SHORT_SIDE, min(best, choices.get(MAX_SIDE, best)))
    reason = (
        f"the images' short side is about {data.short_side:.0f} px, "
        f"and at this size the small objects measure {data.small_object_side(short_side):.0f} px"
    )
    if choices.set_by_user(SHORT_SIDE):
        reason = f"that leaves room for the images' long side when their short side is {short_side} px"
    choices.choose({SHORT_SIDE: short_side, MAX_SIDE: from_data.max_side(data, short_side)}, reason)


def _choose_anchors(choices: Choices, data: Survey, trained: AnchorConfig | None) -> None:
    """Fit the anchors to small and to thin objects. A trained RPN keeps all of its own, and may gain some."""
    if choices.has(TILES):
        small_side = data.small_object_side() * choices.get(f"{TILES}.scale")
    else:
        small_side = data.small_object_side(choices.get(SHORT_SIDE))

    reason = f"the small objects measure {small_side:.0f} px"
    if trained is None:
        choices.choose({"model.rpn.anchors.sizes": from_data.new_anchor_sizes(small_side)}, reason)
    elif sizes := from_data.extended_anchor_sizes(small_side, trained.sizes):
        choices.choose({"model.rpn.anchors.sizes": sizes}, f"{reason}, too little for the trained anchors alone")

    usual_ratios = (trained or AnchorConfig()).ratios
    ratios = from_data.anchor_ratios(data, usual_ratios)
    if len(ratios) > len(usual_ratios):
        reason = f"{sum(data.thin_shares()):.0%} of the objects are long and thin"
        choices.choose({"model.rpn.anchors.ratios": ratios}, reason)


def _choose_box_counts(choices: Choices, data: Survey) -> None:
    """Give new heads as few proposals and sampled RoIs as the images need, which makes them faster."""
    per_level, per_image = from_data.proposals(data.most_objects, FEWEST_PROPOSALS, FEWEST_PROPOSALS)
    counts = {"model.rpn.test_proposals.per_level": per_level, "model.rpn.test_proposals.per_image": per_image}
    choices.choose(counts, f"the fullest image has {data.most_objects} objects")

    sampling = {"model.box_head.samples": from_data.roi_samples(data), "model.box_head.positive_fraction": 0.5}
    choices.choose(sampling, f"an image has about {data.objects_per_image:.0f} objects")


def _choose_jitter_and_crop(choices: Choices, data: Survey, budget: Budget) -> None:
    reason = f"objects of one class differ {data.size_spread():.1f} times in size"
    choices.choose({"augment.scale_jitter": from_data.scale_jitter(data)}, reason)

    if not choices.has(TILES):
        side = min(budget.crop, from_data.round_to_stride(choices.get(SHORT_SIDE)))
        crop = from_data.crop_that_holds(data, (side, side), choices.get(SHORT_SIDE), choices.get(MAX_SIDE))
        reason = "crops of one size are varied, quick and need no padding, and this size holds the objects"
        choices.choose({"augment.crop": crop}, reason)

    colour = {"brightness": 0.2, "contrast": 0.2, "saturation": 0.2, "hue": 0.03}
    reason = "lighting varies; the hue changes little, in case colour tells the classes apart"
    choices.choose({f"augment.colour.{key}": value for key, value in colour.items()}, reason)


def _choose_repeats(choices: Choices, data: Survey) -> None:
    threshold = from_data.repeat_threshold(data)
    has_several_classes = data.labels.min() < data.labels.max()  # one would only push the empty images out
    if has_several_classes and data.mean_repeats(threshold) > 1:
        reason = f"some classes are in under {threshold:.1%} of the images, and AP counts them like the others"
        choices.choose({"data.repeat_threshold": threshold}, reason)


def _choose_rotation(choices: Choices, data: Survey, budget: Budget) -> None:
    is_long = expected_epochs(choices, data, budget) >= LEAST_EPOCHS_TO_ROTATE
    # Whoever turns the flip off has labels that depend on the direction.
    is_directed = choices.has("model.keypoint_head") or choices.get("augment.flip") == 0
    if is_long and not is_directed and data.may_be_rotated():
        reason = "the objects lie at all angles, so the images have no up, and each is seen many times"
        choices.choose({"augment.rotation": 180}, reason)


def _choose_mixing(choices: Choices, data: Survey, budget: Budget) -> None:
    """Give new heads more objects in each step, by copy-paste and mosaic."""
    if choices.has(TILES):
        return  # each sample would decode several large images

    if pair := data.classes_by_surroundings():
        reason = f"{pair[0]!r} and {pair[1]!r} look alike and differ by their surroundings, which mixing would change"
        choices.choose({"augment.copy_paste": 0, "augment.mosaic": 0}, reason)
        return

    if choices.has("model.mask_head") and data.masked_share >= 0.5:
        choices.choose({"augment.copy_paste": 1}, "pasted objects give each step more to learn from")

    short_side = choices.get(SHORT_SIDE)
    if data.median_object_side(short_side) < min(short_side, budget.crop) / 3:
        choices.choose({"augment.mosaic": 0.5}, "the usual object fits into a quarter of a crop")
