"""Every public function, with wrong types and with the unusual ones that are right."""

import inspect
import random

import numpy as np
import pytest
import torch

import detkit
from detkit.inference.backend import TorchBackend
from detkit.inference.predictor import Predictor
from tests.helpers import random_lists, tiny_model, write_dataset

FUNCTIONS = {
    name: getattr(module, name)
    for module in (detkit, detkit.ops)
    for name in module.__all__
    if inspect.isfunction(getattr(module, name))
}
ALWAYS_WRONG = [object(), b"path", 2j, {"key": 1}, len, [None], [object()], {2.5}, np.zeros(2, complex).tolist()]
# Values that are right for the arguments beside them, and wrong for all others.
SOMETIMES_WRONG = [
    (
        None,
        "started_at config data out images val classes checkpoint detections report threshold "
        "labels_only resume aligned device split save input_size half int8 add_masks",
    ),
    ("a=1", "config data out path source checkpoint detections report images classes device split save to folder"),
    (
        3,
        "started_at threshold num_classes seed output_size spatial_scale sampling_ratio labels_only resume aligned "
        "batch half int8 add_masks",
    ),
    (0.5, "started_at threshold spatial_scale"),
    ([0.5, 0.5], ""),
    (np.zeros((2, 2)), "images"),
    (torch.zeros(()), "started_at threshold spatial_scale"),
]


class Place:
    """An os.PathLike whose `str` is not its path."""

    def __init__(self, path):
        self.path = path

    def __fspath__(self):
        return str(self.path)


def valid_arguments(name, shapes, tmp_path):
    images, targets = random_lists()
    weights = tmp_path / "best.safetensors"  # no call gets as far as to open it
    return {
        "audit": {"checkpoint": weights, "data": shapes, "out": tmp_path / "out"},
        "compare": {"runs": [weights, weights]},
        "build_model": {"config": "quickstart", "classes": ["a"]},
        "check": {"path": shapes},
        "convert": {"path": shapes, "out": tmp_path / "out"},
        "draw_shapes": {"folder": tmp_path / "out"},
        "evaluate": {"checkpoint": weights, "data": shapes},
        "export": {"checkpoint": weights, "out": tmp_path / "a.onnx"},
        "import_weights": {"source": weights, "out": tmp_path / "a.safetensors"},
        "load": {"path": weights},
        "make_batch": {"images": images, "targets": targets, "num_classes": 4, "seed": 0},
        "save": {"model": tiny_model(), "path": weights},
        "train": {"config": "quickstart", "data": shapes, "out": tmp_path / "out"},
        "validate_targets": {"images": images, "targets": targets, "num_classes": 4},
        "roi_align": {"input": torch.ones(1, 2, 8, 8), "rois": torch.ones(1, 5) * 0, "output_size": 2}
        | {"spatial_scale": 1},
    }[name]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_wrong_type_is_named_before_any_work(name, shapes, tmp_path):
    draw = random.Random(0)
    function = FUNCTIONS[name]
    valid = valid_arguments(name, shapes, tmp_path)
    for argument in inspect.signature(function).parameters:
        wrong = [value for value, suits in SOMETIMES_WRONG if argument not in suits.split()]
        if name == "draw_shapes" and argument in ("train", "val"):  # numbers of images, unlike `train`'s `val`
            wrong.remove(3)
        mixed = [draw.choices(ALWAYS_WRONG[:5], k=3) for _ in range(3)]
        for value in [*ALWAYS_WRONG, *wrong, *mixed]:
            with pytest.raises(detkit.DetkitError, match=rf"\b{argument}\b") as raised:
                function(**valid | {argument: value})
            assert raised.value.fix, (argument, value)
    assert not list(tmp_path.iterdir())


def test_the_message_says_what_was_given_and_what_is_wanted():
    with pytest.raises(detkit.DetkitError) as raised:
        detkit.load("best.safetensors", "device=cpu")
    assert str(raised.value).splitlines() == [
        "`overrides` is 'device=cpu', of type str",
        "  where: the call of load",
        "  fix: give a list (each item a string)",
    ]
    with pytest.raises(detkit.DetkitError, match="`overrides` is of type list, with items of type str, int"):
        detkit.load("best.safetensors", ["device=cpu", 3])


def test_a_loader_is_told_from_its_dataset():
    loader = torch.utils.data.DataLoader(list(zip(*random_lists(), strict=True)))
    with pytest.raises(detkit.DetkitError, match=r"(?s)`data` is of type DataLoader.*not its loader"):
        detkit.train("quickstart", loader)


def test_a_misplaced_dataset_or_setting_is_shown_its_place():
    dataset = list(zip(*random_lists(), strict=True))
    with pytest.raises(detkit.DetkitError, match=r"(?s)`config` is of type list.*as data="):
        detkit.train(dataset)
    with pytest.raises(TypeError, match=r"train\(config, data.*'max_steps'.*overrides=\["):
        detkit.train("quickstart", dataset, max_steps=2)


def test_classes_are_not_put_into_a_chance_order():
    with pytest.raises(detkit.DetkitError, match="classes is"):
        detkit.build_model("quickstart", {"cat", "dog"})


def test_any_path_and_any_iterable_serve(tmp_path):
    folder = write_dataset(tmp_path)
    override = "data.drop_classes=[dog]"
    expected = detkit.check(str(folder), overrides=[override])
    assert expected["classes"] == {"cat": 2}

    for overrides in [(override,), {override}, iter([override]), np.array([override])]:
        assert detkit.check(Place(folder), labels_only=np.False_, overrides=overrides) == expected
    for path in [[folder], (Place(folder),)]:
        assert detkit.check(path, labels_only=0, overrides=[override]) == expected
    assert detkit.check(None, overrides=[override, f"data.train={folder}"]) == expected


def test_numpy_numbers_and_stacked_images_serve():
    images, targets = random_lists([(96, 128)] * 2)
    expected = detkit.make_batch(images, targets, 4, 7)
    batch = detkit.make_batch(torch.stack(images), tuple(targets), np.int64(4), np.int32(7))
    assert torch.equal(batch.images, expected.images) and batch.seed == 7

    features = torch.arange(128.0).view(1, 2, 8, 8)
    boxes = torch.tensor([[1.0, 2, 9, 12]])
    pooled = detkit.ops.roi_align(features, (boxes,), (np.int64(2), 3), np.float32(0.5), np.int8(2), np.True_)
    assert torch.equal(pooled, detkit.ops.roi_align(features, [boxes], [2, 3], 0.5, 2, True))


def test_the_predictor_names_its_arguments_too(shapes):
    predictor = Predictor(TorchBackend(tiny_model().eval()), 0.5)
    image = shapes / "images/val_0001.png"
    assert predictor(Place(image), np.float32(0.9)).size == (128, 160)

    for value in [*ALWAYS_WRONG, None, 3, [0.5], np.zeros(()), torch.zeros(())]:
        with pytest.raises(detkit.DetkitError, match="the image is"):
            predictor(value)
    for value in [*ALWAYS_WRONG, "0.5", 3, [0.5]]:
        with pytest.raises(detkit.DetkitError, match="the threshold is"):
            predictor(image, value)
