"""Chooses a validation split for a dataset that has none.

Related images stay in one split: the copies of a file or a photo, and the frames of a video.
Otherwise the model would be scored on what it has learnt, and AP would be too high.
"""

import hashlib
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np

from detkit.config.data import DataConfig
from detkit.data.annotations import Annotations, ImageEntry
from detkit.data.copies import PixelReader, contents_of
from detkit.data.findings import Findings
from detkit.data.grouping import Links, group_by, rows_by_value
from detkit.data.related import Origin, origins_of
from detkit.data.seen import NOTHING_SEEN, SeenImages

Group = list[int]  # positions of images

# Whole groups seldom add up to the wanted number of images. These are multiples of that number.
NEAR_ENOUGH = (0.7, 1.2)
RATHER_THAN_CUT = 2.25  # so one of three equal videos is held out whole, at the default fraction


def choose_held_out(
    annotations: Annotations, config: DataConfig, findings: Findings, read: PixelReader, seen: SeenImages = NOTHING_SEEN
) -> np.ndarray:
    """Which images to hold out for validation, bool [images].

    It takes about `data.val_fraction` of the images, and more if those lack a class. Every class
    keeps some training objects, and the images that the first weights have `seen` stay in training,
    so it may take none at all. If a video has to be cut, it adds `related_images_parted`.
    """
    images = annotations.images
    if not config.val_fraction:
        return np.zeros(len(images), bool)

    is_current = config.split_version > 1
    identical, videos = related_images(images, config, read)
    has_related = config.group_related and len(videos) < len(identical)

    selection = _Selection(annotations, config, seen)
    if is_current:
        selection.take_each_class([flat(video) for video in videos] if has_related else identical)
    if has_related:
        _take_related(selection, videos, findings)
    elif is_current:
        selection.fill(identical, selection.limit)

    # The first rules would rather part a photo's copies than hold nothing out.
    if not selection.has_objects and not (has_related and is_current):
        selection = _Selection(annotations, config, seen)
        selection.fill(identical)
        if has_related and selection.has_objects:
            findings.add("related_images_parted", f"{annotations.path}: single images are held out")
    return selection.held_out & selection.has_objects


def related_images(
    images: Sequence[ImageEntry], config: DataConfig, read: PixelReader
) -> tuple[list[Group], list[list[Group]]]:
    """The groups of identical images; and the videos, each as its photos with their copies. A still is a video too."""
    contents = contents_of(images, read) if config.split_version > 1 else [image.digest for image in images]
    identical = list(group_by(range(len(images)), contents.__getitem__).values())
    origins = origins_of(images, config.split_version)
    links = Links((content, origin.photo) for content, origin in zip(contents, origins, strict=True) if origin.photo)
    photos = list(group_by(range(len(images)), lambda index: links.leader_of(contents[index])).values())
    return identical, _by_video(photos, origins)


def shuffled(groups: Iterable[Group], images: Sequence[ImageEntry], seed: int) -> list[Group]:
    """Order groups by a hash of the seed and their content.

    So the file's order does not matter, and new images move few of the others.
    """

    def rank(group: Group) -> bytes:
        content = min(images[index].digest for index in group)
        return hashlib.sha256(f"{seed} {content}".encode()).digest()

    return sorted(groups, key=rank)


class _Selection:
    """The images that are held out so far, and what is left for training."""

    def __init__(self, annotations: Annotations, config: DataConfig, seen: SeenImages) -> None:
        self.images = annotations.images
        self.held_out = np.zeros(len(self.images), bool)
        self.wanted = max(1, round(config.val_fraction * len(self.images)))
        self.limit = min(RATHER_THAN_CUT * self.wanted, len(self.images) / 2)  # for whole videos, and for many copies
        self.count = 0
        self.has_objects = False

        self._seed = config.split_seed
        self._wants_each_class = config.split_version > 1
        self._is_learnt = seen.were_learnt(annotations)
        is_scored = ~annotations.objects.crowd
        labels = annotations.labels(list(annotations.first_ids()))[is_scored]
        self._labels = [labels[rows] for rows in rows_by_value(annotations.objects.image[is_scored], len(self.images))]
        self._in_training = np.bincount(labels)  # objects of each class
        self._is_missing = self._in_training > 0  # the classes that no held-out image has

    def has_reached(self, share: float) -> bool:
        """Whether it has this share of the wanted images, and an object to score."""
        return self.count >= share * self.wanted and self.has_objects

    def take_each_class(self, groups: Iterable[Group]) -> None:
        """For each class, the rarest first, take the first group that has it, while half of the images stay."""
        pairs = ((label, group) for group in self.shuffled(groups) for label in set(self._labels_of(group).tolist()))
        by_class = group_by(pairs, lambda pair: pair[0])
        for label in sorted(by_class, key=lambda label: len(by_class[label])):
            for _, group in by_class[label]:
                fits = len(group) <= self.limit and self.count + len(group) <= len(self.images) / 2
                if not self._is_missing[label] or (fits and self.take(group, needs_objects=True)):
                    break

    def missing_classes_in(self, group: Group) -> int:
        """How many more classes could be scored with this group."""
        return int(self._is_missing[np.unique(self._labels_of(group))].sum()) if self._wants_each_class else 0

    def fill(self, groups: Iterable[Group], most: float = np.inf) -> None:
        """Take groups in the seed's order until there are enough images, but not over `most`."""
        for group in self.shuffled(groups):
            if self.has_reached(1):
                break
            if self.count + len(group) <= most:
                self.take(group, needs_objects=self.count >= self.wanted)

    def take(self, group: Group, needs_objects: bool) -> bool:
        """Hold a group out, unless a class would have no training objects left. Returns whether it did."""
        if self.held_out[group[0]] or self._is_learnt[group].any():
            return False
        labels = self._labels_of(group)
        in_group = np.bincount(labels, minlength=len(self._in_training))
        empties_a_class = ((in_group > 0) & (in_group >= self._in_training)).any()
        if empties_a_class or (needs_objects and not len(labels)):
            return False

        self.held_out[group] = True
        self.count += len(group)
        self.has_objects = self.has_objects or len(labels) > 0
        self._in_training = self._in_training - in_group
        self._is_missing[labels] = False
        return True

    def shuffled(self, groups: Iterable[Group]) -> list[Group]:
        return shuffled(groups, self.images, self._seed)

    def _labels_of(self, group: Group) -> np.ndarray:
        return np.concatenate([self._labels[index] for index in group])


def _take_related(selection: _Selection, videos: list[list[Group]], findings: Findings) -> None:
    """Take whole videos and photos. Only if they are too long or too few, take stretches of videos."""
    least, most = NEAR_ENOUGH
    whole = [flat(video) for video in videos]
    selection.fill(whole, most * selection.wanted)

    still_starts = {video[0][0] for video in videos if len(video) == 1}
    for group in sorted(selection.shuffled(whole), key=len):
        if selection.has_reached(least):
            return
        # One photo cannot be cut, so it is better to take too much than to score its copies.
        is_only_choice = group[0] in still_starts and not selection.has_objects
        if selection.count + len(group) <= selection.limit or is_only_choice:
            selection.take(group, needs_objects=True)

    if not selection.has_reached(least):
        left = [video for video in videos if len(video) > 1 and not selection.held_out[video[0][0]]]
        _take_stretches(selection, left, findings)


def _take_stretches(selection: _Selection, videos: list[list[Group]], findings: Findings) -> None:
    """Take one run of consecutive frames from each video, so that few have a neighbour in training."""
    frames_left = sum(len(flat(video)) for video in videos)
    for video in videos:
        if selection.has_reached(1):
            break
        share = (selection.wanted - selection.count) / frames_left
        frames_left -= len(flat(video))

        length = max(1, round(min(share, 0.5) * len(video)))
        ends = range(len(video), length - 1, -length)
        stretches = selection.shuffled(flat(video[end - length : end]) for end in ends)
        for stretch in sorted(stretches, key=selection.missing_classes_in, reverse=True):
            if selection.take(stretch, needs_objects=True):
                first, last = selection.images[stretch[0]], selection.images[stretch[-1]]
                example = f"{first.source}: one stretch of a video is held out, {first.file_name} to {last.file_name}"
                findings.add("related_images_parted", example)
                break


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


def flat(groups: Iterable[Group]) -> Group:
    return list(chain.from_iterable(groups))
