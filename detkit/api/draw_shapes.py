"""`detkit.draw_shapes`: a small labelled dataset to try detkit on."""

from pathlib import Path

from detkit.data import shapes
from detkit.errors import DetkitError
from detkit.outputs import Output
from detkit.public import public


@public
def draw_shapes(folder: str | Path, train: int = 400, val: int = 60) -> Path:
    """Draw a COCO dataset of triangles, squares and circles, with masks, into `folder`, and return its path.

    It writes `train.json`, `val.json` and `images/`. `train` and `val` are the numbers of images.
    The same numbers always give the same dataset. It replaces only the files that it wrote itself.
    """
    for split, count in (("train", train), ("val", val)):
        if count < 1:
            raise DetkitError(f"`{split}` is {count}", "the call of draw_shapes", "give 1 or more images")

    folder = Path(folder).expanduser()
    paths = {*shapes.image_paths(folder, "train", train), *shapes.image_paths(folder, "val", val)}
    paths |= {folder / "train.json", folder / "val.json"}
    output = Output(folder, "draw_shapes", flag="folder")
    output.claim(paths)

    shapes.draw_shapes(folder, train, val, output.atomic_write)
    output.remove(set(output.listed()) - paths)  # left from a larger dataset
    return folder
