"""The configs that come with detkit. `--help` lists them, so this module imports nothing slow."""

from pathlib import Path


def shipped_folder() -> Path:
    package = Path(__file__).resolve().parents[1]
    in_wheel = package / "configs"
    return in_wheel if in_wheel.is_dir() else package.parent / "configs"


def shipped_configs() -> dict[str, Path]:
    """The YAML file of each shipped config, by its name, like `mask_rcnn_r50_fpn`."""
    return {path.stem: path for path in sorted(shipped_folder().glob("*.yaml"))}
