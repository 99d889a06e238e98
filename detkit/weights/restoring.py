"""What the entry points for a trained model share: the model with its config, and a new file's path."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from detkit.config.resolver import ConfigResolver, DataPaths
from detkit.config.schema import Config, DataConfig
from detkit.config.source import ConfigSource
from detkit.config.yaml_reader import read_overrides
from detkit.errors import WeightsError
from detkit.models.detector import Detector
from detkit.weights.build import open_weights, restore_model
from detkit.weights.file import Checkpoint

log = logging.getLogger(__name__)

# The settings that belong to the machine that trained the model, which need not be the one that uses it.
MACHINE_KEYS: dict[str, Any] = {"device": True, "ops": True, "fast_paths": True, "inference": {"precision", "runtime"}}
# The data settings that belong to the model. The others were for its own files, such as their box format.
CLASS_RULES = ("keep_classes", "drop_classes", "rename_classes", "default_class")


class Restored(NamedTuple):
    model: Detector  # on the CPU, in evaluation mode
    config: Config  # what the user states, over the weights' own settings
    checkpoint: Checkpoint  # the file as it is


def restore(
    path: str | Path,
    overrides: Sequence[str],
    config: str | Path | None = None,
    data: DataPaths = None,
    class_names: object = None,
) -> Restored:
    """Open trained weights, detkit's or another framework's, and build their model."""
    resolver = ConfigResolver.of(config, overrides, data)
    # Not a config file's class names: they are those of the weights that its run started from.
    class_names = class_names or read_overrides(overrides).get("model.weights_classes")
    checkpoint = open_weights(str(path), class_names)
    settings = settings_over(checkpoint.config, resolver, path)
    if settings.inference.runtime:
        log.warning("inference.runtime has no effect: it is for ONNX files, and these weights run in PyTorch")

    model = restore_model(checkpoint, settings, str(path))
    return Restored(model, settings, checkpoint)


def settings_over(trained: Config, resolver: ConfigResolver, path: str | Path) -> Config:
    """What the user states, over the settings that the model at `path` was `trained` with."""
    stored = trained.model_dump(mode="json", exclude=MACHINE_KEYS)
    settings = resolver.with_weights(ConfigSource.of(stored, f"the weights {path}")).resolve()
    if same_dataset(settings.data, trained.data):
        return settings
    stored["data"] = {key: stored["data"][key] for key in CLASS_RULES}
    return resolver.with_weights(ConfigSource(stored)).resolve()


def same_dataset(this: DataConfig, that: DataConfig) -> bool:
    """Whether both name the same training files or folders."""
    return _training_paths(this) == _training_paths(that)


def model_file(name: str | Path, suffix: str, flag: str = "--out") -> Path:
    """The path of a file to write. Raises a WeightsError if it does not end in `suffix`."""
    path = Path(name).expanduser()
    if path.suffix != suffix:
        raise WeightsError(f"the file's name must end in {suffix}", path, f"choose another {flag}")
    return path


def _training_paths(config: DataConfig) -> list[Path]:
    return [Path(path).expanduser().resolve() for path in config.train]
