import ast
import subprocess
import sys

import pytest

from tests.engine.recipes import FEW_DETECTIONS
from tests.helpers import ROOT, write_dataset

# A module belongs to the longest name that it starts with, and imports only from that one and those above it.
LAYERS = [
    "errors",
    "quiet",
    "sharing",
    "progress",
    "cache",
    "system_errors",
    "files",
    "public",
    "outputs",
    "memory",
    "structures",
    "config",
    "distributed",
    "ops",
    "ops.cpu",
    "ops.cuda",
    "ops.selftest",
    "ops.dispatch",
    "ops.checked",
    "data",
    "data.images",
    "data.blocks",
    "data.copies",
    "data.seen",
    "data.holdout",
    "data.folds",
    "data.formats.common",
    "data.formats",
    "data.discovery",
    "data.checks",
    "data.leaks",
    "data.transforms",
    "data.loading",
    "data.interop",
    "data.preparation",
    "recipe",
    "models",
    "models.backbone",
    "models.rpn",
    "models.roi_heads",
    "models.crowds",
    "models.detector",
    "weights",
    "fast",
    "drawing",
    "inference",
    "results",
    "map_files",
    "onnx",
    "evaluation",
    "labelling",
    "report",
    "engine",
    "engine.train_step",
    "engine.micro_batching",
    "engine.step_loader",
    "engine.checkpoint",
    "engine.teacher",
    "engine.setup",
    "engine.fast_step",
    "engine.failures",
    "engine.time_limit",
    "engine.trainer",
    "engine.run",
    "engine.folds",
    "doctor",
    "api",
    "parts",
    "cli",
]
WITHIN_A_LAYER = {
    "weights.foreign",
}
PACKAGE = ROOT / "detkit"


def layer_of(module):
    return max((layer for layer in LAYERS if f"{module}.".startswith(f"{layer}.")), key=len)


def imports_of(path):
    """Dotted names inside the package, also those in functions."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [prefix + alias.name for alias in node.names]
            yield from (name.removeprefix("detkit.") for name in names if name.startswith("detkit."))


def test_a_layer_imports_only_from_those_before_it():
    for path in PACKAGE.rglob("*.py"):
        assert "torchvision.models" not in path.read_text(), path
        module = ".".join(path.relative_to(PACKAGE).with_suffix("").parts)
        if module in ("__init__", "__main__", "ops.__init__"):  # they export the public names
            continue
        for imported in imports_of(path):
            assert LAYERS.index(layer_of(imported)) <= LAYERS.index(layer_of(module)), (module, imported)
            assert not (module.startswith("models.") and imported.startswith(("data.", "recipe."))), (module, imported)


def test_every_folder_has_its_place_among_the_layers():
    folders = {path.parent for path in PACKAGE.rglob("*.py")} - {PACKAGE}
    assert {".".join(folder.relative_to(PACKAGE).parts) for folder in folders} - {*LAYERS} == WITHIN_A_LAYER


def test_importing_help_and_check_do_without_torch(tmp_path):
    code = """
import contextlib, sys, detkit
from detkit.cli.main import main
with contextlib.suppress(SystemExit):
    main(["train", "--help"])
assert not {"numpy", "pydantic", "tqdm"} & sys.modules.keys()
assert main(["check", sys.argv[1]]) == 0
assert "torch" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", code, write_dataset(tmp_path)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_training_on_a_cpu_does_without_the_slow_imports(shapes):
    code = """
import sys, detkit
detkit.load(detkit.train("quickstart", sys.argv[1], overrides=sys.argv[2:]).checkpoint)
assert not (slow := {"torchvision", "torch._dynamo", "huggingface_hub", "timm"} & sys.modules.keys()), slow
"""
    overrides = ["train.max_steps=1", "device=cpu", FEW_DETECTIONS]
    result = subprocess.run([sys.executable, "-c", code, shapes, *overrides], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
