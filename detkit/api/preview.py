"""`detkit preview`: training samples as the model would see them."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from detkit.config.resolver import ConfigResolver, DataPaths
from detkit.data.loading.batches import TrainingBatches
from detkit.data.preparation import TrainingData
from detkit.data.transforms.mixing import NAME_SEPARATOR
from detkit.distributed.world import World
from detkit.drawing.picture import as_jpeg
from detkit.engine.setup import accept_splits, settle_new_run
from detkit.outputs import Output
from detkit.report.pictures import draw_sample
from detkit.structures.instances import Sample


def preview(
    config: str | Path | None, data: DataPaths, out: str | Path, count: int, overrides: Sequence[str] = ()
) -> list[Path]:
    """Draw the first `count` augmented samples of a run with these settings, and return the files."""
    out = Path(out).expanduser()
    output = Output(out, "preview")
    earlier = sorted(out.glob("[!.]*"))
    output.require_own(earlier, "overwrite or mix with")
    output.claim(earlier)

    settings, weights, inspection = settle_new_run(ConfigResolver.of(config, overrides, data), None, World())
    splits = accept_splits(inspection, settings, weights)
    settings = splits.completed(settings)
    names = [category.name for category in splits.classes]
    dataset = TrainingData.of(splits, settings).train
    batches = TrainingBatches(dataset, splits.sampler(settings), settings, names, settings.train.accumulate)

    paths = []
    for number, sample in enumerate(itertools.islice(_samples(batches), count), 1):
        first_image = sample.name.partition(NAME_SEPARATOR)[0]
        path = out / f"{number:03}_{Path(first_image).stem[:50]}.jpg"
        picture = draw_sample(sample, names, settings.model.skeleton)
        output.claim([path])
        output.write_bytes(path, as_jpeg(picture))
        paths.append(path)
    output.remove(set(earlier) - set(paths))
    return paths


def _samples(batches: TrainingBatches) -> Iterator[Sample]:
    for position in itertools.count():
        samples, _ = batches.samples(position)
        yield from samples
