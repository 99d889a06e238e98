"""The HTML report on a checked dataset, with its faulty labels drawn."""

from pathlib import Path

import numpy as np

from detkit.config.model import InputConfig
from detkit.data.checks.inspection import Inspection
from detkit.data.findings import Finding, Spot
from detkit.data.images.decoding import read_image
from detkit.drawing.picture import WRONG, Picture, class_colours, css
from detkit.errors import DataError
from detkit.report.page import write_page

PICTURES_PER_FINDING = 6
MARGIN_GRAY = 235  # around an image whose label lies beyond it

# As shares of the image's longer side: a box thinner than this could not be seen, so it is grown.
THINNEST_BOX = 0.02
BOX_GROWTH = 0.015


def write_data_page(path: Path, inspection: Inspection) -> None:
    """Write a dataset's findings and class statistics as the page of `detkit check --report`."""
    input = inspection.config.model.input
    findings = [(finding, _pictures(finding, input)) for finding in inspection.findings]
    facts = {"Dataset": ", ".join(inspection.config.data.train)}
    summary = inspection.summary()

    train = inspection.repaired.get("train")
    trained = [category.name for category in train.classes()] if train else []
    colours = {name: css(colour) for name, colour in class_colours(trained, summary["classes"]).items()}
    datasets = inspection.config.data.train + inspection.config.data.val
    write_page("data.html", path, datasets, facts=facts, summary=summary, findings=findings, colours=colours)


def _pictures(finding: Finding, input: InputConfig) -> list[tuple[str, np.ndarray]]:
    """The file name and a picture for each of a finding's first few objects."""
    pictures = []
    for spot in finding.spots[:PICTURES_PER_FINDING]:
        if not spot.image.path:
            continue
        try:
            image = read_image(spot.image.path, input)
        except DataError:
            continue  # an unreadable image is a finding of its own
        pictures.append((spot.image.file_name, _draw_spot(spot, image)))
    return pictures


def _draw_spot(spot: Spot, image: np.ndarray) -> np.ndarray:
    """Draw a faulty label, whose box may be NaN, inside out, tiny or far outside the image."""
    height, width = image.shape[:2]
    sides = np.array([width, height])
    corners = np.nan_to_num(np.reshape(spot.corners, (2, 2)))  # [[x0, y0], [x1, y1]]
    corners = np.sort(corners, axis=0).clip(-sides, 2 * sides)

    is_too_thin = (corners[1] - corners[0]).min() < THINNEST_BOX * sides.max()
    if is_too_thin:
        outward = np.array([[-1], [1]])
        grown = corners + BOX_GROWTH * sides.max() * outward
        return _draw_with_margin(image, grown, spot.name)

    is_inside = (corners >= 0).all() and (corners <= sides).all()
    if not is_inside:
        return _draw_with_margin(image, corners, spot.name)

    picture = Picture(image)
    box = corners.ravel().tolist()
    mark = picture.mark(box, spot.name, WRONG, mask=spot.mask, keypoints=spot.keypoints)
    return picture.with_marks([mark])


def _draw_with_margin(image: np.ndarray, corners: np.ndarray, name: str) -> np.ndarray:
    """Draw a box [2, 2] on the image, with as much margin around it as the box needs."""
    scaled = Picture(image).with_marks([])
    height, width = scaled.shape[:2]
    corners = corners * width / image.shape[1]

    left, top = np.ceil((-corners[0]).clip(min=0)).astype(int)
    right, bottom = np.ceil((corners[1] - (width, height)).clip(min=0)).astype(int)
    padded = np.pad(scaled, [(top, bottom), (left, right), (0, 0)], constant_values=MARGIN_GRAY)

    picture = Picture(padded)
    box = (corners + np.array([left, top])).ravel().tolist()
    return picture.with_marks([picture.mark(box, name, WRONG)])
