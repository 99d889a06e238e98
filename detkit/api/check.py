"""`detkit.check`: lists everything that is wrong with a dataset, without training on it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detkit.config.resolver import DataPaths, load_config
from detkit.data.checks.inspection import CHECK_CONFIG, Inspection
from detkit.data.discovery.sources import dataset_labels
from detkit.errors import ConfigError, DataError
from detkit.public import DatasetLike, is_dataset, public


@public
def check(
    path: DataPaths | DatasetLike,
    images: str | Path | None = None,
    labels_only: bool = False,
    config: str | Path | None = None,
    overrides: Sequence[str] = (),
) -> dict[str, Any]:
    """Check an annotation file, a dataset folder or a Dataset, and return what `detkit check --json` prints.

    Give `images` if the image folder is not found by itself. With `labels_only`, the images need not
    exist. `config` gives the class rules, the input size and the anchors to check against.
    A faulty dataset raises no error: its faults are among the "findings".
    """
    return inspect(path, images, labels_only, config, overrides).summary()


def inspect(
    path: DataPaths | DatasetLike,
    images: str | Path | None = None,
    labels_only: bool = False,
    config: str | Path | None = None,
    overrides: Sequence[str] = (),
) -> Inspection:
    """As `check`, but returns the labels that were read together with the findings."""
    if is_dataset(path):
        if images:
            raise ConfigError("`images` goes with label files, not with a Dataset", "check", "leave it out")
        from detkit.data.interop.own_dataset import OwnDatasets  # it imports torch

        inspection = Inspection(load_config(config or CHECK_CONFIG, overrides, ()))
        OwnDatasets(path, val=None, classes=None).read_into(inspection)
        inspection.compare()
        return inspection

    settings = load_config(config or CHECK_CONFIG, overrides, path)
    if not settings.data.train and not settings.data.val:
        raise DataError("no dataset is named", "`path`", "give a dataset folder or an annotation file")
    if images:
        if settings.data.images:
            raise ConfigError("the image folder is given twice", "--images and data.images", "keep one of them")
        data = settings.data.model_copy(update={"images": str(images)})
        settings = settings.model_copy(update={"data": data})

    inspection = Inspection(settings, labels_only)
    try:
        inspection.read(dataset_labels(settings, inspection.findings))
        inspection.compare()
    except DataError as error:
        inspection.findings.add("no_dataset", f"{error.where}: {error.what}; {error.fix}")
    return inspection
