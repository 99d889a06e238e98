"""What the checks can find in a dataset: `code: (what was found, the fix or what was done about it)`.

The codes are stable, and docs/errors.md lists them.
"""

# Meaning is lost or ambiguous.
ERRORS = {
    "no_dataset": ("no dataset is found", "give an annotation file, or a folder with labels and images"),
    "unreadable_file": ("an annotation file cannot be read", "copy or export it again"),
    "not_a_dataset": (
        "a file is not a COCO dataset",
        "give a JSON object with the lists `images`, `annotations` and `categories`, or a format from docs/data.md",
    ),
    "duplicate_category_id": ("different categories share an id", "give each category its own id"),
    "unknown_class_rule": ("the config names a class that the data does not have", "correct the name"),
    "ambiguous_class_attribute": (
        "it is not clear which attribute holds the class",
        "name it with data.class_attribute=NAME",
    ),
    "normalised_boxes": (
        "boxes are in fractions of the image, not in pixels",
        "if the whole file is, set data.coordinates=fractions; if they are just tiny, data.coordinates=pixels",
    ),
    "box_convention": (
        "the boxes are not [x, y, width, height]",
        "set data.box_format as shown; or, if they are after all, data.box_format=xywh",
    ),
    "no_objects": (
        "a split has no objects",
        "export it again with its labels, and check data.drop_classes and data.keep_classes",
    ),
    "all_crowd": (
        "every object is a crowd region, which is ignored, so there is nothing to learn or score",
        "set data.crowds=learn if they are ordinary objects; some tools mark every painted mask as a crowd",
    ),
    "mostly_bad": (
        "more records are bad than good, so the fault is the dataset's and not theirs",
        "mend the cause of the dropped records",
    ),
}
# Errors in single images or objects, which `data.drop_bad_records` leaves out.
BAD_RECORDS = {
    "unreadable_label_file": ("an image's label file cannot be read", "correct it, or export it again"),
    "bad_entry": ("an entry lacks a field or has a wrong value", "correct the entry"),
    "bad_target": ("an item of a Dataset is not fit to train on", "correct what its __getitem__ returns"),
    "duplicate_image_id": (
        "different images share an id, so their objects cannot be told apart",
        "give each image its own id; to merge two exports, list both in data.train",
    ),
    "unknown_image": ("an object's image is not among the images", "list the image"),
    "no_class": (
        "an object has no class, or the file lists none",
        "name one class for them with data.default_class=NAME, or each id with data.rename_classes.ID=NAME",
    ),
    "unknown_category": (
        "an object's category is not among the categories",
        "list it, or settle it by id with data.drop_classes=[ID] or data.rename_classes.ID=NAME",
    ),
    "bad_box": (
        "a box is not four finite numbers with a positive size",
        "correct it; COCO's are [x, y, width, height]",
    ),
    "bad_keypoints": (
        "an object's keypoints cannot be read",
        "give x, y and a visibility of 0, 1 or 2 for each keypoint that its category lists",
    ),
    "bad_mask": ("a mask cannot be read", "export it again, as polygons or as RLE of the image's size"),
    "box_outside_image": (
        "a box lies wholly outside its image",
        "correct it; if there are many, the images were resized or cropped after labelling",
    ),
    "missing_image": ("an image is not on disk", "put it there, or name the folder with data.images (--images)"),
    "ambiguous_image": (
        "different file names lead to the same image on disk",
        "restore the images' folders, and name their root with data.images (--images)",
    ),
    "unreadable_image": ("an image cannot be decoded", "replace the file"),
    "image_size_differs": (
        "an image's size is not the listed one, so its labels do not fit",
        "use the image as it was labelled, or rescale its labels and its listed size",
    ),
    "image_too_large": ("an image has too many pixels", "cut it into tiles"),
    "too_many_objects": ("an image has too many objects", "cut it into tiles"),
}
# One reading is clearly right, and detkit took it, in memory.
REPAIRS = {
    "duplicate_annotation_id": ("annotations share an id", "they are told apart by their position"),
    "duplicate_image": ("an image is listed more than once", "its entries are merged"),
    "duplicate_object": ("an object is listed twice", "it is trained on once"),
    "empty_box": ("a box has no area", "the object is left out of training"),
    "box_overhang": ("a box runs past the edge of its image", "it is clipped for training"),
    "degenerate_polygon": ("a polygon has under three points, or no area", "that part of the mask is dropped"),
    "ignore_flag": ("an object is marked `ignore`", "it is a crowd region in training and in scoring"),
    "not_an_object": ("a shape is a point, a line or marked as no object", "it is left out"),
}
# Legal, but likely to hurt.
WARNINGS = {
    "shared_class_name": ("categories share a name, and are trained as one class", "rename them if they differ"),
    "unused_class": ("a category has no objects, so the model gets no output for it", "nothing, if it is unused"),
    "missing_masks": ("some objects have no mask, and only teach the boxes", "draw their masks"),
    "mask_box_mismatch": ("a mask does not lie where its box does", "check which of them is right"),
    "unusable_keypoints": ("an object's keypoints cannot be read, and are left out", "nothing, unless you need them"),
    "keypoints_box_mismatch": ("an object's keypoints do not lie where its box does", "check which of them is right"),
    "unpaired_keypoints": (
        "keypoints have no known partner, so a flip leaves a left one labelled left",
        "nothing, if they have no sides; otherwise pair them in augment.swap_keypoints, or set augment.flip=0",
    ),
    "many_crowds": ("most objects are crowd regions, which are ignored", "set data.crowds=learn if they are not"),
    "crowded_image": (
        "an image has more objects than the detections that are kept and scored, so AP cannot reach 100",
        "raise model.box_head.max_detections, or cut such images into tiles",
    ),
    "left_right_classes": (
        "classes differ by left and right, which flipping swaps",
        "pair them in augment.swap_classes, or set augment.flip=0",
    ),
    "class_not_in_val": (
        "a class has no validation objects, so its mistakes do not lower AP",
        "move some of its images to the validation split",
    ),
    "class_not_in_train": (
        "a validation class has no training objects, and will score 0",
        "add training images, or set data.drop_classes or data.rename_classes",
    ),
    "image_listed_twice": (
        "an image is listed under two ids, and each copy shows the other's objects as background",
        "list it once, with all its objects",
    ),
    "image_in_two_splits": ("a training image is also held out, which flatters AP", "remove it from one split"),
    "exif_rotation": (
        "an image is turned upright by its EXIF tag",
        "nothing, if it was labelled upright; otherwise set model.input.exif=ignore",
    ),
    "deep_pixels": (
        "an image with 16-bit or float pixels does not fit the range that is scaled to 0..255",
        "set model.input.white_level to the value that means white",
    ),
    "unread_bands": (
        "a TIFF has more bands than are read",
        "to use them all, set model.input.channels to their number",
    ),
    "no_anchor_fits": (
        "many objects of a class are too small, large or thin for every anchor",
        "raise model.input.short_side and max_side for small ones, or set model.rpn.anchors.sizes and ratios",
    ),
    "class_not_in_source": (
        "a merged dataset lacks a class, so any such objects in its images are trained as background",
        "nothing, if it shows none; otherwise label them, or use data.keep_classes",
    ),
    "federated_labels": (
        "as in LVIS, each image is labelled for only some classes; the others are trained and scored as background",
        "expect a lower AP than LVIS's own metric gives",
    ),
    "unnamed_classes": (
        "the classes have no names, and are called by number or `object`",
        "name them with data.rename_classes or data.default_class",
    ),
    "image_without_labels": (
        "an image has no label file, and is trained as background",
        "nothing, if it shows no objects",
    ),
    "not_in_a_split": ("a label file belongs to no split, and is left out", "add it to a split's list or folder"),
    "one_id_many_blobs": (
        "a mask has one value for separate blobs, which become one object",
        "give each object its own value",
    ),
}
