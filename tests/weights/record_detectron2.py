"""Records what detectron2 itself detects with seeded weights, for test_detectron2.py.

Run it where detectron2 is installed: python -m tests.weights.record_detectron2 DETECTRON2/configs
"""

import copy
import gzip
import json
import sys
from pathlib import Path

import numpy as np
import torch
from pycocotools import mask as codec

from tests.weights.seeded import drawn_image, photographs, seed_weights

RECORD = Path(__file__).with_name("detectron2.json.gz")
STANDARD = "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml"
# name: (detectron2's config, its overrides)
MODELS = {
    "standard": (STANDARD, {}),
    "group_norm": ("Misc/mask_rcnn_R_50_FPN_3x_gn.yaml", {"MODEL.ROI_HEADS.NUM_CLASSES": 3}),
    "own_run": (
        "Misc/mask_rcnn_R_50_FPN_1x_cls_agnostic.yaml",
        {
            "MODEL.ROI_HEADS.NUM_CLASSES": 3,
            "MODEL.RESNETS.STRIDE_IN_1X1": False,
            "MODEL.RPN.CONV_DIMS": [-1, -1],
            "MODEL.ANCHOR_GENERATOR.SIZES": [[24, 60]],
            "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": [[0.25, 1.0]],
            "MODEL.PIXEL_STD": [1.1, 1.0, 0.9],
            "INPUT.FORMAT": "RGB",
            "INPUT.MIN_SIZE_TEST": 250,
            "INPUT.MAX_SIZE_TEST": 400,
        },
    ),
}


def record(folder, file, overrides):
    from detectron2.config import get_cfg
    from detectron2.engine import DefaultPredictor

    config = get_cfg()
    config.merge_from_file(str(folder / file))
    config.merge_from_list(["MODEL.DEVICE", "cpu", "MODEL.WEIGHTS", "", *sum(overrides.items(), ())])
    predictor = DefaultPredictor(config)
    model = seed_weights(predictor.model)
    images = {"drawn": drawn_image()} | ({} if overrides else {f"photo{i}": p for i, p in enumerate(photographs())})
    detections = {}
    for name, image in images.items():
        pixels = image[..., ::-1] if config.INPUT.FORMAT == "BGR" else image
        if "INPUT.MIN_SIZE_TEST" in overrides:  # the others get the image at its own size
            pixels = predictor.aug.get_transform(pixels).apply_image(pixels)
        inputs = [{"image": torch.from_numpy(pixels.copy()).permute(2, 0, 1)}]
        detections[name] = as_lists(model.inference(inputs, do_postprocess=False)[0], image.shape[:2])
    return {
        "shapes": {name: list(tensor.shape) for name, tensor in model.state_dict().items()},
        "cell_anchors": [cell.tolist() for cell in model.proposal_generator.anchor_generator.cell_anchors],
        "detections": detections,
    }


def as_lists(raw, size):
    """A probability within rounding of one half can fall either way, so each mask is cut just above and below."""
    from detectron2.modeling.postprocessing import detector_postprocess

    cuts = {
        name: detector_postprocess(copy.deepcopy(raw), *size, at) for name, at in (("inner", 0.501), ("outer", 0.499))
    }
    return {
        "boxes": cuts["inner"].pred_boxes.tensor.double().round(decimals=4).tolist(),
        "scores": cuts["inner"].scores.double().round(decimals=6).tolist(),
        "labels": cuts["inner"].pred_classes.tolist(),
        **{name: [run_lengths(mask) for mask in cut.pred_masks] for name, cut in cuts.items()},
    }


def run_lengths(mask):
    return codec.encode(np.asfortranarray(mask.numpy(), np.uint8))["counts"].decode()


if __name__ == "__main__":
    with torch.no_grad():
        records = {name: record(Path(sys.argv[1]), *model) for name, model in MODELS.items()}
    RECORD.write_bytes(gzip.compress(json.dumps(records).encode(), mtime=0))
