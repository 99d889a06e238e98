"""`detkit.check`: lists everything that is wrong with a dataset, without training on it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detkit.config.resolver import ConfigResolver, DataPaths
from detkit.data.checks.inspection import Inspection
from detkit.data.discovery.sources import dataset_labels
from detkit.data.leaks import check_leaks
from detkit.errors import ConfigError, DataError
from detkit.public import DatasetLike, is_dataset, public
from detkit.recipe.choices import Machine
from detkit.recipe.fitting import fit_to_data, reading_config


@public
def check(
    path: DataPaths | DatasetLike = None,
    images: str | Path | None = None,
    labels_only: bool = False,
    config: str | Path | None = None,
    overrides: Sequence[str] = (),
) -> dict[str, Any]:
    """Check an annotation file, a dataset folder or a Dataset, and return what `detkit check --json` prints.

    Give `images` if the image folder is not found by itself. With `labels_only`, the images need not
    exist. `config` is that of the run to check for, and gives the dataset if `path` does not.
    A faulty dataset raises no error: its faults are among the "findings".
    """
    return inspect(path, images, labels_only, config, overrides).summary()


def inspect(
    path: DataPaths | DatasetLike,
    images: str | Path | None = None,
    labels_only: bool = False,
    config: str | Path | None = None,
    overrides: Sequence[str] = (),
    for_training: bool = True,
) -> Inspection:
    """As `check`, but returns the labels that were read together with the findings.

    An image in two splits stays in both, and is a finding only `for_training`.
    """
    resolver = ConfigResolver.of(config, overrides, () if is_dataset(path) else path)
    if images:
        if is_dataset(path):
            raise ConfigError("`images` goes with label files, not with a Dataset", "check", "leave it out")
        if resolver.user.get("data.images"):
            raise ConfigError("the image folder is given twice", "--images and data.images", "keep one of them")
        resolver.user.set("data.images", str(images), "--images")
    settings = reading_config(resolver)

    if is_dataset(path):
        from detkit.data.interop.own_dataset import OwnDatasets  # it imports torch

        inspection = Inspection(settings)
        OwnDatasets(path, val=None, classes=None).read_into(inspection)
        return _compared(inspection, resolver, for_training)

    if not settings.data.train and not settings.data.val:
        raise DataError("no dataset is named", "`path`", "give a dataset folder or an annotation file")
    inspection = Inspection(settings, labels_only)
    try:
        inspection.read(dataset_labels(settings, inspection.findings))
        return _compared(inspection, resolver, for_training)
    except DataError as error:
        inspection.findings.add("no_dataset", f"{error.where}: {error.what}; {error.fix}")
        return inspection


def _compared(inspection: Inspection, resolver: ConfigResolver, for_training: bool) -> Inspection:
    """Finish with the settings that a run on a CPU would have. Only torch could say whether there is a GPU."""
    if "train" in inspection.repaired and not inspection.findings.errors():
        fitted, _ = fit_to_data(resolver, inspection, Machine(gpu_memory=None))
        inspection.config = fitted.resolve()
    if for_training:
        check_leaks(inspection)
    inspection.compare()
    return inspection
