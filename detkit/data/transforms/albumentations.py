"""Takes a Sample through the user's Albumentations pipeline, with all of its objects' fields in step.

The library drops and repeats boxes and keypoints as it likes, so each carries its place along:
a box is x0, y0, x1, y1, its row and its visible share, and a keypoint is x, y, its row and its column.
Every plain field then follows its box's row.
"""

import inspect
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from random import Random
from typing import Any

import albumentations as A
import cv2
import numpy as np
from numpy.random import Generator

from detkit.config.augment import AugmentConfig
from detkit.config.importing import import_object
from detkit.data.mirrors import keypoint_pairs, mirrored_names, unpaired_keypoints
from detkit.data.transforms.geometry import MIN_CUT_SIDE
from detkit.errors import ConfigError
from detkit.structures.fields import KINDS
from detkit.structures.instances import Instances, Sample
from detkit.structures.masks import Bitmap, Size, Window

KEY = "augment.albumentations"
ROW, VISIBLE = 4, 5  # the further columns of a box
# The library's box may be that of an ellipse, so a mask is looked for this share of a side beyond it.
MASK_MARGIN = 0.25
FIRST_CODE = 256  # above any `fill_mask` that a pipeline for uint8 masks has

FOR_THE_NETWORK = {"Normalize", "ToTensorV2", "ToTensor3D"}
GIVEN_TARGETS = {"image", "mask", "bboxes", "keypoints"}
MIRRORS = {"HorizontalFlip", "VerticalFlip", "Transpose", "D4", "SquareSymmetry"}
REPEATING_BORDERS = (cv2.BORDER_REFLECT, cv2.BORDER_REFLECT_101, cv2.BORDER_WRAP)
BOX_FILTERS = ("min_area", "min_visibility", "min_width", "min_height", "max_accept_ratio")


def load_pipeline(config: AugmentConfig, classes: Sequence[str], keypoints: Sequence[str]) -> "Pipeline":
    """Import and check the pipeline that the config names. `classes` and `keypoints` are the model's names."""
    path = config.albumentations
    assert path is not None
    found = import_object(path, KEY)

    fix = "name an A.Compose, or a function without arguments that returns one"
    if inspect.isfunction(found):
        try:
            inspect.signature(found).bind()
        except TypeError as error:
            raise ConfigError(f"{path} cannot be called: {error}", KEY, fix) from None
        found = found()
    if not isinstance(found, A.Compose):
        raise ConfigError(f"{path} gives a {type(found).__name__}", KEY, fix)

    _check_pipeline(found, config, classes, keypoints)
    return Pipeline(found, config.min_visible)


def _check_pipeline(
    compose: A.Compose, config: AugmentConfig, classes: Sequence[str], keypoints: Sequence[str]
) -> None:
    """Raise a ConfigError for the first transform that would spoil the image or its labels."""
    sided = _sided_names(config, classes, keypoints)
    for transform in _all_transforms(compose):
        name = type(transform).__name__
        kinds = {kind.__name__ for kind in type(transform).__mro__}
        repeats_image = getattr(transform, "border_mode", None) in REPEATING_BORDERS

        if kinds & FOR_THE_NETWORK:
            fix = "remove it; detkit takes uint8 images, and normalises them by model.input.mean and std"
            raise ConfigError(f"the pipeline has a {name}", KEY, fix)
        if missing := sorted(set(getattr(transform, "targets_as_params", ())) - GIVEN_TARGETS):
            fix = "remove it; to mix images, use augment.mosaic or augment.copy_paste"
            raise ConfigError(f"the pipeline's {name} needs {missing[0]!r}, which detkit does not pass", KEY, fix)
        if sided and kinds & MIRRORS:
            fix = "remove it, and use augment.flip or augment.vertical_flip, which swap left and right"
            raise ConfigError(f"the pipeline's {name} would leave a mirrored {sided[0]!r} with that label", KEY, fix)
        if repeats_image and (sided or keypoints):
            what = f"the border of the pipeline's {name} repeats objects, whose sides or keypoints would be wrong"
            raise ConfigError(what, KEY, "give it border_mode=cv2.BORDER_CONSTANT")
        if isinstance(transform, A.Compose):
            _check_box_filters(transform)


def _all_transforms(transform: Any) -> Iterator[Any]:
    """A transform and, if it is a composition, all those in it, however deep."""
    yield transform
    if isinstance(transform, A.BaseCompose):
        for inner in transform.transforms:
            yield from _all_transforms(inner)


def _check_box_filters(compose: A.Compose) -> None:
    """detkit replaces `bbox_params`. Their format does not matter, but a filter there would silently not apply."""
    processor = compose.processors.get("bboxes")
    for name in BOX_FILTERS:
        if processor is not None and getattr(processor.params, name):
            what = f"the pipeline's bbox_params set {name}, but an object that it drops would be taught as background"
            raise ConfigError(what, KEY, "remove bbox_params, and set augment.min_visible, which ignores such objects")


def _sided_names(config: AugmentConfig, classes: Sequence[str], keypoints: Sequence[str]) -> list[str]:
    """The classes and keypoints that a mirror turns, or may turn, into others."""
    pairs = [*config.swap_classes, *mirrored_names(classes), *keypoint_pairs(keypoints, config.swap_keypoints)]
    paired = [one for one, other in pairs if one != other]
    return paired + unpaired_keypoints(keypoints, config.swap_keypoints)


class Pipeline:
    """Applies a user's Compose to a resized sample. Its own seed and target parameters are replaced.

    An object of which it leaves less than `min_visible` becomes a region to ignore.
    """

    def __init__(self, compose: A.Compose, min_visible: float) -> None:
        transforms = deepcopy(compose.transforms)  # a Compose writes into its transforms
        self._min_visible = min_visible
        self._moves_pixels = not all(
            isinstance(one, A.ImageOnlyTransform | A.BaseCompose) for one in _all_transforms(compose)
        )
        if not self._moves_pixels:
            self._compose = A.Compose(transforms, p=compose.p)
            return

        self._compose = _MeasuringCompose(
            transforms,
            p=compose.p,
            bbox_params=A.BboxParams("pascal_voc", clip=True),
            keypoint_params=A.KeypointParams("xy"),
            mask_interpolation=cv2.INTER_NEAREST,
        )

    def __call__(self, sample: Sample, random: Generator) -> Sample:
        # `set_random_seed` would give every transform the same draws, so they would all apply together.
        seed = int(random.integers(2**63))
        self._compose.set_random_state(np.random.default_rng(seed), Random(seed))
        if not self._moves_pixels:
            return replace(sample, image=self._apply(sample)["image"])

        before = sample.instances
        if geometric := sorted(before.extras.keys() & KINDS.keys()):
            # The library's warps are not affine, and it only knows boxes, masks and keypoints.
            what = f"the pipeline moves pixels, and cannot move the objects' {geometric[0]} with them"
            raise ConfigError(what, KEY, "keep only its transforms that change colours, and use detkit's for the rest")

        mask_map = _MaskMap(before.masks, sample.size)
        result = self._apply(sample, bboxes=_boxes_of(sample), keypoints=_keypoints_of(sample), mask=mask_map.codes)

        boxes = np.asarray(result["bboxes"], np.float32).reshape(-1, VISIBLE + 1)
        rows = boxes[:, ROW].round().astype(int)
        keypoints = _placed_keypoints(before.keypoints, result["keypoints"], result["image"].shape[:2])
        after = replace(
            before[rows],
            boxes=boxes[:, :4].copy(),
            crowd=before.crowd[rows] | (boxes[:, VISIBLE] < self._min_visible),
            keypoints=keypoints[rows],
        )
        has_moved = ~np.isclose(after.boxes, before.boxes[rows], atol=0.01).all(1)
        after = _with_masks(after, rows, has_moved, mask_map, result["mask"])

        sides = after.boxes[:, 2:] - after.boxes[:, :2]
        is_sliver = has_moved & (sides < MIN_CUT_SIDE).any(1)
        return replace(sample, image=result["image"], instances=after[~is_sliver])

    def _apply(self, sample: Sample, **targets: np.ndarray) -> dict[str, Any]:
        """Run the pipeline, and check that its image still has the type and the bands that the model takes."""
        try:
            result = self._compose(image=sample.image.copy(), **targets)
        except Exception as error:  # a user's pipeline can raise anything
            what = f"the pipeline failed on {sample.name}: {type(error).__name__}: {error}"
            fix = f"it gets the image after scaling and cropping, here uint8 {list(sample.image.shape)}"
            raise ConfigError(what, KEY, fix) from error

        image = np.asarray(result["image"])
        bands = sample.image.shape[2]
        if image.dtype != np.uint8 or image.shape[2:] != (bands,):
            what = f"the pipeline made {image.dtype} {list(image.shape)} of {sample.name}"
            raise ConfigError(what, KEY, f"keep the image uint8 [H, W, {bands}]; detkit normalises it")
        return result


class _MeasuringCompose(A.Compose):
    """Notes how much of each box a transform has left in the image, before the library clips it."""

    def check_data_post_transform(self, data: dict[str, Any]) -> dict[str, Any]:
        boxes = data["bboxes"]  # here as fractions of the image
        if len(boxes):
            whole = (boxes[:, 2:4] - boxes[:, :2]).prod(1)
            inside = (boxes[:, 2:4].clip(0, 1) - boxes[:, :2].clip(0, 1)).prod(1)
            boxes[:, VISIBLE] *= np.divide(inside, whole, out=np.zeros_like(whole), where=whole > 0)
        return super().check_data_post_transform(data)


def _boxes_of(sample: Sample) -> np.ndarray:
    """A sample's boxes for the library, float32 [N, 6]."""
    count = len(sample.instances)
    return np.c_[sample.instances.boxes, np.arange(count), np.ones(count)].astype(np.float32)


def _keypoints_of(sample: Sample) -> np.ndarray:
    """The labelled keypoints in the image, float32 [K, 4]. The library has pixel centres at whole numbers."""
    keypoints = sample.instances.keypoints
    limits = np.array(sample.size[::-1])
    is_inside = ((keypoints[..., :2] >= 0) & (keypoints[..., :2] <= limits)).all(2)
    rows, columns = np.nonzero(is_inside & (keypoints[..., 2] > 0))
    points = (keypoints[rows, columns, :2] - 0.5).clip(0, limits - 1)
    return np.c_[points, rows, columns].astype(np.float32)


def _placed_keypoints(before: np.ndarray, survivors: np.ndarray, size: Size) -> np.ndarray:
    """Put the library's `survivors` [K, 4] in their places among `before` [N, P, 3]. The rest are unlabelled."""
    survivors = np.asarray(survivors).reshape(-1, 4)
    # The library's pixel centres are whole numbers, so it keeps points up to half a pixel past the far edges.
    survivors = survivors[(survivors[:, :2] + 0.5 < size[::-1]).all(1)]
    rows, columns = survivors[:, 2:].round().astype(int).T
    after = np.zeros_like(before)
    after[rows, columns] = np.c_[survivors[:, :2] + 0.5, before[rows, columns, 2]]
    return after


class _MaskMap:
    """All of a sample's masks as one image, where Albumentations would take a whole image for each.

    `codes`, integer [H, W], is 0 on the background, and has one value for each set of overlapping masks.
    `masks` is object [N], of Bitmaps and None, in an image of `size`.
    """

    def __init__(self, masks: np.ndarray, size: Size) -> None:
        self.codes = np.zeros(size, np.int32)
        self._owners: list[frozenset[int]] = [frozenset()] * FIRST_CODE  # by code: the masks' rows
        for row, mask in enumerate(masks):
            if mask is not None:
                self._add(row, mask)

        self._codes_of: list[list[int]] = [[] for _ in masks]
        for code, rows in enumerate(self._owners):
            for row in rows:
                self._codes_of[row].append(code)

        if len(self._owners) <= np.iinfo(np.uint16).max:
            self.codes = self.codes.astype(np.uint16)  # which more of OpenCV's functions take

    def mask(self, row: int, codes: np.ndarray, window: Window) -> Bitmap:
        """Read one object's mask back from a `window` of the transformed `codes`."""
        is_own = np.zeros(len(self._owners) + 1, bool)
        is_own[self._codes_of[row]] = True
        pixels = is_own.take(codes[window.y0 : window.y1, window.x0 : window.x1], mode="clip")
        return Bitmap.crop(pixels).moved(window.x0, window.y0)

    def _add(self, row: int, mask: Bitmap) -> None:
        region = mask.under(self.codes)
        covered = region[mask.pixels]

        new_codes = np.zeros(len(self._owners), np.int32)
        for code in np.flatnonzero(np.bincount(covered)):
            new_codes[code] = len(self._owners)
            self._owners.append(self._owners[code] | {row})
        region[mask.pixels] = new_codes[covered]


def _with_masks(
    instances: Instances, rows: np.ndarray, has_moved: np.ndarray, mask_map: _MaskMap, codes: np.ndarray
) -> Instances:
    """Give the objects their transformed masks, and fit the boxes that have moved to those.

    `rows` [N] are the objects' rows in `mask_map`. An object that has lost its whole mask is ignored.
    """
    boxes = instances.boxes.copy()
    masks = instances.masks.copy()
    crowd = instances.crowd.copy()
    is_repeated = np.bincount(rows)[rows] > 1  # by a reflecting border; each copy keeps to its own box
    for index, old in enumerate(instances.masks):
        if old is None:
            continue
        window = _window_around(boxes[index], 0 if is_repeated[index] else MASK_MARGIN, codes.shape)
        mask = masks[index] = mask_map.mask(rows[index], codes, window)
        if not mask.area():
            crowd[index] |= old.area() > 0
        elif has_moved[index]:
            boxes[index] = mask.extent()
    return replace(instances, boxes=boxes, masks=masks, crowd=crowd)


def _window_around(box: np.ndarray, margin: float, size: tuple[int, ...]) -> Window:
    """The pixels of an image of `size` within a pixel, and the share `margin` of each side, of a box."""
    height, width = size
    reach = 1 + margin * (box[2:] - box[:2])
    corners = np.r_[np.floor(box[:2] - reach), np.ceil(box[2:] + reach)]
    return Window(*corners.clip(0, (width, height, width, height)).astype(int).tolist())
