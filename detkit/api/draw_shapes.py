"""`detkit.draw_shapes`: a small labelled dataset to try detkit on."""

from pathlib import Path

from detkit.data import shapes
from detkit.errors import DetkitError
from detkit.outputs import Output
from detkit.public import public


@public
def draw_shapes(folder: str | Path, train: int = 400, val: int = 60, seed: int = 0) -> Path:
    """Draw a COCO dataset of triangles, squares and circles, with masks, into `folder`, and return its path.

    It writes `train.json`, `val.json` and `images/`. `train` and `val` are the numbers of images.
    Another `seed` gives other images. It replaces only the files that it wrote itself.
    """
    for name, value, least in (("train", train, 1), ("val", val, 1), ("seed", seed, 0)):
        if value < least:
            raise DetkitError(f"`{name}` is {value}", "the call of draw_shapes", f"give {least} or more")

    folder = Path(folder).expanduser()
    paths = {*shapes.image_paths(folder, "train", train), *shapes.image_paths(folder, "val", val)}
    paths |= {folder / "train.json", folder / "val.json"}
    output = Output(folder, "draw_shapes", flag="folder")
    output.claim(paths)

    shapes.draw_shapes(folder, train, val, seed, output.atomic_write)
    output.remove(set(output.listed()) - paths)  # left from a larger dataset
    return folder
