"""The few types that every layer shares, in the order in which the data meets them.

instances.py   `Sample` and `Instances`: one image and its objects, as numpy arrays
fields.py      how boxes, masks, keypoints and other per-object fields follow a transform
masks.py       `Polygons`, `Rle` and `Bitmap`: one object's mask
batch.py       `Batch` and its `Targets` go into the model, and `Detections` come out, as tensors
pyramid.py     `Pyramid`: the FPN's feature maps
boxes.py       arithmetic on box tensors

Boxes are float32 `x0 y0 x1 y1` in continuous pixels, with no "+1". Sizes are (height, width).
Labels are `0..K-1`, positions in the model's class names.
"""
