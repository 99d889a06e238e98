"""Finds classes that look alike and differ by their surroundings, such as a car on a road and one on grass.

Copy-paste and mosaic put objects into other surroundings, which gives such classes wrong labels. For
each pair of classes, one linear classifier gets only the objects, and another only what lies around them.
"""

from collections import Counter
from itertools import combinations

import cv2
import numpy as np

from detkit.data.annotations import Annotations
from detkit.data.copies import PixelReader
from detkit.data.grouping import rows_by_value
from detkit.data.images.decoding import viewable
from detkit.errors import DataError
from detkit.structures.masks import Mask, Polygons

MOST_IMAGES, MOST_PIXELS = 120, 1e8  # that are read
MOST_OBJECTS = 10  # from one image
FEWEST_OF_A_CLASS = 15
LOOK_ALIKE, DIFFER = 0.7, 0.8  # balanced accuracies; chance gives 0.5
FOLDS = 5
CELL = 12  # an object's box is resized to this side, as the middle one of 3 x 3 cells
MIDDLE = np.s_[CELL : 2 * CELL, CELL : 2 * CELL]


def classes_by_surroundings(train: Annotations, read: PixelReader) -> tuple[str, str] | None:
    """Two classes that their surroundings tell apart while their own pixels do not, if there are any."""
    if len(train.classes()) < 2:
        return None

    objects = train.objects[~train.objects.crowd]
    by_image = [rows for rows in rows_by_value(objects.image, len(train.images)) if len(rows)]
    image_count = min(MOST_IMAGES, int(MOST_PIXELS / train.limits().prod(1).mean()) + 1)
    random = np.random.default_rng(0)
    sampled, folds, features = [], [], []
    for number, position in enumerate(random.permutation(len(by_image))[:image_count]):
        rows = random.permutation(by_image[position])[:MOST_OBJECTS]
        try:
            pixels = viewable(read(train.images[objects.image[rows[0]]]))
        except DataError:  # its bands do not suit the settings, which the checks report for all images at once
            return None
        sampled += rows.tolist()
        folds += [number % FOLDS] * len(rows)  # by image, or a classifier would learn each image's colours
        features += [_features(pixels, objects.boxes[row], train.masks[objects.mask[row]]) for row in rows]

    own, around = map(np.array, zip(*features, strict=True))
    names = np.array(list(train.categories.values()))[objects.category[sampled]]
    common = [name for name, count in Counter(names.tolist()).items() if count >= FEWEST_OF_A_CLASS]
    for one, other in combinations(sorted(common), 2):
        pair = np.isin(names, (one, other))
        targets = names[pair] == one, np.array(folds)[pair]
        if _accuracy(own[pair], *targets) < LOOK_ALIKE and _accuracy(around[pair], *targets) > DIFFER:
            return one, other
    return None


def _features(pixels: np.ndarray, box: np.ndarray, mask: Mask | None) -> tuple[np.ndarray, np.ndarray]:
    """An object's colours, size, shape and pattern; and the colours around it, with its place in the image."""
    x, y, width, height = box.tolist()

    def in_cells(image: np.ndarray, x0: int, y0: int, border: int) -> np.ndarray:
        to_image = np.array([[width / CELL, 0, x - width - x0], [0, height / CELL, y - height - y0]])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(image, to_image, (3 * CELL, 3 * CELL), flags=flags, borderMode=border).astype(np.float32)

    # Without a mask, only the middle of the box is likely to be the object.
    mask = mask or Polygons.of_box(x + width / 4, y + height / 4, x + width * 3 / 4, y + height * 3 / 4)
    size = pixels.shape[0], pixels.shape[1]
    bitmap = mask.rasterise(size, size)
    padded = np.pad(bitmap.pixels, (0, 1)).astype(np.float32)  # OpenCV takes no empty array
    shape = in_cells(padded, bitmap.x0, bitmap.y0, cv2.BORDER_CONSTANT)[MIDDLE]
    core = cv2.erode(np.pad(shape, 1), np.ones((3, 3)))[1:-1, 1:-1]  # the rim is partly background
    is_inside = core >= 0.9 * core.max()

    cells = in_cells(pixels, 0, 0, cv2.BORDER_REPLICATE)
    inside = cells[MIDDLE][is_inside]
    pattern = (cells[MIDDLE].mean(2) - inside.mean()) * is_inside
    thumbnails = [cv2.resize(picture, (3, 3), interpolation=cv2.INTER_AREA).ravel() for picture in (shape, pattern)]
    own = np.concatenate([inside.mean(0), inside.std(0), np.log([width, height]), *thumbnails])

    is_outside = np.pad(np.zeros((CELL + 2, CELL + 2), bool), CELL - 1, constant_values=True)
    colours = np.percentile(cells[is_outside], [0, 25, 50, 75, 100], axis=0)
    return own, np.r_[colours.ravel(), (x + width / 2) / size[1], (y + height / 2) / size[0]]


def _accuracy(features: np.ndarray, is_first: np.ndarray, folds: np.ndarray) -> float:
    """The cross-validated balanced accuracy of ridge regression from `features` [N, F] to `is_first` [N]."""
    features = np.c_[(features - features.mean(0)) / (features.std(0) + 1e-6), np.ones(len(features))]
    weights = np.where(is_first, 0.5 / is_first.mean(), 0.5 / (~is_first).mean())
    is_right = np.zeros(len(features), bool)
    for fold in range(FOLDS):
        known = folds != fold
        weighted = features[known].T * weights[known]
        signs = np.where(is_first[known], 1, -1)
        plane = np.linalg.solve(weighted @ features[known] + np.eye(features.shape[1]), weighted @ signs)
        is_right[~known] = (features[~known] @ plane > 0) == is_first[~known]
    return float(np.average(is_right, weights=weights))
