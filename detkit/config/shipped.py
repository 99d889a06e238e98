"""The configs that come with detkit."""

from pathlib import Path


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).resolve().parents[1]
    # A wheel carries the folder inside the package; a checkout has it next to the package.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}
