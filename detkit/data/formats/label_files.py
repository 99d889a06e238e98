"""The label files of one split, as discovery hands them to a reader."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from detkit.config.data import Format
from detkit.data.formats.yolo_settings import YoloSettings

# In the other formats, one file can hold a whole split.
ALWAYS_PER_IMAGE: tuple[Format, ...] = ("labelme", "voc", "yolo", "dota", "geojson", "masks")
# Their boxes may be four bare numbers, so `data.box_format` applies and the convention is checked.
BARE_BOXES: tuple[Format, ...] = ("coco", "table")


@dataclass(frozen=True)
class LabelFiles:
    """Label files of one format and one split, which are read together."""

    format: Format
    path: Path  # the file, or the folder of the files
    files: tuple[Path, ...]
    # YOLO's rows have only numbers, and masks only values, so another file names their classes.
    settings: YoloSettings = field(default_factory=YoloSettings)
    # Each label file's image, where the dataset itself states it. The others are looked for.
    images: Mapping[Path, Path] = field(default_factory=dict)
    # For the masks of all the dataset's splits, the stem of each one's photo.
    photo_stems: Mapping[Path, str] = field(default_factory=dict, repr=False)
    # For masks in `data.val`: those of the training data, which may show better what the values mean.
    training_masks: "LabelFiles | None" = field(default=None, repr=False)
    # The dataset's images that may be this split's: the last resort, if none is in a usual place.
    nearby_images: Sequence[Path] = field(default=(), repr=False)
    # If a file assigns its records to splits, only those of this split are read. None reads all.
    subset: str | None = None
    # The entry of `data.train` or `data.val` that they were found in.
    dataset: str = ""

    @property
    def is_per_image(self) -> bool:
        """Whether each file holds the labels of one image. BDD100K's folders have one for each video."""
        is_folder = len(self.files) > 1 and self.format != "bdd100k"
        return self.format in ALWAYS_PER_IMAGE or is_folder

    @property
    def unreadable_code(self) -> str:
        """The kind of finding for a file that cannot be read."""
        return "unreadable_label_file" if len(self.files) > 1 else "unreadable_file"
