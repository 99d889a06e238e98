"""Production-size jobs on small GPUs, through torch's real allocator. Most compute only shapes."""

import itertools
import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from tests.engine.recipes import FEW_DETECTIONS, assert_same_run
from tests.helpers import with_ci_cases
from tests.simulated_gpu.datasets import CAMERAS, draw_squares

pytestmark = [pytest.mark.simulated_gpu, pytest.mark.slow]
OFFLINE = Path(__file__).with_name("offline.py")
CONTEXT_MIB = 1024
RECIPES = {
    "default": [],
    **{size: [f"model.size={size}"] for size in ("nano", "small", "medium", "large")},
    **{name: ["--config", name] for name in (f"finetune_{task}_rcnn" for task in ("faster", "mask", "keypoint"))},
    "mask_rcnn_r50_fpn": ["--config", "mask_rcnn_r50_fpn"],
}
JOBS = [f"{recipe} {camera} {gib}" for recipe, camera, gib in itertools.product(RECIPES, CAMERAS, (4, 6, 15))]


def card(gpu, gib, **options):
    return replace(gpu, mib=round(gib * 1024), context_mib=CONTEXT_MIB, dry=True, **options)


def train(gpu, data, out, *arguments, check=True):
    return gpu.run(OFFLINE, "train", "--data", data, "--out", out, "train.max_steps=2", *arguments, check=check)


def advice_in(refused):
    assert refused.status == 1 and "even on 1 image at a time" in refused.stderr, refused.stderr
    (settings,) = re.findall(r"fix: set (.*), (?:which fits|or close)", refused.stderr)
    return shlex.split(settings)


@pytest.mark.parametrize("job", with_ci_cases(["large hd 6"], JOBS))
def test_every_recipe_fits(job, gpu, tmp_path, record_property):
    """The driver spills as Windows' does, so only detkit's own limit keeps the run within the card."""
    recipe, camera, gib = job.split()
    data = draw_squares(tmp_path / "data", camera, with_keypoints="keypoint" in recipe)
    gpu, arguments = card(gpu, int(gib), spills=True), RECIPES[recipe]
    if (recipe, gib) == ("large", "4"):  # its weights and their optimiser's state alone are too much
        arguments = advice_in(train(gpu, data, tmp_path / "run", *arguments, check=False))

    run = train(gpu, data, tmp_path / "run", *arguments)
    record_property("peak_mib", run.peak_mib)
    record_property("splits", re.findall(r"a step takes .*|going on with \d+", run.stderr))
    assert run.peak_mib <= int(gib) * 1024 and (tmp_path / "run/report.html").is_file()
    assert "the memory ran out in step" not in run.stderr, "it was not measured before the first step"


@pytest.mark.exhaustive
def test_a_job_that_cannot_fit_is_refused_with_settings_that_do(gpu, tmp_path):
    config = tmp_path / "huge.yaml"
    config.write_text("base: mask_rcnn_r18_small\nmodel: {input: {short_side: 4000, max_side: 8000}}")
    job = card(gpu, 4), draw_squares(tmp_path / "data", "vga"), tmp_path / "run", "--config", config
    advice = advice_in(train(*job, check=False))
    assert not (tmp_path / "run").exists() and advice[0].startswith("model.input.short_side=")
    assert "the memory ran out" not in train(*job, *advice).stderr


@pytest.mark.exhaustive
def test_validation_fits_beside_the_graphs_and_eval_and_predict_keep_half_precision(gpu, tmp_path):
    data, weights = draw_squares(tmp_path / "data", "hd", val=16), tmp_path / "run/best.safetensors"
    laptop = replace(card(gpu, 6), context_mib=512)  # the check of the graphs has a second context
    run = train(laptop, data, tmp_path / "run", "fast_paths=always", "inference.batch_size=16")
    assert run.replays == 2 and "16 images at once do not fit" in run.stderr
    assert "without CUDA graphs" not in run.stderr

    small = card(gpu, 4, spills=True)
    scored = small.run("-m", "detkit", "eval", "--checkpoint", weights)
    found = small.run("-m", "detkit", "predict", "--checkpoint", weights, data / "images/val_*")
    assert "in fp16" in scored.stderr
    for job in (scored, found):
        assert job.peak_mib <= 4096 and "going on with 4" in job.stderr and "fp32" not in job.stderr


@pytest.mark.exhaustive
def test_a_run_that_is_split_to_fit_learns_what_accumulate_would(gpu, shapes, tmp_path):
    recipe = ["-m", "detkit", "train", "--config", "quickstart", "--data", shapes, "train.max_steps=2", FEW_DETECTIONS]
    recipe += ["train.batch_size=8", "inference.batch_size=1"]
    split = replace(gpu, mib=110).run(*recipe, "--out", tmp_path / "split")
    (accumulate,) = re.findall(r"a step takes .* \((train.accumulate=[248])\)", split.stderr)
    gpu.run(*recipe, "--out", tmp_path / "stated", accumulate)
    assert_same_run(tmp_path / "split", tmp_path / "stated")
