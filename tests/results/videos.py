"""Writes small videos whose frames show their own numbers."""

from fractions import Fraction

import av
import numpy as np

TEXTURE = np.random.default_rng(0).integers(60, 200, (48, 400, 3), dtype=np.uint8)


def numbered(number):
    """A moving texture under a bar code."""
    pixels = TEXTURE[:, 2 * number : 2 * number + 64].copy()
    pixels[:16] = 255 * np.repeat(number >> np.arange(8) & 1, 8)[:, None]
    return pixels


def number_of(pixels):
    return sum(int(pixels[4:12, 8 * bit + 2 : 8 * bit + 6].mean() > 128) << bit for bit in range(8))


def write_video(path, frames, codec="libx264", ticks=None, sound=False, format=None):
    """`ticks` are the frames' times in 25ths of a second. The sound goes on for a second after the last."""
    ticks = range(len(frames)) if ticks is None else [int(tick) for tick in ticks]
    with open(path, "wb") as file, av.open(file, "w", format=format) as container:  # noqa: PTH123
        stream = container.add_stream(codec, 25, {"g": "12"})
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        audio = container.add_stream("mp2", 48000) if sound else None
        for pixels, tick in zip(frames, ticks, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = tick, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
        if audio:
            samples = np.zeros((1, 1920 * (ticks[-1] - ticks[0] + 25)), np.int16)
            silence = av.AudioFrame.from_ndarray(samples, "s16", "mono")
            silence.sample_rate, silence.pts, silence.time_base = 48000, 1920 * ticks[0], Fraction(1, 48000)
            container.mux(audio.encode(silence) + audio.encode(None))
    return path
