"""The levels and the choice of bands are applied before the graph, so the file must carry them."""

import numpy as np
import pytest
import tifffile

import detkit


@pytest.mark.slow
def test_an_exported_file_reads_deep_bands_as_its_weights_do(run, shapes):
    rgb = detkit.load(run.checkpoint).pixels(shapes / "images/val_0001.png")
    blue_to_infrared = 29_000 + 8 * np.dstack([rgb[..., ::-1], rgb[::-1, :, 0]]).astype(np.uint16)
    tifffile.imwrite("a.tif", blue_to_infrared, photometric="minisblack", planarconfig="contig")

    settings = ["model.input.use_bands=[3,2,1]", "model.input.black_level=29000", "model.input.white_level=31040"]
    detkit.export(run.checkpoint, "model.onnx", overrides=settings)
    expected, found = detkit.load(run.checkpoint)(rgb), detkit.load("model.onnx")("a.tif")
    assert len(expected) and found.boxes == pytest.approx(expected.boxes, abs=0.1)

    other = detkit.load("model.onnx", ["model.input.use_bands=[1,2,3]"])
    assert np.array_equal(other.pixels("a.tif"), rgb[..., ::-1])
