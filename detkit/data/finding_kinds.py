"""Every kind of finding that a reader or a check can add, by its code and its level.

The codes are stable. After you change anything here, run `python -m scripts.findings_reference`,
which writes the tables in docs/errors.md.
"""

from typing import NamedTuple


class Kind(NamedTuple):
    """The two sentences of a finding's message."""

    what: str  # what was found
    fix: str  # what the user should do; for a repair, what detkit did


# The labels cannot be read, or could mean two things.
ERRORS = {
    "no_dataset": Kind(
        "detkit cannot find a dataset to read",
        "give an annotation file, or a folder with labels and images",
    ),
    "unreadable_file": Kind(
        "an annotation file cannot be read",
        "copy or export it again",
    ),
    "not_a_dataset": Kind(
        "a file is not a COCO dataset",
        "give a JSON file with the lists `images`, `annotations` and `categories`, or see docs/data.md",
    ),
    "duplicate_category_id": Kind(
        "different categories have the same id",
        "give each category its own id",
    ),
    "unknown_class_rule": Kind(
        "the config keeps, drops or renames a class that is not in the data",
        "correct the class name in the config",
    ),
    "ambiguous_class_attribute": Kind(
        "it is not clear which attribute holds the class",
        "choose one with data.class_attribute=NAME",
    ),
    "ambiguous_boxes": Kind(
        "a table's column names do not say what the four numbers of a box mean",
        "set data.box_format to xywh, xyxy, cxcywh or yxyx",
    ),
    "normalised_boxes": Kind(
        "boxes are smaller than a pixel, so they are probably fractions of the image size",
        "set data.coordinates=fractions, or data.coordinates=pixels if the boxes really are that small",
    ),
    "box_convention": Kind(
        "the boxes do not look like [x, y, width, height]",
        "set data.box_format as the example suggests, or data.box_format=xywh if the boxes are right",
    ),
    "extra_columns": Kind(
        "YOLO rows have more numbers than a box, but do not look like polygons",
        "remove scores and track ids; in data.yaml, set `kpt_shape` for keypoints or `kpt_shape: [0, 0]` for polygons",
    ),
    "no_objects": Kind(
        "a split has no objects",
        "export it again with its labels, and check data.drop_classes and data.keep_classes",
    ),
    "all_crowd": Kind(
        "every object is marked as a crowd region, and those are ignored, so there is nothing to learn or score",
        "set data.crowds=learn if they are ordinary objects (some tools mark every painted mask as a crowd)",
    ),
    "mostly_bad": Kind(
        "more records are bad than good, so something is wrong with the whole dataset",
        "see the other findings for the cause, and correct it",
    ),
    "many_crowds": Kind(
        "most objects are marked as crowd regions, and those are ignored",
        "set data.crowds=learn if they are ordinary objects, or data.accept=[many_crowds] if they are crowds",
    ),
    "mostly_unlabelled": Kind(
        "most of a file's images have no objects, so the labelling may not be finished",
        "leave them out with data.images_without_labels=skip, or set it to background if they show no objects",
    ),
    "mostly_mismatched": Kind(
        "most masks or keypoints are not where their boxes are, so the two seem to be in different coordinates",
        "export the labels again, or set data.accept=[mostly_mismatched] if they are right",
    ),
    "class_order_differs": Kind(
        "two files give the same class different numbers, and the labels may follow either",
        "choose the other with data.names=FILE, or keep this one with data.accept=[class_order_differs]",
    ),
    "unknown_bands": Kind(
        "an image has other bands than gray or RGB, and nothing says which of them the model gets",
        "choose three or one, as in model.input.use_bands=[3,2,1]",
    ),
    "unknown_white_level": Kind(
        "most 16-bit or float images would be blank or clipped between the model's black and white levels",
        "set the levels that the example names, or model.input.white_level=per_image",
    ),
    "only_points": Kind(
        "a split has only points, lines or other marks, and detkit needs a box or a mask for each object",
        "draw a box around each object; in CVAT and LabelMe, the points in its group become its keypoints",
    ),
    "ambiguous_background": Kind(
        "it is not clear which value is the background of the masks",
        "choose it with data.mask_background, and invert any mask that has another background",
    ),
    "nothing_apart": Kind(
        "images are both learnt from and scored, and without them a split would be empty or a class untrained",
        "give other images as data.val, or set data.allow_leaks=true and accept an AP that is too high",
    ),
    "ambiguous_mask_values": Kind(
        "it is not clear whether the values in the masks are objects or classes",
        "if each value is one object, set data.mask_values=ids; if each blob is one, set data.mask_values=classes",
    ),
}

# Errors in single images or objects. `data.drop_bad_records` leaves these records out.
BAD_RECORDS = {
    "unreadable_label_file": Kind(
        "an image's label file cannot be read",
        "correct it or export it again",
    ),
    "bad_entry": Kind(
        "an entry has a missing field or an invalid value",
        "correct the entry",
    ),
    "bad_target": Kind(
        "an item of your Dataset cannot be used for training",
        "correct what its `__getitem__` returns",
    ),
    "duplicate_image_id": Kind(
        "different images have the same id, so it is not clear which one an object belongs to",
        "give each image its own id (to merge two exports, list both in data.train)",
    ),
    "unknown_image": Kind(
        "an object refers to an image id that the file does not list",
        "add the image to the file's list of images",
    ),
    "no_class": Kind(
        "an object has no class, or the file lists no classes",
        "give them one class with data.default_class=NAME, or name each id with data.rename_classes.ID=NAME",
    ),
    "unknown_category": Kind(
        "an object refers to a category id that the file does not list",
        "add the category, name it with data.rename_classes.ID=NAME, or drop it with data.drop_classes=[ID]",
    ),
    "bad_box": Kind(
        "a box is not four finite numbers with a positive width and height",
        "correct it (a COCO box is [x, y, width, height])",
    ),
    "bad_keypoints": Kind(
        "an object's keypoints cannot be read, and the model needs them",
        "give x, y and a visibility of 0, 1 or 2 for each keypoint that its category lists",
    ),
    "bad_mask": Kind(
        "a mask cannot be read",
        "export it again, as polygons or as an RLE of the same size as the image",
    ),
    "box_outside_image": Kind(
        "a box lies completely outside its image",
        "correct it (if there are many, the images were probably resized or cropped after labelling)",
    ),
    "missing_image": Kind(
        "an image file cannot be found",
        "put it back, or give the image folder with data.images=FOLDER",
    ),
    "ambiguous_image": Kind(
        "different file names in the labels lead to the same image file",
        "restore the images' original folders, and give the top one with data.images=FOLDER",
    ),
    "unreadable_image": Kind(
        "an image cannot be decoded",
        "replace the file",
    ),
    "image_size_differs": Kind(
        "an image does not have the size that its labels give, so the labels do not fit it",
        "use the image as it was labelled, or rescale its labels and the size that they give",
    ),
    "image_too_large": Kind(
        "an image has too many pixels",
        "cut it into tiles",
    ),
    "too_many_objects": Kind(
        "an image has too many objects",
        "cut it into tiles",
    ),
    "several_pages": Kind(
        "an image is a stack or an animation, and its labels do not say which page they belong to",
        "save the labelled page as a file of its own; if it is the first, set model.input.extra_bands=ignore; "
        "if the N pages are bands, set model.input.channels=N, or for three, model.input.use_bands=[1,2,3]",
    ),
}

# What was meant is clear, so detkit corrects its copy in memory.
REPAIRS = {
    "left_right_classes": Kind(
        "classes have a left and a right, so a flipped image would have the wrong label",
        "a flip swaps them, or if that is not enough, images are not flipped; augment.swap_classes chooses the pairs",
    ),
    "character_classes": Kind(
        "classes are letters, digits or symbols, which a flip turns into others",
        "images are not flipped; if the names are only codes, set augment.flip=0.5",
    ),
    "unpaired_keypoints": Kind(
        "detkit cannot pair these keypoints, so a left one would still be labelled left in a flipped image",
        "images are not flipped; to flip them, list the pairs in augment.swap_keypoints, or [] if there are none",
    ),
    "crowded_image": Kind(
        "an image has more objects than the caps on proposals or detections leave room for",
        "the caps are raised",
    ),
    "objects_exceed_crop": Kind(
        "many objects are larger than the training crop, so the model would never see them whole",
        "the crop is enlarged",
    ),
    "duplicate_annotation_id": Kind(
        "several annotations have the same id",
        "all of them are kept",
    ),
    "duplicate_image": Kind(
        "an image is listed more than once",
        "its entries are merged",
    ),
    "duplicate_object": Kind(
        "an object is listed twice",
        "training uses it once",
    ),
    "empty_box": Kind(
        "a box has no area",
        "the object is left out of training",
    ),
    "box_overhang": Kind(
        "a box extends past the edge of its image",
        "it is clipped for training",
    ),
    "degenerate_polygon": Kind(
        "a polygon has fewer than three points, or no area",
        "that part of the mask is dropped",
    ),
    "unlabelled_task": Kind(
        "a Label Studio task was skipped, has no annotation yet, or has only predictions",
        "its image is left out",
    ),
    "several_annotations": Kind(
        "a Label Studio task has several annotations",
        "the one marked as ground truth is used, or else the latest",
    ),
    "ignore_flag": Kind(
        "an object is marked `ignore`",
        "it becomes a crowd region, which training and scoring ignore",
    ),
    "turned_box": Kind(
        "a box is rotated, in a split that has masks or in which nearly all boxes are upright",
        "the upright box around it is used",
    ),
    "mosaic_in_blocks": Kind(
        "an image is a mosaic",
        "it is read in blocks, less those without data; for those beyond the labels, see data.images_without_labels",
    ),
    "beyond_the_images": Kind(
        "a polygon of a map's layer lies on no image",
        "it is left out",
    ),
    "open_outline": Kind(
        "an object's outline is not closed",
        "its ends are joined",
    ),
    "ignored_class": Kind(
        "an object has a class that the BDD100K benchmark ignores",
        "it becomes a crowd region of the similar class; to learn it instead, set data.rename_classes.NAME=NAME",
    ),
    "undeclared_keypoints": Kind(
        "YOLO rows hold keypoints, but there is no `kpt_shape` to describe them",
        "they are read as x, y and visibility",
    ),
    "soft_mask": Kind(
        "a black-and-white mask has soft gray edges, from resizing or JPEG compression",
        "it is thresholded halfway between its two levels",
    ),
    "mask_background": Kind(
        "the background of the masks is not 0",
        "the value along their borders is read as background; to choose another, set data.mask_background",
    ),
    "not_an_object": Kind(
        "a shape is a point, a line or a speck, or is marked as not being an object",
        "it is left out",
    ),
    "image_listed_twice": Kind(
        "an image is listed under two ids, or is there under two names",
        "it becomes one image with the objects of both; to keep both, set data.merge_repeated_images=false",
    ),
    "unlabelled_image": Kind(
        "many images have no labels, so they are probably not labelled yet",
        "they are left out; if they show no objects, set data.images_without_labels=background",
    ),
    "shared_class_name": Kind(
        "several categories have the same name",
        "they are trained as one class; to keep them apart, set data.rename_classes.ID=NAME",
    ),
    "similar_class_names": Kind(
        "class names differ only in letter case, spacing or punctuation",
        "they are merged; to keep them apart, set data.merge_similar_classes=false",
    ),
    "class_valued_masks": Kind(
        "the masks have a value for each class, not for each object",
        "separate blobs are separate objects; if each value is one object, set data.mask_values=ids",
    ),
    "image_in_two_splits": Kind(
        "a training image, or a copy of it, is also in the validation or test split",
        "it is left out of training; to keep it, set data.allow_leaks=true",
    ),
    "related_images_in_two_splits": Kind(
        "by its name, a training image is from the same photo or video as a validation or test image",
        "it is left out of training; if they are unrelated, set data.group_related=false",
    ),
    "image_already_learnt": Kind(
        "the weights have learnt from an image that was to be scored",
        "it is not scored; to score it, set data.allow_leaks=true",
    ),
    "pixel_levels": Kind(
        "16-bit or float images would be nearly blank or clipped",
        "they are scaled between levels that suit them, which are stored with the weights",
    ),
    "many_bands": Kind(
        "the images have other bands than gray or RGB",
        "the model takes them all; to choose three or one instead, set model.input.use_bands",
    ),
}

# The data can be used and may be right, but it often gives a worse model or a misleading score.
WARNINGS = {
    "unused_class": Kind(
        "a category has no training objects, so the model will never predict it",
        "if you need it, label some examples",
    ),
    "missing_masks": Kind(
        "some objects have no mask, so only their boxes are used for training",
        "draw their masks",
    ),
    "mask_box_mismatch": Kind(
        "an object's mask and box are in different places",
        "check which of them is right",
    ),
    "unusable_keypoints": Kind(
        "an object's keypoints cannot be read, so they are left out",
        "if you need keypoints, correct them",
    ),
    "unusable_flip_idx": Kind(
        "`flip_idx` does not put the keypoints in pairs, so it is ignored",
        "for each keypoint, list the index of its mirror image, counting from 0, or its own if it has none",
    ),
    "unread_geometry": Kind(
        "objects have a kind of geometry that detkit does not read, so that geometry is left out",
        "if you need it, export it as COCO's `bbox`, `segmentation` or `keypoints`",
    ),
    "keypoints_box_mismatch": Kind(
        "an object's keypoints and box are in different places",
        "check which of them is right",
    ),
    "low_detection_cap": Kind(
        "an image has more objects than AP counts detections, so even a perfect model cannot reach AP 100",
        "set model.box_head.max_detections above that number; in training, leaving it out does too",
    ),
    "unsafe_flip": Kind(
        "the config asks for flips that may make labels wrong",
        "unless they keep the labels true, leave out augment.flip and augment.vertical_flip, or list the mirror "
        "images in augment.swap_classes and augment.swap_keypoints",
    ),
    "class_not_in_val": Kind(
        "a class has no validation objects, so AP does not show how well it is learnt",
        "label more images of it, so that both splits can have some",
    ),
    "class_not_in_train": Kind(
        "a class has validation objects but no training objects, so it will score 0",
        "add training images of it, or set data.drop_classes or data.rename_classes",
    ),
    "related_images_parted": Kind(
        "there are too few videos to hold out whole ones, so AP holds only for more footage of the same scenes",
        "for new scenes, add videos or give data.val; if the images are unrelated, set data.group_related=false",
    ),
    "names_not_utf8": Kind(
        "a file is not UTF-8, so detkit had to guess the encoding of its class names",
        "if the names look wrong, save the file as UTF-8",
    ),
    "exif_rotation": Kind(
        "an image is rotated upright, as its EXIF tag asks",
        "if it was labelled without that rotation, set model.input.exif=ignore",
    ),
    "deep_pixels": Kind(
        "a 16-bit or float image is nearly blank, or mostly clipped, between the black level and the white level",
        "if it is not meant to be, set model.input.white_level=per_image",
    ),
    "unread_bands": Kind(
        "an image has more bands than the colours that the model reads",
        "choose them, as in model.input.use_bands=[1,2,3], or train with model.input.channels set to their number",
    ),
    "no_anchor_fits": Kind(
        "many objects of a class are too small, too large or too thin for every anchor",
        "raise model.input.short_side and `max_side` for small ones, or set model.rpn.anchors.sizes and `ratios`",
    ),
    "class_not_in_source": Kind(
        "one of the merged datasets lacks a class, so training and scoring ignore that class in its images",
        "if its images show no such objects, set data.labelled_classes=all",
    ),
    "class_unused_in_source": Kind(
        "one of the merged datasets never uses a class that it lists, perhaps by chance, so it is background there",
        "if its images do show such objects, set data.labelled_classes=used",
    ),
    "federated_labels": Kind(
        "as in LVIS, each image is labelled for only some classes, so training and scoring ignore the others in it",
        "to treat every image as fully labelled, set data.labelled_classes=all",
    ),
    "model_labelled": Kind(
        "some labels or masks are model-labelled, so AP on them shows only the agreement with that model",
        "for a true score, have a person draw or correct the validation labels",
    ),
    "unnamed_classes": Kind(
        "the classes have no names, so they are called by their number, or `object`",
        "name them with data.names=FILE (for YOLO and masks), data.rename_classes or data.default_class",
    ),
    "image_without_labels": Kind(
        "a few images have no label file, which in YOLO's format means that they are background",
        "if they show objects, label them, or set data.images_without_labels=skip",
    ),
    "unused_labels": Kind(
        "some files look like labels, but are not used",
        "if they should be used, give them with --data or data.val",
    ),
    "unused_split_list": Kind(
        "a list of validation images is not used",
        "if it should be used, give the list, or the labels of its images, as data.val",
    ),
    "unread_folder": Kind(
        "a folder or a link cannot be read, so any labels in it are not used",
        "make it readable, or give that folder with --data",
    ),
    "stated_split_missing": Kind(
        "a split in the dataset's data.yaml or obj.data has no labels, so it is left out",
        "restore its labels, or correct its path",
    ),
    "listed_but_missing": Kind(
        "a split's list names an image that is missing or has no labels",
        "restore it, or remove that line",
    ),
    "class_names_differ": Kind(
        "two files give different class names",
        "if the wrong one is used, choose the other with data.names=FILE",
    ),
    "image_left_out": Kind(
        "an image is not mentioned in any label file, so it is left out",
        "if it was labelled, restore its labels",
    ),
    "not_in_a_split": Kind(
        "a label file belongs to no split, so it is left out",
        "add it to a split's list or folder",
    ),
    "background_as_object": Kind(
        "a value lines a mask's border, as a background does, but is read as an object",
        "if it is no object, paint it as background in that mask, or set data.mask_background",
    ),
    "one_id_many_blobs": Kind(
        "the masks have a value for each object, but one value's blobs lie far apart, and become one object",
        "give each object its own value; if the values are classes, set data.mask_values=classes",
    ),
}
