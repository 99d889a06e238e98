"""Runs the commands of docs/measuring.md as they stand, on drawn shapes."""

import re
import shlex
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image

from detkit.cli.main import main
from tests.data.test_maps import write_geotiff
from tests.engine.recipes import TINY
from tests.engine.test_teacher import write_video
from tests.helpers import ROOT


def test_every_job_runs(run, shapes, capsys):
    shutil.copytree(run.folder, "runs/mine")
    shutil.copytree(shapes, "my_data")
    Path("photos").mkdir()
    photo = np.asarray(Image.open(shutil.copy(shapes / "images/val_0001.png", "photos")))
    write_geotiff(Path("site.tif"), photo)
    write_video(Path("clip.mp4"), [photo] * 3)

    blocks = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / "docs/measuring.md").read_text(), re.DOTALL)
    for language, code in blocks:
        if language == "python":
            exec(code, {})
        for _, *arguments in map(shlex.split, code.splitlines() if language == "sh" else ()):
            if "--track" not in arguments or find_spec("trackers"):
                shorter = ["--config", "quickstart", *TINY, "train.max_steps=1"] if arguments[0] == "train" else []
                assert main([*arguments, *shorter]) == 0

    printed = capsys.readouterr().out
    assert '"jaccard50"' in printed and "rotated box" in printed and "objects are in the zone" in printed
    assert "rotated_angle" in Path("rotated/predictions.csv").read_text("utf-8-sig")
    for name in ("measured/id_maps/val_0001.png", "layers/site.geojson", "drawn/overlays/val_0001.jpg"):
        assert Path(name).is_file()
