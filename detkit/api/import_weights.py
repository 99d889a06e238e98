"""`detkit.import_weights`: a torchvision or detectron2 checkpoint as a detkit weight file."""

from collections.abc import Sequence
from pathlib import Path

from detkit.errors import WeightsError
from detkit.outputs import Output
from detkit.public import public
from detkit.sharing import shareable
from detkit.weights.build import model_file, restore
from detkit.weights.file import Checkpoint, is_safetensors, read_checkpoint, write_checkpoint


@public
def import_weights(
    source: str | Path,
    out: str | Path,
    classes: Sequence[str] | str | Path | None = None,
    overrides: Sequence[str] = (),
) -> Path:
    """Write another framework's weights as a detkit weight file, as `detkit import` does.

    `classes` are the names in label order, or a COCO .json or a .txt file that lists them.
    Returns the path of the new file.
    """
    out = model_file(out, ".safetensors")
    output = Output(out.parent, "import")
    if not (out.is_file() and is_safetensors(out)):
        output.claim([out])

    class_names = str(classes) if isinstance(classes, Path) else classes
    model, config, original = restore(source, overrides, class_names=class_names)
    imported = Checkpoint(model.state_dict(), config, model.classes, threshold=original.threshold)

    # Weights are never replaced, since they may be the only copy.
    if not _holds(out, imported):
        output.claim([out])
        write_checkpoint(imported, out)
    return out


def _holds(path: Path, imported: Checkpoint) -> bool:
    """Whether the file is there already, from the same command."""
    try:
        present = read_checkpoint(path)
    except WeightsError:
        return False
    old, new = (shareable(one.config.model_dump(mode="json"))["model"] for one in (present, imported))
    if (old, present.classes) != (new, imported.classes):
        return False
    if present.threshold != imported.threshold or present.tensors.keys() != imported.tensors.keys():
        return False
    return all(tensor.equal(imported.tensors[name]) for name, tensor in present.tensors.items())
