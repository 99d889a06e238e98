"""The section `data`."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    model_validator,
)

from detkit.config.section import Contradiction, Fraction, Paths, PathText, Section, Text

Format = Literal[
    "coco",
    "voc",
    "yolo",
    "labelme",
    "via",
    "bdd100k",
    "masks",
    "cvat",
    "table",
    "label_studio",
    "createml",
    "dota",
    "geojson",
]


class DataConfig(Section):
    """`data`: where the dataset is, and how to read and filter its labels."""

    train: Paths = ()
    """The training data: a [dataset folder or annotation file](data.md), or a list of them to
    merge. `builtin:shapes` is a dataset that detkit draws itself."""
    val: Paths = ()
    """The validation split, or a list of them, if it is not in the training folder."""
    unlabelled: Paths = ()
    """A folder of images or videos without labels, or a list of them, for `train.teacher` to
    [label](label-less.md#a-teacher-and-unlabelled-images)."""
    images: PathText | None = None
    """The folder that holds the images, if detkit does not find it."""
    names: PathText | None = None
    """The file that names the classes of YOLO labels or masks, if detkit does not find it or finds
    several: a `data.yaml`, or a list with one name on each line."""
    val_fraction: Annotated[float, Field(ge=0, le=0.5)] = 0.15
    """The fraction of the images that is held out for validation, if there is no validation
    split."""
    split_seed: NonNegativeInt = 0
    """The seed that decides which images are held out."""
    group_related: bool = True
    """Whether copies of the same photo, or frames of the same video,
    [stay in the same split](data.md#without-a-validation-split)."""
    split_version: Annotated[int, Field(ge=1, le=2)] = 2
    """The rules that choose the held-out images. 1 repeats the split of a run whose config has `version: 1`,
    which may lack a class, and may separate re-saved copies or the frames that `predict --coco` wrote."""
    allow_leaks: bool = False
    """Whether an image may be [both learnt from and scored](data.md#images-in-two-splits), which makes AP
    too high. Set it to check that a model can overfit."""
    keep_classes: tuple[Text, ...] = ()
    """The only classes to use, by name or id."""
    drop_classes: tuple[Text, ...] = ()
    """The classes to leave out. Use either this or `keep_classes`."""
    rename_classes: dict[Text, Text] = Field(default_factory=dict)
    """Maps a class's name or id to a new name. Classes that get the same name are merged."""
    merge_similar_classes: bool = True
    """Whether names that differ only in case, spacing or punctuation are [one class](data.md#classes)."""
    merge_repeated_images: bool = True
    """Whether an image that a split has twice, as one file or as two equal files, becomes one image
    with the objects of both."""
    images_without_labels: Literal["auto", "background", "skip"] = "auto"
    """What to do with [images that may not be labelled yet](data.md#images-without-labels).
    `background` means that they show no objects, and `skip` leaves them out. `auto` takes a few for background."""
    labelled_classes: Literal["auto", "listed", "used", "all"] = "auto"
    """Which classes a dataset [is labelled for](data.md#partly-labelled-data). Objects of other classes
    may be unlabelled in its images, so they are not trained as background. `listed` means the classes
    that the dataset lists or, as in LVIS, that each image lists. `used` means the listed classes that
    have at least one object. `auto` means the listed classes, less the unused ones that are too common
    in the other datasets to be absent by chance. `all` means every class, whatever the files say."""
    accept: tuple[Literal["many_crowds", "mostly_mismatched", "class_order_differs"], ...] = ()
    """The [errors](errors.md#findings) to treat as warnings, because you have checked that the data is right."""
    drop_bad_records: bool = False
    """Whether to leave out the images and objects that have
    [errors](errors.md#errors-in-single-records)."""
    format: Format | None = None
    """The annotation format. Unset: it is detected."""
    box_format: Literal["xywh", "xyxy", "cxcywh", "yxyx"] | None = None
    """The meaning of a box's four numbers in a COCO file, or in a table whose column names do not show
    it. Unset: detkit checks that they are COCO's `xywh`."""
    results_box_format: Literal["xywh", "xyxy", "cxcywh", "yxyx"] | None = None
    """Like `box_format`, for the results file of `eval --detections`."""
    coordinates: Literal["pixels", "fractions"] | None = None
    """The unit of a COCO file's or a table's coordinates. Unset: detkit checks that a COCO file is
    in pixels, and detects a table's unit from the size of its numbers."""
    crowds: Literal["ignore", "learn"] = "ignore"
    """How to treat objects that are marked as crowds. `ignore` makes them regions to ignore, and
    `learn` makes them ordinary objects."""
    default_class: Text | None = None
    """The class to give objects whose annotation has no class."""
    class_attribute: Text | None = None
    """The VIA attribute, table column, GeoJSON property or Label Studio control that holds an object's class."""
    mask_background: int | tuple[int, int, int] | None = None
    """The background's value in mask images, or its `[red, green, blue]`. Unset: 0, unless the masks
    have another value along their borders."""
    mask_values: Literal["ids", "classes", "plain"] | None = None
    """What the values in [mask images](data.md#mask-images) stand for. With `ids` each value is an object,
    and with `classes` each blob is. `plain` is `ids` without looking for class masks or void outlines.
    Unset: it is detected for each dataset."""
    grouped_points: Literal["keypoints", "ignore"] = "keypoints"
    """How to read LabelMe's points that are in a group with an object."""
    repeat_threshold: Fraction = 0
    """The threshold of repeat-factor sampling. If a class is in a fraction f of the images, and f
    is under this, those images are repeated sqrt(threshold / f) times in an epoch."""
    workers: NonNegativeInt | None = None
    """The number of data loader processes. Unset: up to 12 for a GPU; for a CPU, one for each 8
    cores, and at most 2. [Fewer](training.md#windows-and-macos) on Windows and macOS."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        dropped_and_renamed = set(self.drop_classes) & set(self.rename_classes)
        if dropped_and_renamed:
            raise Contradiction(
                f"class {min(dropped_and_renamed)!r} is both dropped and renamed",
                ("drop_classes", "rename_classes"),
                "remove it from one of them",
            )
        if self.keep_classes and self.drop_classes:
            raise Contradiction(
                "keep_classes and drop_classes are both set",
                ("keep_classes", "drop_classes"),
                "use only one of them",
            )
        return self
