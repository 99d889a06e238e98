"""Chooses a validation split for a dataset that has none.

Related images stay in one split: identical files, the copies of a photo, and the frames of a video.
Otherwise the model would be scored on what it has learnt, and AP would be too high.
"""

import hashlib
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain

import numpy as np

from detkit.config.schema import DataConfig
from detkit.data.annotations import Annotations, ImageEntry
from detkit.data.findings import Findings
from detkit.data.grouping import group_by, rows_by_value
from detkit.data.related import Origin, origins_of

Group = list[int]  # positions of images

# Whole groups seldom add up to the wanted number of images. These are multiples of that number.
NEAR_ENOUGH = (0.7, 1.2)
RATHER_THAN_CUT = 2.25  # so one of three equal videos is held out whole, at the default fraction


def choose_held_out(annotations: Annotations, config: DataConfig, findings: Findings) -> np.ndarray:
    """Which images to hold out for validation, bool [images].

    It takes about `data.val_fraction` of the images, and more if those have no object to score.
    Every class keeps some training objects, so it may take none at all. If related images have to
    be separated, it adds `related_images_parted`.
    """
    images = annotations.images
    selection = _Selection(annotations, config)
    if not config.val_fraction:
        return selection.held_out

    identical = list(group_by(range(len(images)), lambda index: _content(images[index])).values())
    origins = origins_of(images)
    photos = _joined(identical, [origin.photo for origin in origins])
    videos = _by_video(photos, origins)
    has_related = config.group_related and len(videos) < len(identical)

    if has_related:
        _take_related(selection, videos, findings)
    if not selection.has_objects:
        selection = _Selection(annotations, config)
        selection.fill(identical)
        if has_related and selection.has_objects:
            findings.add("related_images_parted", f"{annotations.path}: single images are held out")

    return selection.held_out if selection.has_objects else np.zeros(len(images), bool)


class _Selection:
    """The images that are held out so far, and what is left for training."""

    def __init__(self, annotations: Annotations, config: DataConfig) -> None:
        self.images = annotations.images
        self.held_out = np.zeros(len(self.images), bool)
        self.wanted = max(1, round(config.val_fraction * len(self.images)))
        self.count = 0
        self.has_objects = False

        self._seed = config.split_seed
        is_scored = ~annotations.objects.crowd
        labels = annotations.labels(list(annotations.first_ids()))[is_scored]
        self._labels = [labels[rows] for rows in rows_by_value(annotations.objects.image[is_scored], len(self.images))]
        self._in_training = np.bincount(labels)  # objects of each class

    def has_reached(self, share: float) -> bool:
        """Whether it has this share of the wanted images, and an object to score."""
        return self.count >= share * self.wanted and self.has_objects

    def fill(self, groups: Iterable[Group], most: float = np.inf) -> None:
        """Take groups in the seed's order until there are enough images, but not over `most`."""
        for group in self.shuffled(groups):
            if self.has_reached(1):
                break
            if self.count + len(group) <= most:
                self.take(group, needs_objects=self.count >= self.wanted)

    def take(self, group: Group, needs_objects: bool) -> bool:
        """Hold a group out, unless a class would have no training objects left. Returns whether it did."""
        labels = np.concatenate([self._labels[index] for index in group])
        in_group = np.bincount(labels, minlength=len(self._in_training))
        empties_a_class = ((in_group > 0) & (in_group >= self._in_training)).any()
        if empties_a_class or (needs_objects and not len(labels)):
            return False

        self.held_out[group] = True
        self.count += len(group)
        self.has_objects = self.has_objects or len(labels) > 0
        self._in_training = self._in_training - in_group
        return True

    def shuffled(self, groups: Iterable[Group]) -> list[Group]:
        """Order groups by a hash of the seed and their content.

        So the file's order does not matter, and new images move few of the others.
        """

        def rank(group: Group) -> bytes:
            content = min(_content(self.images[index]) for index in group)
            return hashlib.sha256(f"{self._seed} {content}".encode(errors="replace")).digest()

        return sorted(groups, key=rank)


def _take_related(selection: _Selection, videos: list[list[Group]], findings: Findings) -> None:
    """Take whole videos and photos. Only if they are too long or too few, take stretches of videos."""
    least, most = NEAR_ENOUGH
    whole = [_flat(video) for video in videos]
    selection.fill(whole, most * selection.wanted)

    limit = min(RATHER_THAN_CUT * selection.wanted, len(selection.images) / 2)
    still_starts = {video[0][0] for video in videos if len(video) == 1}
    for group in sorted(selection.shuffled(whole), key=len):
        if selection.has_reached(least):
            return
        # One photo cannot be cut, so it is better to take too much than to score its copies.
        fits = selection.count + len(group) <= limit or (group[0] in still_starts and not selection.has_objects)
        if fits and not selection.held_out[group[0]]:
            selection.take(group, needs_objects=True)

    if not selection.has_reached(least):
        left = [video for video in videos if len(video) > 1 and not selection.held_out[video[0][0]]]
        _take_stretches(selection, left, findings)


def _take_stretches(selection: _Selection, videos: list[list[Group]], findings: Findings) -> None:
    """Take one run of consecutive frames from each video, so that few have a neighbour in training."""
    frames_left = sum(len(_flat(video)) for video in videos)
    for video in videos:
        if selection.has_reached(1):
            break
        share = (selection.wanted - selection.count) / frames_left
        frames_left -= len(_flat(video))

        length = max(1, round(min(share, 0.5) * len(video)))
        ends = range(len(video), length - 1, -length)
        for stretch in selection.shuffled(_flat(video[end - length : end]) for end in ends):
            if selection.take(stretch, needs_objects=True):
                first, last = selection.images[stretch[0]], selection.images[stretch[-1]]
                example = f"{first.source}: one stretch of a video is held out, {first.file_name} to {last.file_name}"
                findings.add("related_images_parted", example)
                break


def _joined(groups: list[Group], keys: Sequence[Hashable | None]) -> list[Group]:
    """Merge the groups in which images share a key, by union-find. `keys` has one for each image, or None."""
    leaders = list(range(len(groups)))

    def leader_of(number: int) -> int:
        while leaders[number] != number:
            leaders[number] = leaders[leaders[number]]
            number = leaders[number]
        return number

    first_with: dict[Hashable, int] = {}
    for number, group in enumerate(groups):
        for index in group:
            if keys[index] is not None:
                leaders[leader_of(number)] = leader_of(first_with.setdefault(keys[index], number))

    merged = group_by(range(len(groups)), leader_of)
    return [_flat(groups[number] for number in numbers) for numbers in merged.values()]


def _by_video(photos: list[Group], origins: list[Origin]) -> list[list[Group]]:
    """Each video's photos, in the order of their frames. Any other photo is a video of its own.

    A photo that is in several videos, as a black frame may be, does not join them into one.
    """
    stills = []
    frames: dict[tuple[str, str], list[tuple[int, Group]]] = {}
    for photo in photos:
        own = [origins[index] for index in photo]
        places = [(origin.video, str(origin.folder), origin.frame) for origin in own if origin.video is not None]
        if places:
            video, folder, frame = min(places)
            frames.setdefault((video, folder), []).append((frame, photo))
        else:
            stills.append([photo])

    videos = [[photo for _, photo in sorted(frames[key])] for key in sorted(frames)]
    return videos + stills


def _flat(groups: Iterable[Group]) -> Group:
    return list(chain.from_iterable(groups))


def _content(image: ImageEntry) -> str:
    return image.digest or image.file_name
