"""Detects from their names which images are copies of one photo, or frames of one video.

They are so alike that, once a model has learnt one, another is no test of it.
"""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath, PureWindowsPath
from statistics import median
from typing import NamedTuple

from detkit.data.annotations import ImageEntry

# Roboflow exports `cat.jpg`, and each augmented copy of it, as `cat_jpg.rf.HASH.jpg`.
ROBOFLOW = re.compile(r"(?P<photo>(?P<stem>.+?)(_(jpe?g|png|bmp|webp|tiff?|heic))*)\.rf\.\w+", re.I)
VIDEO_TYPES = "mp4|mov|avi|mkv|webm|m4v|mpe?g|wmv|flv|mts"
FRAMES = [
    re.compile(pattern, re.I)
    for pattern in (
        rf"(?P<video>.+[_.]({VIDEO_TYPES}))[-_](?P<frame>\d+)",  # Roboflow
        r"(?P<video>.*)(?<![a-z])frame[-_ ]?(?P<frame>\d+)",  # CVAT, and most scripts
        r"(?P<video>.*(?<![a-z])(video|vid|clip|seq)[-_]?\d{1,4})[-_](?P<frame>\d+)",
        r"(?P<video>[0-9a-f]{8}-[0-9a-f]{8})-(?P<frame>\d{7})",  # BDD100K
    )
]
# `predict --coco` writes `clip.mp4/clip_000012.jpg`, and the pages of a stack likewise.
PREDICTED_FRAME = re.compile(r"(?P<video>(?P<stem>.+)\.\w+)/(?P=stem)_(?P<frame>\d{6,18})\.\w+")
# What unrelated photos are often all called. Roboflow writes "images (2)" as "images-2-".
COMMON_NAME = re.compile(r"(\d{1,3}|images?|img|photo|picture|download|untitled|unnamed)(-\d+-)?", re.I)
USUAL_COPIES = 12  # a common name with more images than this, and than other names have, is not one photo


class Origin(NamedTuple):
    """What an image's name says that it was made from."""

    photo: str | None = None  # of which it is a copy
    is_common_name: bool = False  # so unrelated photos may have it too
    video: str | None = None  # empty if the frames have only numbers
    folder: PurePath | None = None  # of the frames, if it distinguishes their video from others
    frame: int = 0


UNRELATED = Origin()


def origins_of(images: Sequence[ImageEntry], split_version: int = 2) -> list[Origin]:
    """Each image's origin, by the rules of a `data.split_version`. Most have none."""
    origins = [(split_version > 1 and _predicted_frame(image)) or _origin_of(image) for image in images]
    copies = Counter(origin.photo for origin in origins if origin.photo)
    typical = median(copies.values()) if len(copies) > 2 else 0
    most_copies = max(USUAL_COPIES, 2 * typical)
    return [
        UNRELATED if origin.is_common_name and copies[origin.photo or ""] > most_copies else origin
        for origin in origins
    ]


def _predicted_frame(image: ImageEntry) -> Origin | None:
    path = image.path or PureWindowsPath(image.file_name)
    frame = PREDICTED_FRAME.fullmatch(f"{path.parent.name}/{path.name}")
    return Origin(video=frame["video"], folder=path.parent, frame=int(frame["frame"])) if frame else None


def _origin_of(image: ImageEntry) -> Origin:
    name = image.file_name.replace("\\", "/").rpartition("/")[2]
    stem = name.rpartition(".")[0] or name

    origin = UNRELATED
    if copy := ROBOFLOW.fullmatch(stem):
        stem = copy["stem"]
        origin = Origin(copy["photo"], is_common_name=bool(COMMON_NAME.fullmatch(stem)))

    if image.video is not None:
        numbers = re.findall(r"\d{1,18}", stem) or [0]
        return origin._replace(video=image.video, folder=image.source, frame=int(numbers[-1]))

    for pattern in FRAMES:
        if frame := pattern.fullmatch(stem):
            # Roboflow puts all videos in one folder.
            folder = None if copy else (image.path or PureWindowsPath(image.file_name)).parent
            video = frame["video"].rstrip("-_ .")
            return origin._replace(video=video, folder=folder, frame=int(frame["frame"][-18:]))
    return origin
