"""The races between detkit's eager mode, its fast paths and torchvision."""

from statistics import median

import torch

from detkit.data.loading.dataset import Dataset
from detkit.engine.fast_step.buckets import Buckets
from detkit.inference.runner import RunnerSettings
from scripts.benchmark.commands import THRESHOLD
from scripts.benchmark.setting import Setting
from scripts.benchmark.steps import detkit_steps, peer_steps, save_turns
from scripts.benchmark.table import Result, print_table
from scripts.benchmark.workers import Side, race, race_one_by_one


def race_steps(setting: Setting) -> None:
    """Time training steps on each choice of fast paths, unchecked. Each shape needs two turns of warm-up."""
    config = setting.config
    model = setting.model()
    buckets = Buckets.survey(save_turns(setting, model))

    sides = {}
    if setting.device.type == "cuda":
        sides["both"] = detkit_steps(setting, cudnn_benchmark=True, buckets=buckets)
        sides["graphs"] = detkit_steps(setting, buckets=buckets)
        sides["cudnn.benchmark"] = detkit_steps(setting, cudnn_benchmark=True)
    sides["eager"] = detkit_steps(setting)
    sides["torchvision"] = peer_steps(setting, model, "torchvision")
    results = _race(setting, sides)

    batch_size = config.train.batch_size
    for result in results.values():
        result.note = f"{batch_size / median(result.seconds):.3g} img/s"
    print_table(f"paths: {setting.options.steps} steps of {batch_size} images", results)


def race_latency(setting: Setting) -> None:
    """Time the prediction on one image. The first side checks its graph in the warm-up."""
    config = setting.config
    model = setting.model(THRESHOLD)
    image = Dataset(setting.splits.truth, (), config.model.input).sample(0).image
    torch.save(torch.tensor(image).permute(2, 0, 1).contiguous(), setting.folder / "image")
    torch.save(model, setting.folder / "detkit")
    setting.save_twin(model, "torchvision")

    def side(library: str, *arguments: object) -> Side:
        return Side(library, "predictions", arguments, setting.environment(library))

    sides = {}
    for name, runner_settings in _inference_choices(setting).items():
        sides[name] = side("detkit", setting.folder, config, runner_settings)
    sides["torchvision"] = side("torchvision", setting.folder, setting.recipe())
    results = _race(setting, sides)

    for result in results.values():
        result.note = f"{1000 * median(result.seconds):.1f} ms"
    height, width = image.shape[:2]
    print_table(f"latency: one image of {width} x {height} px", results)


def _inference_choices(setting: Setting) -> dict[str, RunnerSettings]:
    """The settings of each of detkit's sides, by the side's name."""
    eager = RunnerSettings(fast_paths="off")
    if setting.device.type == "cpu":
        return {"eager fp32": eager}
    return {
        f"graph {setting.precision}": RunnerSettings(fast_paths="always"),
        f"eager {setting.precision}": RunnerSettings(fast_paths="off", precision=setting.precision),
        "eager fp32": eager,
    }


def _race(setting: Setting, sides: dict[str, Side]) -> dict[str, Result]:
    options = setting.options
    if setting.device.type == "cpu":
        return race(sides, options.warmup, options.steps)
    return race_one_by_one(sides, options.warmup, options.steps)
