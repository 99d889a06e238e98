"""Makes what gpu_check.sh trains on where nothing can be downloaded.

    python -m scripts.offline_inputs FOLDER

FOLDER gets `data`, a drawn dataset at full size, and `resnet50.pth`, a random ResNet-50.
"""

import json
import sys
from pathlib import Path

import torch
import torchvision
from PIL import Image

from detkit.config.model import InputConfig
from detkit.data.images.decoding import read_image
from detkit.data.shapes import SIZE, draw_shapes

HEIGHT, WIDTH = 800, 1333
X_SCALE = WIDTH / SIZE[1]
Y_SCALE = HEIGHT / SIZE[0]


def main(folder: Path) -> None:
    data = folder / "data"
    draw_shapes(data, train=96, val=16)
    torch.save(resnet_for(data / "images").state_dict(), folder / "resnet50.pth")
    for annotation_file in data.glob("*.json"):
        stretch(annotation_file)


def resnet_for(images: Path) -> torch.nn.Module:
    """A random ResNet-50 whose BatchNorm statistics fit these images, so that it can be frozen."""
    torch.manual_seed(0)
    resnet = torchvision.models.resnet50()
    for name, module in resnet.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0  # one batch sets the statistics
            ends_a_block = name.endswith("bn3")
            torch.nn.init.constant_(module.weight, 0.2 if ends_a_block else 1)

    paths = sorted(images.iterdir())[:16]
    pixels = torch.stack([torch.tensor(read_image(path, InputConfig())) for path in paths])
    normalised = (pixels.permute(0, 3, 1, 2) - 115.0) / 58
    with torch.no_grad():
        resnet(normalised)
    return resnet


def stretch(annotation_file: Path) -> None:
    """Bring a split's images and labels to full size, in place."""
    document = json.loads(annotation_file.read_text())

    for row in document["images"]:
        small = annotation_file.parent / "images" / row["file_name"]
        large = small.with_suffix(".jpg")
        Image.fromarray(read_image(small, InputConfig())).resize((WIDTH, HEIGHT)).save(large)
        small.unlink()
        row.update(file_name=large.name, height=HEIGHT, width=WIDTH)

    for row in document["annotations"]:
        row["bbox"] = _scaled(row["bbox"])
        row["segmentation"] = [_scaled(polygon) for polygon in row["segmentation"]]
        row["area"] = row["area"] * X_SCALE * Y_SCALE

    annotation_file.write_text(json.dumps(document))


def _scaled(coordinates: list[float]) -> list[float]:
    """`x y x y ...` at full size."""
    scales = (X_SCALE, Y_SCALE)
    return [value * scales[index % 2] for index, value in enumerate(coordinates)]


if __name__ == "__main__":
    main(Path(sys.argv[1]))
