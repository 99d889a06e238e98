"""Compares the images' bands and values with the input settings, once those are final."""

from collections.abc import Collection

import numpy as np

from detkit.config.model import InputConfig
from detkit.data.annotations import Annotations, ImageEntry
from detkit.data.findings import Findings
from detkit.data.images.bands import takes_stored_bands
from detkit.data.pixel_range import Levels, Span


def labelled_spans(splits: Collection[Annotations]) -> list[tuple[ImageEntry, Span]]:
    """The 16-bit and float images that have objects, with their values. An empty image may be as dark as it likes.

    If most images have their outliers inside an object, those are small bright objects, and are included.
    """
    if not any(image.pixels.span for split in splits for image in split.images):
        return []

    labelled = []
    in_an_object = []
    for split in splits:
        order = np.argsort(split.objects.image, kind="stable")
        indices, starts = np.unique(split.objects.image[order], return_index=True)
        for index, boxes in zip(indices, np.split(split.objects.boxes[order], starts[1:]), strict=False):
            image = split.images[index]
            labelled.append(image)
            if image.pixels.span and image.pixels.span.outliers:
                in_an_object.append(image.pixels.span.outliers.fill_one_of(boxes))

    spans = [(image, image.pixels.span) for image in labelled if image.pixels.span]
    if len(spans) < len(labelled):  # then a Dataset's dark floats are just its dark images
        spans = [(image, span) for image, span in spans if image.path or not (span.is_float and 0 <= span.high <= 1)]
    if sum(in_an_object) <= len(in_an_object) / 2:
        return spans
    return [(image, span._replace(high=span.outliers.value) if span.outliers else span) for image, span in spans]


def check_pixels(
    splits: Collection[Annotations], config: InputConfig, findings: Findings, is_trained: bool = True
) -> None:
    """Look for images of which the model would see less than the file holds.

    Unless the model `is_trained` on them, its levels may be those of other data, which would make its scores wrong.
    """
    if findings.errors():  # the settings have then not been fitted to the data
        return
    if not takes_stored_bands(config):
        for image in (image for split in splits for image in split.images):
            if code := image.pixels.band_finding:
                count = image.pixels.stored_bands
                to_train = f"; to train on all, set model.input.channels={count}" if is_trained else ""
                findings.add_image(code, image, f"it has {count}{to_train}")

    spans = labelled_spans(splits)
    faults = [(image, span, fault) for image, span in spans if (fault := span.fault(config))]
    wrong = [span for _, span, fault in faults if config.white_level is None or fault in ("white", "black")]
    if not is_trained and len(wrong) > len(spans) / 2:
        levels = Levels.covering(min(span.low for span in wrong), max(span.high for span in wrong))
        findings.add("unknown_white_level", f"{len(wrong)} of {len(spans)} images: they need {levels.as_overrides()}")
        return
    for image, span, _ in faults:
        findings.add_image("deep_pixels", image, span.describe(config))
