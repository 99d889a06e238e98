"""Divides a mosaic into blocks, which are then checked, held out, loaded and scored as images. No copy is written."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise, product
from typing import Any

import numpy as np

from detkit.config.augment import AugmentConfig
from detkit.config.data import DataConfig
from detkit.data.annotations import Annotations, ImageEntry, Objects
from detkit.data.findings import Findings
from detkit.data.grouping import rows_by_value
from detkit.data.images.geo import block_path, has_data, is_tiff, open_raster
from detkit.data.limits import MAX_SIDE, is_too_large
from detkit.data.mask_table import MaskTable, WrittenMask, pack_masks
from detkit.structures.masks import Polygons, Rle, Size, Window, decompress_runs

LARGEST_BLOCK = 2048  # each training crop decodes a whole block
LEAST_BLOCKS = 16  # from which to hold some out
SMALLEST_BLOCK = 256
OBJECTS_ACROSS = 4  # a block is this many times as wide as the large objects, so that few are cut


def in_blocks(source: Annotations, config: DataConfig, findings: Findings, is_map: bool, is_alone: bool) -> Annotations:
    """A source whose mosaics are replaced by their blocks. Its images are located, and its labels in pixels.

    A mosaic is a TIFF that is too large to decode. If the source `is_map`, it is also any large one; and
    any at all if the source `is_alone`, without a validation split, and has too few images to hold one out.
    """
    if not any(image.path and is_tiff(image.path) for image in source.images):
        return source

    images: list[ImageEntry] = []
    tables, masks = [], [source.masks]
    mask_count = len(source.masks)
    for image, rows in zip(source.images, rows_by_value(source.objects.image, len(source.images)), strict=True):
        objects = source.objects[rows]
        blocks = None
        may_be_mosaic = is_map or image.size is None or is_too_large(image.size)
        if image.path and is_tiff(image.path) and may_be_mosaic:
            with suppress(OSError, ValueError), open_raster(image.path) as raster:  # the checks say what is wrong
                side = _block_side(raster.shape, objects, is_map, is_alone and len(source.images) < 4)
                if side and image.size in (None, raster.shape):
                    blocks = list(_blocks(raster, side, objects, config))
                    findings.add_image("mosaic_in_blocks", image, f"{len(blocks)} blocks of up to {side} px")

        if blocks is None or image.path is None:
            tables.append(replace(objects, image=np.full_like(objects.image, len(images))))
            images.append(image)
            continue
        for window in blocks:
            path = block_path(image.path, window)
            inside, table = _objects_in(window, objects, source.masks)
            tables.append(replace(inside, image=np.full_like(inside.image, len(images)), mask=inside.mask + mask_count))
            masks.append(table)
            mask_count += len(table)
            name = f"{path.parent.name}/{path.name}"
            images.append(replace(image, id=f"{image.id}, {path.name}", file_name=name, size=window.size, path=path))

    if len(masks) == 1:
        return source
    return replace(source, images=images, objects=Objects.join(tables), masks=MaskTable.join(masks))


def _block_side(size: Size, objects: Objects, is_map: bool, needs_a_hold_out: bool) -> int | None:
    """None for an image that stays whole."""
    is_large = is_too_large(size) or (is_map and max(size) > 2 * LARGEST_BLOCK)
    if max(size) > MAX_SIDE or not (is_large or (is_map and needs_a_hold_out)):
        return None
    side = LARGEST_BLOCK
    if needs_a_hold_out and len(objects):
        labelled_area = np.prod(objects.corners[:, 2:].max(0) - objects.corners[:, :2].min(0))
        side = min(side, round(math.sqrt(labelled_area / LEAST_BLOCKS)))
    large_objects = np.percentile(objects.boxes[:, 2:].max(1), 90) if len(objects) else 0
    side = max(side, SMALLEST_BLOCK, min(round(OBJECTS_ACROSS * large_objects), 4 * LARGEST_BLOCK))
    return side if side < max(size) else None


def _blocks(raster: Any, side: int, objects: Objects, config: DataConfig) -> Iterator[Window]:
    """The blocks that have objects; and those that have data and lie among the labels, which are background."""
    rows, columns = (np.linspace(0, length, math.ceil(length / side) + 1).astype(int) for length in raster.shape)
    corners = objects.corners
    labelled = np.r_[corners[:, :2].min(0), corners[:, 2:].max(0)][None] if len(objects) else corners
    for (y0, y1), (x0, x1) in product(pairwise(rows.tolist()), pairwise(columns.tolist())):
        window = Window(x0, y0, x1, y1)
        is_among_labels = _overlaps(labelled, window).any() or not len(objects)
        is_wanted = {"auto": is_among_labels, "background": True, "skip": False}[config.images_without_labels]
        if _overlaps(corners, window).any() or (is_wanted and has_data(raster, window)):
            yield window


def _overlaps(corners: np.ndarray, window: Window) -> np.ndarray:
    """Which boxes [N, 4] have a pixel or more in the window, bool [N]."""
    return (np.minimum(corners[:, 2:], window[2:]) - np.maximum(corners[:, :2], window[:2]) >= 1).all(1)


def _objects_in(window: Window, objects: Objects, masks: MaskTable) -> tuple[Objects, MaskTable]:
    """The objects in a block, in its pixels, and their masks. One of which little is left is to be ignored."""
    objects = objects[_overlaps(objects.corners, window)]
    origin, limits = np.array(window[:2]), np.array(window.size[::-1])
    uncut = objects.corners - np.tile(origin, 2)
    corners = uncut.clip(0, np.tile(limits, 2))
    is_cut = (corners != uncut).any(1)

    written: list[WrittenMask] = []
    for row, cut in zip(objects.mask.tolist(), is_cut, strict=True):
        mask = masks[row]
        parts = tuple(part - origin for part in mask.parts) if isinstance(mask, Polygons) else ()
        if parts and cut:
            written.append(Rle(window.size, decompress_runs(Polygons(parts).encode(window.size)["counts"])))
        else:
            written.append([part.ravel().tolist() for part in parts])
    table, measures = pack_masks(written)

    corners = np.where((is_cut & objects.has_mask)[:, None], measures.extent, corners)
    sides = corners[:, 2:] - corners[:, :2]
    visible = np.where(objects.has_mask, measures.area / objects.area, sides.prod(1) / objects.boxes[:, 2:].prod(1))
    keypoints = objects.keypoints - np.r_[origin, 0].astype(np.float32)
    is_seen = (keypoints[..., 2] > 0) & ((keypoints[..., :2] >= 0) & (keypoints[..., :2] <= limits)).all(2)
    inside = replace(
        objects,
        boxes=np.hstack([corners[:, :2], sides]),
        area=objects.area * np.where(is_cut, visible, 1),
        crowd=objects.crowd | (is_cut & (visible < AugmentConfig().min_visible)),
        mask=np.arange(len(objects), dtype=np.int32),
        extent=measures.extent.astype(np.float32),
        outline=measures.outline.astype(np.float32),
        keypoints=keypoints * is_seen[..., None],
    )
    return inside[sides.min(1) > 0], table
