"""Reads and writes videos frame by frame, through PyAV's FFmpeg."""

import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc

from detkit.errors import DataError, printable
from detkit.files import AtomicWrite

log = logging.getLogger(__name__)

COPY_AGAIN = "copy the file again from where it was recorded"
READING = {
    # Not all that FFmpeg knows: a playlist would make it open other files, or URLs.
    "format_whitelist": "mov,matroska,avi,mpeg,mpegts,asf,flv,ogg,mxf,dv,rm,ivf,yuv4mpegpipe,h264,hevc,mpegvideo,mjpeg",
    # An AVI has no timestamps. This reads it by its index, where otherwise the frames that are left would be counted.
    "fflags": "+sortdts",
}
USUAL_RATE = Fraction(25)  # frames a second, for a file that states none
HIGHEST_RATE = 1000
PACKED_FORMATS = ("matroska,webm", "flv")  # FFmpeg skips their damage in silence, but they have no padding
PACKET_HEADERS = 96  # the most bytes between two of their packets
PADDED_FORMATS = ("asf", "mpeg")  # in these, nothing tells skipped damage from a variable rate
SOUND_ERROR = 0.1  # seconds by which the sound's packets may miss a file's stated length
LONGEST_FILL = 1000  # frames of an overlay. A damaged timestamp can make a gap of hours


class Video:
    """An open video, to be read once. `open_video` makes one.

    Frames are counted, since the time between them may vary. Only from a sign of damage to the next
    key frame are they numbered by their time, so that the lost ones keep their numbers.
    """

    def __init__(self, path: Path, container: InputContainer) -> None:
        stream = container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            raise DataError("this file has no pictures that FFmpeg can decode", path, "convert it to H.264")
        stream.thread_type = "AUTO"
        self._path = path
        self._container = container
        self._stream = stream
        self._is_avi = container.format.name == "avi"

        rate = stream.guessed_rate
        self.rate = Fraction(rate) if rate and rate <= HIGHEST_RATE else USUAL_RATE
        self.stated_frames = stream.frames
        self.damaged: list[range] = []  # the numbers of the frames that are lost, or decoded only in part

        # All in seconds.
        self._damaged_until = -math.inf
        self._last_packet_time = -math.inf  # of the video
        self._packets_end = 0.0  # of the video and the sound

    def frames(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each frame that can be decoded: its number from 0, and its upright pixels [H, W, bands]."""
        step = longest_step = float(1 / self.rate)
        number = -1
        time = self._seconds(self._stream.start_time or 0) - step
        is_smeared = False  # until a key frame, since the others are decoded from those before them
        for frame in self._decoded():
            previous, time = time, self._time_of(frame, default=time + step)
            if time <= previous and any(number - round((previous - time) / step) in gap for gap in self.damaged):
                time = previous  # a decoder that has lost a key frame gives some frames too late
                continue

            lost = 0
            if is_smeared or frame.is_corrupt or previous < self._damaged_until:
                lost = self._note_lost(number + 1, time - previous - step)
            else:
                longest_step = max(longest_step, time - previous)
            number += lost + 1
            is_fresh = frame.key_frame and time + step / 2 > self._damaged_until
            is_smeared = frame.is_corrupt or (not is_fresh and (is_smeared or lost > 0))
            if is_smeared:
                self._note_lost(number, step)
            # A thermal or a scientific camera seldom fills its 16 bits, so those are left to the model's levels.
            pixels = frame.to_ndarray(format="gray16le" if frame.format.name.startswith("gray16") else "rgb24")
            yield number, np.ascontiguousarray(np.rot90(np.atleast_3d(pixels), round(frame.rotation / 90)))

        if number < 0:
            raise DataError("no frame of this video can be decoded", self._path, COPY_AGAIN)
        self._check_end(number + 1, time, longest_step)

    def _check_end(self, count: int, last_time: float, longest_step: float) -> None:
        step = float(1 / self.rate)
        # The last frame of a variable rate may be shown for as long as any other.
        slack = longest_step - step / 2 + (SOUND_ERROR if self._container.streams.audio else 0)
        if self._stated_end() - self._packets_end > slack:
            self._note_lost(count, self._stated_end() - min(last_time + step, self._packets_end))
        elif last_time < self._damaged_until:
            self._note_lost(count, max(self._last_packet_time - last_time, 0))

        if self._container.format.name in PADDED_FORMATS and longest_step > 2.5 * step:
            what = "%s pauses for %.2f s. If that is damage, the frames after it have lower numbers than they should"
            log.warning(what, printable(str(self._path)), longest_step)

    def _decoded(self) -> Iterator[av.VideoFrame]:
        for packet in self._packets():
            if (stamp := packet.dts if self._is_avi or packet.pts is None else packet.pts) is not None:
                self._last_packet_time = max(self._last_packet_time, self._seconds(stamp))
            if packet.is_keyframe and self._damaged_until == math.inf:
                self._damaged_until = self._last_packet_time
            try:
                yield from self._stream.decode(packet)
            except av.FFmpegError:
                self._damaged_until = math.inf

    def _packets(self) -> Iterator[av.Packet]:
        """The video's packets. Those of the sound are looked at too, or they would count as skipped bytes."""
        is_packed = self._container.format.name in PACKED_FORMATS
        position = None
        try:
            for packet in self._container.demux():
                skipped = 0 if position is None or packet.pos is None else packet.pos - position
                if packet.is_corrupt or (is_packed and skipped > PACKET_HEADERS):
                    self._damaged_until = math.inf
                if packet.pos is not None:
                    extra = sum(side.data_size for side in packet.iter_sidedata())  # such as transparency
                    position = max(position or 0, packet.pos) + packet.size + extra
                stamps = [stamp for stamp in (packet.pts, packet.dts) if stamp is not None]
                if stamps and packet.stream.type != "data":  # a timecode spans the whole file
                    length = packet.duration * packet.time_base if packet.duration else 1 / self.rate
                    end = max(stamps) * packet.time_base + length
                    self._packets_end = max(self._packets_end, float(end))
                if packet.stream is self._stream:
                    yield packet
        except av.FFmpegError:
            self._damaged_until = math.inf
            yield av.Packet()  # an empty one gives the frames that the decoder still holds

    def _time_of(self, frame: av.VideoFrame, default: float) -> float:
        if not self._is_avi:
            return default if frame.pts is None else self._seconds(frame.pts)
        # An AVI only has the order of decoding, which B-frames put a few frames ahead.
        delay = float(self._stream.codec_context.reorder_depth / self.rate)
        return default if frame.dts is None else self._seconds(frame.dts) - delay

    def _stated_end(self) -> float:
        """In seconds. FFmpeg fits an AVI's duration to what is left of the file."""
        if self._is_avi:
            return self._seconds(self._stream.frames)
        if self._container.format.name in PADDED_FORMATS:  # theirs is an estimate
            return 0
        return (self._container.duration or 0) / av.time_base

    def _seconds(self, stamp: int) -> float:
        return float(stamp * (self._stream.time_base or 0))

    def _note_lost(self, first: int, seconds: float) -> int:
        """Add the frames of so many seconds to `damaged`, and return how many they are."""
        count = max(0, round(seconds * self.rate))
        if count:
            continues = self.damaged and self.damaged[-1].stop == first
            self.damaged.append(range(self.damaged.pop().start if continues else first, first + count))
        return count


@contextmanager
def open_video(path: Path) -> Iterator[Video]:
    """Open a video file, or raise a DataError."""
    with ExitStack() as stack:
        try:
            # As a stream, since FFmpeg takes a path for a URL or a pattern if it looks like one.
            file = stack.enter_context(path.open("rb"))
            container = stack.enter_context(av.open(file, "r", container_options=READING, metadata_errors="ignore"))
        except (OSError, av.FFmpegError) as error:
            what = f"this is not a video that FFmpeg can open, or its index is lost ({error.strerror})"
            raise DataError(what, path, COPY_AGAIN) from None
        yield Video(path, container)


class VideoWriter:
    """Encodes an .mp4 as H.264, which every browser plays. `close` puts it at `path`."""

    def __init__(self, path: Path, rate: Fraction, write: AtomicWrite) -> None:
        self._path = path
        self._rate = rate
        self._write = write
        self._stack = ExitStack()
        self.count = 0

    def add(self, number: int, pixels: np.ndarray) -> None:
        """Add RGB pixels [H, W, 3] as the frame `number`. They also fill a gap before it, which keeps the time."""
        height, width = pixels.shape[:2]
        even = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), "edge")  # the codec needs even sides
        if not self.count:
            self._open(*even.shape[:2])

        frame = av.VideoFrame.from_ndarray(even, "rgb24").reformat(
            self._stream.width,
            self._stream.height,
            "yuv420p",
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
        )
        for frame.pts in range(max(self.count, number - LONGEST_FILL), number + 1):
            self._container.mux(self._stream.encode(frame))
        self.count = max(self.count, number + 1)  # where the size changes, batches may swap frames

    def close(self) -> None:
        """Keep the frames so far, if there are any."""
        with self._stack:
            if self.count:
                self._container.mux(self._stream.encode(None))

    def _open(self, height: int, width: int) -> None:
        file = self._stack.enter_context(self._stack.enter_context(self._write(self._path)).open("wb"))
        self._container = self._stack.enter_context(av.open(file, "w", format="mp4"))
        self._stream = self._container.add_stream("libx264", self._rate, {"preset": "veryfast", "crf": "20"})
        self._stream.height, self._stream.width = height, width
        # Without all three, Chromium guesses the colours from the size.
        codec = self._stream.codec_context
        codec.colorspace = Colorspace.ITU709
        codec.color_primaries = ColorPrimaries.BT709
        codec.color_trc = ColorTrc.IEC61966_2_1  # sRGB
