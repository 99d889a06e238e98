"""Gives each box a mask, from SAM 2.1 (Ravi et al., 2024), for `detkit convert --add-masks`."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import cv2
import msgspec
import numpy as np
import torch

from detkit.cache import cache_path
from detkit.data.annotations import Annotations
from detkit.data.copies import PixelReader
from detkit.data.grouping import rows_by_value
from detkit.data.images.decoding import viewable
from detkit.data.mask_table import MaskTable, pack_masks
from detkit.fast.precision import DTYPES, autocast, device_precision
from detkit.files import atomic_write
from detkit.progress import progress_bar
from detkit.structures.masks import Bitmap, Rle, Size, Window
from detkit.weights.foreign.state import read_state
from detkit.weights.sources import locate

MODEL = "facebook/sam2.1-hiera-tiny"
VERSION = 1  # of the cached masks; it changes with the method
INPUT_SIDE = 1024
MEAN = np.array([123.675, 116.28, 103.53], np.float32)
STD = np.array([58.395, 57.12, 57.375], np.float32)
# SAM draws on a grid of 256 cells. An object that is smaller than this share of its image gets a crop.
LEAST_SHARE = 1 / 64
SMALLEST_CROP = 256
PROMPTS_AT_ONCE = 8  # each takes a copy of the image's features

Outlined = list[tuple[list[int], float]]  # for each box of an image: its mask's run lengths, and the confidence


class Sam:
    """Outlines the objects in boxes. The model is loaded when it is first needed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    @cached_property
    def _model(self) -> Any:
        from transformers import Sam2Config, Sam2Model

        model = Sam2Model(Sam2Config())  # whose defaults are this size's
        tensors = read_state(locate(MODEL))
        model.load_state_dict({name: tensors[name] for name in model.state_dict()})  # the others are for videos
        return model.to(self._device).eval()

    def outline(self, pixels: np.ndarray, boxes: np.ndarray) -> Outlined:
        """The masks in an image, uint8 [H, W, 3], for `boxes` [N, 4]: x0 y0 x1 y1, within the image."""
        size = pixels.shape[0], pixels.shape[1]
        found = {}
        for (x0, y0, x1, y1), rows in crops_for(boxes, size):
            masks = self._in_crop(pixels[y0:y1, x0:x1], boxes[rows] - (x0, y0, x0, y0))
            for row, (mask, confidence) in zip(rows, masks, strict=True):
                found[row] = mask.moved(x0, y0).to_rle(size).runs.tolist(), confidence
        return [found[row] for row in range(len(boxes))]

    def _in_crop(self, pixels: np.ndarray, boxes: np.ndarray) -> list[tuple[Bitmap, float]]:
        height, width = pixels.shape[:2]
        shrinks = min(height, width) > INPUT_SIDE
        square = cv2.resize(pixels, (INPUT_SIDE,) * 2, interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR)
        image = torch.from_numpy((square - MEAN) / STD).permute(2, 0, 1)[None].to(self._device)
        prompts = torch.tensor(boxes * INPUT_SIDE / (width, height, width, height), dtype=torch.float32)
        prompts = prompts.to(self._device)

        model, masks = self._model, []
        with torch.inference_mode():
            with autocast(self._device, DTYPES[device_precision(self._device, bf16_on_cpu=True)]):
                features = model.get_image_embeddings(image)
            features = [level.float() for level in features]  # bf16 would round a prompt by several pixels
            for start in range(0, len(boxes), PROMPTS_AT_ONCE):
                part = slice(start, start + PROMPTS_AT_ONCE)
                output = model(image_embeddings=features, input_boxes=prompts[None, part], multimask_output=False)
                logits, scores = output.pred_masks[0, :, 0].cpu().numpy(), output.iou_scores[0, :, 0].tolist()
                masks += [_mask_in_box(*one, (height, width)) for one in zip(logits, scores, boxes[part], strict=True)]
        return masks


def crops_for(boxes: np.ndarray, size: Size) -> Iterator[tuple[Window, list[int]]]:
    """Share `boxes` [N, 4] among few crops, so that none is tiny in its crop. Yields each crop and its rows."""
    limits = np.array(size[::-1])
    sides = (boxes[:, 2:] - boxes[:, :2]).max(1)
    is_left = np.ones(len(boxes), bool)
    for row in np.argsort(sides, kind="stable").tolist():
        if not is_left[row]:
            continue
        crop_sides = np.minimum(max(sides[row] / LEAST_SHARE, SMALLEST_CROP), limits).astype(int)
        start = ((boxes[row, :2] + boxes[row, 2:] - crop_sides) / 2).clip(0, limits - crop_sides).astype(int)
        is_inside = is_left & (boxes[:, :2] >= start).all(1) & (boxes[:, 2:] <= start + crop_sides).all(1)
        is_left &= ~is_inside
        yield Window(*start.tolist(), *(start + crop_sides).tolist()), np.flatnonzero(is_inside).tolist()


def _mask_in_box(logits: np.ndarray, score: float, box: np.ndarray, size: Size) -> tuple[Bitmap, float]:
    """Cut SAM's `logits` [256, 256], which cover an image of `size`, to a box. Also returns the confidence.

    That is SAM's own estimate of the IoU, `score`, times the share of the mask that lies in the box,
    times the share of the box that the mask spans.
    """
    x0, y0 = np.floor(box[:2]).astype(int).tolist()
    x1, y1 = np.ceil(box[2:]).astype(int).tolist()
    x_step, y_step = logits.shape[1] / size[1], logits.shape[0] / size[0]
    to_grid = np.array([[x_step, 0, (x0 + 0.5) * x_step - 0.5], [0, y_step, (y0 + 0.5) * y_step - 0.5]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    inside = cv2.warpAffine(logits, to_grid, (x1 - x0, y1 - y0), flags=flags, borderMode=cv2.BORDER_REPLICATE) > 0
    if not inside.any():  # SAM sees nothing, so the mask is the box
        return Bitmap(x0, y0, ~inside), 0.0

    mask = Bitmap.crop(inside)
    share_inside = min(1, inside.sum() * x_step * y_step / (logits > 0).sum())
    return mask.moved(x0, y0), float(score * share_inside * mask.pixels.size / inside.size)


def with_masks_added(split: Annotations, read: PixelReader, sam: Sam) -> Annotations:
    """A copy of a repaired split in which every object has a mask. Crowd regions stay as they are.

    Each image's masks are cached at once, so a command that is killed goes on where it stopped.
    """
    objects = split.objects
    rows = np.flatnonzero(~objects.has_mask & ~objects.crowd)
    rows = rows[np.argsort(objects.image[rows], kind="stable")]
    boxes = objects.corners[rows].clip(0, np.tile(split.limits()[rows], 2))
    by_image = zip(split.images, rows_by_value(objects.image[rows], len(split.images)), strict=True)
    tasks = [(image, boxes[own]) for image, own in by_image if len(own)]

    masks, confidences = [], []
    for image, own_boxes in progress_bar(f"adding masks to {split.path.name}", tasks, unit="image"):
        pixels = viewable(read(image))
        key = hashlib.sha256(repr((VERSION, pixels.shape)).encode() + pixels.tobytes() + own_boxes.tobytes())
        path = cache_path("masks", key.hexdigest()[:32])
        try:
            outlined = msgspec.msgpack.decode(path.read_bytes(), type=Outlined)
        except (OSError, msgspec.MsgspecError):
            outlined = sam.outline(pixels, own_boxes)
            with suppress(OSError), atomic_write(path) as temporary:  # a read-only cache only costs time
                temporary.write_bytes(msgspec.msgpack.encode(outlined))
        masks += [Rle((pixels.shape[0], pixels.shape[1]), np.array(runs)) for runs, _ in outlined]
        confidences += [confidence for _, confidence in outlined]

    table, measures = pack_masks(masks)
    changes = {
        "mask": len(split.masks) + np.arange(len(rows)),
        "extent": measures.extent,
        "area": measures.area,
        "model_confidence": confidences,
    }
    columns = {name: getattr(objects, name).copy() for name in changes}
    for name, values in changes.items():
        columns[name][rows] = values
    return replace(split, objects=replace(objects, **columns), masks=MaskTable.join([split.masks, table]))
