"""Follows objects through a video's frames, with BoT-SORT from the package `trackers`, which is the extra `track`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from detkit.data.images.decoding import viewable
from detkit.inference.fusion import box_iou
from detkit.inference.predictions import NO_TRACK, Prediction
from detkit.quiet import quiet
from detkit.structures.instances import Sample

Frame = tuple[Sample, Prediction]
BUFFER = 0.3  # boxes are grown by this share of their sides, so that a small object that moves still overlaps itself


def with_tracks(frames: Iterable[Frame], threshold: float, frame_rate: float) -> Iterator[Frame]:
    """Give the objects above `threshold` their `track_ids`, counted from 1. What shows in only one frame gets none.

    The tracker confirms a track in its second frame. So the frames come one late, and the first gets the id too.
    """
    import supervision
    from trackers import BIoU, BoTSORTTracker

    tracker = BoTSORTTracker(frame_rate=frame_rate, instant_first_frame_activation=False, iou=BIoU(BUFFER))
    numbers: dict[int, int] = {}  # by the tracker's id
    earlier = None
    for sample, found in frames:
        rows = np.flatnonzero(found.scores > threshold)
        # The tracker's own thresholds assume the scores of a COCO model, so all that are kept count as sure.
        detections = supervision.Detections(found.boxes[rows], confidence=np.ones(len(rows)), data={"row": rows})
        with quiet("trackers"):  # it warns of each frame that is too plain to show the camera's motion
            tracked = tracker.update(detections, frame=np.ascontiguousarray(viewable(sample.image)[..., ::-1]))

        ids = np.full(len(found), NO_TRACK)
        new_rows = []
        for row, id in zip(tracked.data.get("row", ()), tracked.tracker_id, strict=True):
            if id >= 0:
                new_rows += [row] * (id not in numbers)
                ids[row] = numbers.setdefault(id, len(numbers) + 1)
        found = replace(found, track_ids=ids)

        if earlier:
            _extend_back(found[new_rows], earlier[1], threshold)
            yield earlier
        earlier = sample, found
    if earlier:
        yield earlier


def _extend_back(new: Prediction, earlier: Prediction, threshold: float) -> None:
    """Give each `new` track's id to the nearest object without one in the frame before."""
    assert new.track_ids is not None and earlier.track_ids is not None
    distances = np.linalg.norm(new.centres[:, None] - earlier.centres, axis=2) * (1 - box_iou(new.boxes, earlier.boxes))
    is_left = np.ones(len(new), bool)
    for row, column in zip(*np.unravel_index(distances.argsort(axis=None), distances.shape), strict=True):
        if is_left[row] and earlier.track_ids[column] == NO_TRACK and earlier.scores[column] > threshold:
            earlier.track_ids[column] = new.track_ids[row]
            is_left[row] = False
