"""Finds the images that are copies of each other: saved again, resized, flipped or rotated by 90 degrees."""

import cv2
import numpy as np

FREQUENCIES = 8  # of the perceptual hash, along each side


def perceptual_hash(pixels: np.ndarray) -> bytes:
    """An image's [H, W, bands] lowest DCT coefficients, as a float16 unit vector. A flat image has none."""
    small = cv2.resize(_as_8_bits(pixels), (64, 64), interpolation=cv2.INTER_AREA)
    spectrum = cv2.dct(np.atleast_3d(small).mean(2))[:FREQUENCIES, :FREQUENCIES]
    spectrum[0, 0] = 0
    norm = np.linalg.norm(spectrum)
    return (spectrum / norm).astype("<f2").tobytes() if norm > 1 else b""


def _as_8_bits(pixels: np.ndarray) -> np.ndarray:
    """The first three bands. Deeper pixels are scaled by their own brightest value."""
    pixels = pixels[..., :3]
    if pixels.dtype == np.uint8:
        return pixels
    levels = np.nan_to_num(pixels.astype(np.float32), posinf=0).clip(min=0)
    return cv2.convertScaleAbs(levels, alpha=255 / (float(levels.max()) or 1)).reshape(pixels.shape)
