"""Finds the images that are copies of each other: saved again, resized, flipped or rotated by 90 degrees.

A perceptual hash only proposes pairs. It cannot tell a copy from another image of the same microscope
well, or from one in which a small object has moved. So the pixels of each pair are compared too.
"""

import hashlib
import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress

import cv2
import msgspec
import numpy as np

from detkit.cache import cache_path
from detkit.data.annotations import ImageEntry
from detkit.data.grouping import Links
from detkit.data.images.decoding import viewable
from detkit.files import atomic_write
from detkit.progress import progress_bar

PixelReader = Callable[[ImageEntry], np.ndarray]
Pair = tuple[str, str]  # two images' digests

VERSION = 2  # changes with the rules
FREQUENCIES = 8  # of the perceptual hash, along each side
MAX_DISTANCE = 0.25  # between the hashes of two copies
NEIGHBOURS = 12  # enough to link an image's eight flips and rotations with the next copy
KD_TREE = 4  # FLANN's FLANN_INDEX_KDTREE_SINGLE, which needs no random numbers
MAX_MISSES = 2000  # pairs that prove to be no copies. On one fixed background, every pair is a candidate
SIDES = (512, 2048)  # at which pixels are compared: the first is quick, and the second shows small objects
WINDOW = (9, 9)
# In each window, the mean squared difference of two copies is under a floor plus a share of their variance.
# JPEG keeps colours less exactly than brightness, so each has a value for Y, Cr and Cb.
ERROR_FLOOR = np.array([40, 300, 300], np.float32)
ERROR_SHARE = np.array([0.08, 0.5, 0.5], np.float32)
RESIZING_FACTOR = 4  # on that share: resizing may shift an edge by half a pixel
MIN_GRAIN_CORRELATION = 0.3


def perceptual_hash(pixels: np.ndarray) -> bytes:
    """An image's [H, W, bands] lowest DCT coefficients, as a float16 unit vector. A flat image has none."""
    small = cv2.resize(_as_8_bits(pixels), (64, 64), interpolation=cv2.INTER_AREA)
    gray = cv2.cvtColor(viewable(np.atleast_3d(small)).astype(np.float32), cv2.COLOR_RGB2GRAY)
    spectrum = cv2.dct(gray)[:FREQUENCIES, :FREQUENCIES]
    spectrum[0, 0] = 0
    norm = np.linalg.norm(spectrum)
    return (spectrum / norm).astype("<f2").tobytes() if norm > 1 else b""


def spectra_of(images: Sequence[ImageEntry]) -> np.ndarray:
    """The images' perceptual hashes, float32 [N, 8, 8]. They are 0 where there is none."""
    joined = b"".join(image.perceptual_hash or bytes(2 * FREQUENCIES**2) for image in images)
    return np.frombuffer(joined, "<f2").astype(np.float32).reshape(-1, FREQUENCIES, FREQUENCIES)


def contents_of(images: Sequence[ImageEntry], read: PixelReader) -> list[str]:
    """For each image, a digest that it shares with its copies. It is empty for an image that was not read."""
    links = Links(_find_copies(images, read))
    return [links.leader_of(image.digest) for image in images]


def _find_copies(images: Sequence[ImageEntry], read: PixelReader) -> list[Pair]:
    """Pairs of different files that show the same image. Several copies are linked by a chain of pairs."""
    by_digest = {image.digest: image for image in images if image.perceptual_hash}
    distinct = [by_digest[digest] for digest in sorted(by_digest)]
    if len(distinct) < 2:
        return []

    spectra = spectra_of(distinct)
    key = hashlib.sha256(repr((VERSION, sorted(by_digest))).encode() + spectra.tobytes())
    path = cache_path("copies", key.hexdigest()[:24])
    with suppress(OSError, msgspec.MsgspecError):
        return msgspec.msgpack.decode(path.read_bytes(), type=list[Pair])

    pairs: list[Pair] = []
    links: Links[int] = Links()
    misses_left = min(30 + len(distinct) // 2, MAX_MISSES)
    for one, other in progress_bar("looking for copies", _candidates(spectra), leave=False):
        if links.leader_of(one) == links.leader_of(other):
            continue
        if _are_copies(distinct[one], distinct[other], read):
            links.link(one, other)
            pairs.append((distinct[one].digest, distinct[other].digest))
        elif (misses_left := misses_left - 1) == 0:
            break

    with suppress(OSError), atomic_write(path) as temporary:  # a read-only cache only costs time
        temporary.write_bytes(msgspec.msgpack.encode(pairs))
    return pairs


def orientations(first: ImageEntry, second: ImageEntry, max_distance: float) -> list[tuple[bool, int, int]]:
    """The ways to rotate and flip `second` that bring its hash near to that of `first`, the nearest first.

    Each is whether to transpose it, and then a step along y and x. A distance is from 0 to 2.
    """
    if not first.perceptual_hash or not second.perceptual_hash:
        return []
    own, other = spectra_of([first, second])
    powers = np.arange(FREQUENCIES)
    distances = {}
    for transposes, y, x in itertools.product((False, True), (1, -1), (1, -1)):
        view = (other.T if transposes else other) * np.outer(y**powers, x**powers)  # a flip negates odd frequencies
        distances[transposes, y, x] = float(np.linalg.norm(own - view))
    return [way for way in sorted(distances, key=distances.__getitem__) if distances[way] <= max_distance]


def _candidates(spectra: np.ndarray) -> list[tuple[int, int]]:
    """The pairs of hashes [N, 8, 8] that are near, first those that stand out most from their neighbours."""
    # These features are the same in every orientation, and are never further apart than the hashes.
    magnitudes = np.abs(spectra)
    rows, columns = np.triu_indices(FREQUENCIES)
    features = (magnitudes[:, rows, columns] + magnitudes[:, columns, rows]) / np.where(rows == columns, 2, 2**0.5)
    features = np.ascontiguousarray(features, np.float32)

    # `eps` lets it skip what is not several times nearer than the neighbours that it has, as a copy is.
    tree = cv2.flann.Index(features, {"algorithm": KD_TREE})
    nearest, squares = tree.knnSearch(features, min(NEIGHBOURS, len(features)), params={"eps": 30.0})
    own, rank = np.nonzero((squares <= MAX_DISTANCE**2) & (nearest != np.arange(len(features))[:, None]))
    order = np.argsort(squares[own, rank] / (squares[own, -1] + 1e-12), kind="stable")
    pairs = np.sort([own, nearest[own, rank]], axis=0)[:, order]
    return list(dict.fromkeys(zip(*pairs.tolist(), strict=True)))


def _are_copies(first: ImageEntry, second: ImageEntry, read: PixelReader) -> bool:
    likeliest = orientations(first, second, MAX_DISTANCE)[:2]  # the hash of a symmetric image fits more than one
    if not likeliest:
        return False

    own, other = _as_8_bits(read(first)), _as_8_bits(read(second))
    views = ((other.swapaxes(0, 1) if transposes else other)[::y, ::x] for transposes, y, x in likeliest)
    return any(all(_have_same_pixels(own, view, side) for side in SIDES) for view in views)


def _have_same_pixels(first: np.ndarray, second: np.ndarray, max_side: int) -> bool:
    """Whether two images, uint8 [H, W, bands], differ nowhere by more than compression and resizing explain."""
    sides = np.minimum(first.shape[:2], second.shape[:2])
    height, width = np.ceil(sides * min(1, max_side / sides.max())).astype(int).tolist()
    own, other = _smoothed(first, width, height), _smoothed(second, width, height)

    variance = sum(cv2.blur(image**2, WINDOW) - cv2.blur(image, WINDOW) ** 2 for image in (own, other))
    share = ERROR_SHARE * (1 if first.shape[:2] == second.shape[:2] else RESIZING_FACTOR)
    if (cv2.blur((own - other) ** 2, WINDOW) > ERROR_FLOOR + share * variance).any():
        return False

    # Two photos of an unchanged scene have different noise. Clipping keeps the edges from outweighing it.
    grain, other_grain = ((image - cv2.blur(image, WINDOW))[..., 0].clip(-1, 1) for image in (own, other))
    return np.vdot(grain, other_grain) >= MIN_GRAIN_CORRELATION * np.linalg.norm(grain) * np.linalg.norm(other_grain)


def _smoothed(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    """YCrCb, float32 [height, width, 3], without the finest detail, which is what a copy loses."""
    rgb = cv2.resize(viewable(pixels), (width, height), interpolation=cv2.INTER_AREA)
    return cv2.GaussianBlur(cv2.cvtColor(rgb.astype(np.float32), cv2.COLOR_RGB2YCrCb), (0, 0), 1)


def _as_8_bits(pixels: np.ndarray) -> np.ndarray:
    """The first three bands. Deeper pixels are scaled by their own brightest value."""
    pixels = pixels[..., :3]
    if pixels.dtype == np.uint8:
        return pixels
    levels = np.nan_to_num(pixels.astype(np.float32), posinf=0).clip(min=0)
    return cv2.convertScaleAbs(levels, alpha=255 / (float(levels.max()) or 1)).reshape(pixels.shape)
