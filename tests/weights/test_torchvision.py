"""Imported torchvision weights detect what torchvision does."""

import re

import numpy as np
import pytest
import torch
from torchvision.models import detection
from torchvision.models._meta import _COCO_CATEGORIES, _COCO_PERSON_KEYPOINT_NAMES
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNPredictor
from torchvision.models.detection.transform import GeneralizedRCNNTransform

import detkit
from detkit.config.model import InputConfig
from detkit.data.transforms.geometry import resize
from detkit.structures.instances import Instances, Sample
from detkit.weights.build import open_weights
from detkit.weights.sources import PUBLISHED, TORCHVISION_HOME
from scripts.peers.plain import never_resize
from tests.helpers import match_as_sets, needs_shared
from tests.weights.seeded import as_it_is, drawn_image, photographs, published, seed_weights

NAMES = [name.removeprefix("torchvision/") for name in PUBLISHED]
CONTAINING_ALL = [name for name in NAMES if "faster" not in name]  # the mask models contain the others


def own_model():
    """A ResNet-18 whose heads were replaced, as in torchvision's fine-tuning tutorial."""
    model = detection.MaskRCNN(resnet_fpn_backbone(backbone_name="resnet18", weights=None), 91)
    model.roi_heads.box_predictor = FastRCNNPredictor(1024, 4)
    model.roi_heads.mask_predictor = MaskRCNNPredictor(256, 48, 4)
    for name, buffer in seed_weights(model).named_buffers():
        buffer *= 0.3 if name.endswith("bn2.weight") else 1  # or the residual sums would saturate every score
    return model


def assert_same_detections(model, path, image):
    never_resize(model)
    with torch.no_grad():
        (theirs,) = model([torch.from_numpy(image).permute(2, 0, 1) / 255])
    predictor = detkit.load(path, as_it_is(image))
    ours = predictor(image)
    assert len(ours.boxes) >= 50 and (ours.masks is not None) == ("masks" in theirs)
    ids = np.array([category.id for category in predictor.model.classes])[ours.labels]
    partner = match_as_sets((ours.boxes, ours.scores, ids), (theirs["boxes"], theirs["scores"], theirs["labels"]))
    if "keypoints" in theirs:
        assert predictor.classes == ["person"] and predictor.keypoints == _COCO_PERSON_KEYPOINT_NAMES
        apart = np.abs(ours.keypoints - theirs["keypoints"][partner].numpy())[..., :2].max(2)
        assert (apart < 0.02).mean() > 0.995  # rounding can tip the balance between two pixels
    if ours.masks:
        masks, probabilities = (
            np.stack([m.to_array(ours.size) for m in ours.masks]),
            theirs["masks"][partner, 0].numpy(),
        )
        assert masks.any() and not masks.all()
        assert ((masks == (probabilities >= 0.5)) | (abs(probabilities - 0.5) < 1e-3)).all()


def imported(model, folder, **options):
    torch.save(model.state_dict(), folder / "model.pth")
    return detkit.import_weights(folder / "model.pth", folder / "model.safetensors", **options)


def marks_of(name):
    if name == "maskrcnn_resnet50_fpn":
        return []
    return [pytest.mark.slow] if name in CONTAINING_ALL else [pytest.mark.slow, pytest.mark.exhaustive]


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks_of(name)) for name in NAMES])
def test_each_published_model(name, tmp_path):
    model = published(name)
    assert_same_detections(model, imported(model, tmp_path), drawn_image())


@pytest.mark.slow
@needs_shared
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CONTAINING_ALL)
def test_each_published_model_on_photographs_at_full_size(name, tmp_path):
    model = published(name)
    path = imported(model, tmp_path)
    for photo in photographs(1):
        assert_same_detections(model, path, resize(Sample("", photo, Instances.of()), InputConfig()).image.copy())


@pytest.mark.slow
def test_a_model_trained_with_live_batch_norm_keeps_its_epsilon(tmp_path):
    model = seed_weights(detection.fasterrcnn_resnet50_fpn(weights_backbone=None, num_classes=3))
    path = imported(model, tmp_path)
    assert detkit.load(path).model.config.backbone.norm_eps == 1e-5
    assert_same_detections(model, path, drawn_image())


def test_a_users_own_heads_and_class_names(tmp_path):
    model = own_model()
    path = imported(model, tmp_path, classes=["__background__", "cat", "dog", "no"])
    assert detkit.load(path).classes == ["cat", "dog", "no"]
    assert_same_detections(model, path, drawn_image())


def test_key_names_from_before_0_13(tmp_path):
    model, old = own_model(), {}
    for name, tensor in model.state_dict().items():
        name = re.sub(r"(_blocks\.\d)\.0\.", r"\1.", name).replace("rpn.head.conv.0.0.", "rpn.head.conv.")
        old[re.sub(r"mask_head\.(\d)\.0\.", lambda m: f"mask_head.mask_fcn{int(m[1]) + 1}.", name)] = tensor
    assert len(old.keys() - model.state_dict().keys()) == 26
    model.load_state_dict(old)  # torchvision takes them too
    torch.save(old, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    tensors = (open_weights(str(path)).tensors for path in (tmp_path / "old.pth", imported(model, tmp_path)))
    torch.testing.assert_close(*tensors, atol=0, rtol=0)


def test_the_addresses_and_class_names_are_torchvisions(tmp_path):
    for name, file in PUBLISHED.items():
        weights = detection.__dict__[re.sub("fpn(_v2)?", lambda m: m[0].upper(), camel_case(name)) + "_Weights"]
        assert f"{TORCHVISION_HOME}/{file}" == weights.COCO_V1.url
    model = seed_weights(detection.FasterRCNN(resnet_fpn_backbone(backbone_name="resnet18", weights=None), 91))
    expected = [(id, f"unused_{id}" if name == "N/A" else name) for id, name in enumerate(_COCO_CATEGORIES)]
    assert list(open_weights(str(imported(model, tmp_path))).classes) == expected[1:]


def camel_case(name):
    return name.removeprefix("torchvision/").capitalize().replace("rcnn_resnet", "RCNN_ResNet")


@pytest.mark.parametrize("size", [(480, 640), (385, 640), (1500, 1000), (333, 1201)])
def test_the_weights_bring_torchvisions_resizing(size, tmp_path_factory):
    config = InputConfig(resize="torchvision")
    image = drawn_image(size)
    ours = resize(Sample("", image, Instances.of()), config).image
    transform = GeneralizedRCNNTransform(800, 1333, [0] * 3, [1] * 3).eval()
    theirs = transform.resize(torch.from_numpy(image).permute(2, 0, 1).float())[0].permute(1, 2, 0).numpy()
    assert ours.shape == theirs.shape and abs(ours - theirs).max() < 1  # detkit rounds to whole levels
