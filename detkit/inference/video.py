"""Reads and writes videos frame by frame, through OpenCV's FFmpeg."""

import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import BinaryIO

import cv2
import numpy as np

from detkit.errors import DataError, OutputError, printable
from detkit.files import AtomicWrite

log = logging.getLogger(__name__)

VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".flv", ".mts", ".3gp"}
REENCODE = "copy the file again, or convert it: ffmpeg -i IN -c:v libx264 OUT.mp4"
USUAL_RATE = 25.0  # frames a second, for a file that states none
HIGHEST_RATE = 1000
# OpenCV gives the same answer for a damaged frame and for the end. This many failures in a row mean the end.
MOST_FAILURES = 1000
STATED_COUNT_ERROR = 0.02  # some containers only estimate their number of frames


def is_video(path: PurePath) -> bool:
    """Whether a file has the suffix of a video."""
    return path.suffix.lower() in VIDEO_SUFFIXES


class Video:
    """An open video, to be read once. `open_video` makes one."""

    def __init__(self, path: Path, capture: cv2.VideoCapture) -> None:
        self._path = path
        self._capture = capture
        rate = capture.get(cv2.CAP_PROP_FPS)
        self.rate = rate if 0 < rate <= HIGHEST_RATE else USUAL_RATE
        self.stated_frames = max(0, int(capture.get(cv2.CAP_PROP_FRAME_COUNT)))
        self.damaged: list[int] = []  # the numbers of the frames that were skipped

    def frames(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each frame that can be decoded: its number from 0, and its RGB pixels, uint8 [H, W, 3]."""
        expected = 0
        failures = 0
        while failures < MOST_FAILURES:
            is_read, bgr = self._capture.read()
            if not is_read:
                failures += 1
                continue
            number = expected + failures
            self.damaged += range(expected, number)
            yield number, cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)
            expected = number + 1
            failures = 0
        self._check_count(expected)

    def _check_count(self, count: int) -> None:
        if count == 0:
            raise DataError("no frame of this video can be decoded", self._path, REENCODE)
        if count < (1 - STATED_COUNT_ERROR) * self.stated_frames:
            log.warning(
                "%s says that it has %d frames, but only %d were found. If it is damaged, "
                "the frames after a gap have lower numbers than they should",
                printable(str(self._path)),
                self.stated_frames,
                count,
            )


@contextmanager
def open_video(path: Path) -> Iterator[Video]:
    """Open a video file, or raise a DataError."""
    # As a stream, since OpenCV takes a path for a URL or a pattern if it looks like one.
    with _opened(path) as file:
        capture = cv2.VideoCapture(file, cv2.CAP_FFMPEG, [])  # type: ignore[call-overload]
        try:
            if not capture.isOpened():
                raise DataError("this is not a video that OpenCV can open, or its index is lost", path, REENCODE)
            yield Video(path, capture)
        finally:
            capture.release()


def _opened(path: Path) -> BinaryIO:
    try:
        return path.open("rb")
    except OSError as error:
        raise DataError(f"the video cannot be read ({error.strerror})", path, "check the path") from None


class VideoWriter:
    """Encodes an .mp4 in a temporary folder, since OpenCV needs a plain name. `close` puts it at `path`."""

    def __init__(self, path: Path, rate: float, write: AtomicWrite) -> None:
        self._path = path
        self._rate = rate
        self._write = write
        self._folder = tempfile.TemporaryDirectory(prefix="detkit-")
        self._encoded = Path(self._folder.name, "video.mp4")
        self._writer = cv2.VideoWriter()
        self._size = (0, 0)  # width and height
        self._count = 0

    def add(self, number: int, pixels: np.ndarray) -> None:
        """Add RGB pixels [H, W, 3] as the frame `number`. They also fill a gap before it, which keeps the time."""
        if not self._count:
            self._open(pixels)
        bgr = cv2.cvtColor(cv2.resize(pixels, self._size), cv2.COLOR_RGB2BGR)
        while self._count <= number:
            self._writer.write(bgr)
            self._count += 1

    def close(self) -> None:
        """Keep the frames so far, if there are any."""
        self._writer.release()
        with self._folder:
            if self._count:
                self._require_all_frames()
                with self._write(self._path) as temporary:
                    shutil.copyfile(self._encoded, temporary)

    def _open(self, first: np.ndarray) -> None:
        height, width = first.shape[:2]
        self._size = (width + width % 2, height + height % 2)  # the codec needs even sides
        codec = cv2.VideoWriter.fourcc(*"mp4v")  # pip's OpenCV has no encoder for H.264
        if not self._writer.open(str(self._encoded), cv2.CAP_FFMPEG, codec, self._rate, self._size):
            raise OutputError("OpenCV cannot encode the overlay video", self._path, "give --no-overlays")

    def _require_all_frames(self) -> None:
        """OpenCV says nothing when the disk is full."""
        capture = cv2.VideoCapture(str(self._encoded), cv2.CAP_FFMPEG)
        stored = capture.get(cv2.CAP_PROP_FRAME_COUNT)
        capture.release()
        if stored < self._count:
            fix = f"free some space in {tempfile.gettempdir()}, set TMPDIR, or give --no-overlays"
            raise OutputError("the overlay video could not be written whole", self._path, fix)
