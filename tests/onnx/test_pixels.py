"""The levels and the choice of bands are applied before the graph, so the file must carry them."""

import numpy as np
import tifffile

import detkit
from detkit.config.model import InputConfig
from detkit.onnx.file import read_onnx, serialised
from tests.onnx.test_loading import write_released


def test_a_file_reads_deep_bands_as_it_was_told_and_the_user_can_choose_others(tmp_path):
    rgb = np.random.default_rng(0).integers(0, 256, (40, 60, 3))
    blue_to_infrared = 29_000 + 8 * np.dstack([rgb[..., ::-1], rgb[::-1, :, 0]]).astype(np.uint16)
    tifffile.imwrite(image := tmp_path / "a.tif", blue_to_infrared, photometric="minisblack", planarconfig="contig")

    input = InputConfig(use_bands=[3, 2, 1], black_level=29_000, white_level=31_040)
    path = write_released(tmp_path / "model.onnx", input=input.model_dump(mode="json"))
    path.write_bytes(serialised(read_onnx(path)))

    found = detkit.load(path)(image)
    assert found.boxes.tolist() == [[0, 0, 60, 40]] and np.array_equal(found.crops()[0], rgb)
    assert np.array_equal(detkit.load(path, ["model.input.use_bands=[1,2,3]"]).pixels(image), rgb[..., ::-1])
