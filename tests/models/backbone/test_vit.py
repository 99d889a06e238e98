import copy

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

import detkit
from detkit.config.features import ResNetConfig, ViTConfig
from detkit.config.model import ModelConfig
from detkit.config.train import OptimizerConfig, TrainConfig
from detkit.engine.train_step import StepSettings, TrainStep
from detkit.models.backbone.build import build_backbone
from detkit.models.detector import Detector
from detkit.models.gradient_checkpointing import CheckpointedBlock
from detkit.ops.cpu.attention import QUERIES_AT_ONCE, attention_by_head
from detkit.ops.dispatch import Ops
from detkit.structures.category import Category
from detkit.weights.backbone import load_backbone
from detkit.weights.sources import locate
from tests.helpers import random_batch, tiny_model

DINOV2 = "vit_small_patch14_dinov2"


def vit_model(name="test_vit2", weights="null", frozen_stages=0, *overrides):
    keys = f"type: vit, name: {name}, weights: {weights}, frozen_stages: {frozen_stages}"
    return tiny_model(f"model.backbone={{{keys}, norm: frozen_bn}}", *overrides)


def saved(state, folder):
    save_file({name: tensor.contiguous() for name, tensor in state.items()}, path := folder / "w.safetensors")
    return path


def seeded_classifier(name):
    """With every tensor random, so that none can be lost unnoticed."""
    torch.manual_seed(0)
    classifier = timm.create_model(name).eval()
    for parameter in classifier.parameters():
        parameter.data.normal_(0, 0.1)
    return classifier


def published(source):
    try:
        return locate(source)
    except detkit.DetkitError as error:
        pytest.skip(f"needs {source}: {error}")


# These have a class token; a register and a norm after pooling; and no such token at all.
@pytest.mark.parametrize("name", ["test_vit", "test_vit2", "test_vit3"])
def test_the_last_stage_is_timms_normed_output(name, tmp_path):
    classifier = seeded_classifier(name)
    backbone = vit_model(name, saved(classifier.state_dict(), tmp_path)).eval().backbone
    image = torch.randn(2, 3, 160, 160)
    tokens = classifier.fc_norm(classifier.forward_features(image))[:, classifier.num_prefix_tokens :]
    torch.testing.assert_close(backbone.stage_outputs(image)[-1].flatten(2).mT, tokens)
    assert [list(one.shape[2:]) for one in backbone(torch.randn(1, 3, 64, 96))] == [[16, 24], [8, 12], [4, 6], [2, 3]]


@pytest.mark.parametrize("stages, first_trained", [(1, 0), (2, 2), (4, 6), (5, 8)])
def test_frozen_stages_are_quarters_of_the_blocks_and_need_no_backward_pass(stages, first_trained, tmp_path):
    weights = saved(timm.create_model("test_vit2").state_dict(), tmp_path)
    backbone = vit_model("test_vit2", weights, stages).backbone
    trained = [any(one.requires_grad for one in block.parameters()) for block in backbone.vit.blocks]
    assert trained == [index >= first_trained for index in range(8)]
    assert not backbone.vit.pos_embed.requires_grad and all(one.requires_grad for one in backbone.adapter.parameters())

    in_graph = []
    for block in backbone.vit.blocks:
        block.register_forward_hook(lambda _, inputs, output: in_graph.append(output.requires_grad))
    backbone(torch.randn(1, 3, 64, 64))
    assert in_graph == trained


@pytest.mark.parametrize("stages", [0, 1, 3, 5])
@pytest.mark.parametrize("kind", ["vit", "resnet"])
def test_the_frozen_part_is_one_step_whose_output_can_be_kept(kind, stages):
    config = ViTConfig(name="test_vit", frozen_stages=stages)
    if kind == "resnet":
        config = ResNetConfig(depth=10, width=8, norm="gn", frozen_stages=stages)
    backbone, _ = build_backbone(config, 3)
    images = torch.randn(1, 3, 64, 64)
    kept = backbone.frozen_part(images)
    expected = backbone(images)

    # Only the frozen part reads the frozen parameters, so with its output kept they do not matter.
    frozen = [one for one in backbone.parameters() if not one.requires_grad]
    final_norm = set(backbone.vit.norm.parameters()) if kind == "vit" else set()
    for parameter in set(frozen) - final_norm:
        parameter.fill_(torch.nan)
    backbone.frozen_part = lambda _: copy.deepcopy(kept)
    torch.testing.assert_close(backbone(images), expected, atol=0, rtol=0)
    assert bool(frozen) == (stages > 0)


def test_the_resnet_beside_the_vit_is_timms_and_is_frozen_with_it(tmp_path):
    resnet = timm.create_model("resnet18").eval()
    with_cnn = f"model.backbone.cnn_weights={saved(resnet.state_dict(), tmp_path)}"
    (tmp_path / "vit").mkdir()
    weights = saved(timm.create_model("test_vit").state_dict(), tmp_path / "vit")
    backbone = vit_model("test_vit", weights, 5, with_cnn, "model.backbone.token_stride=24").backbone

    images = torch.randn(1, 3, 32, 160)
    expected = resnet.forward_intermediates(images, indices=[1, 2, 3], intermediates_only=True)
    torch.testing.assert_close(backbone.adapter.cnn(images), expected, atol=1e-4, rtol=1e-4)
    assert not any(parameter.requires_grad for parameter in backbone.adapter.cnn.parameters())
    assert backbone.stage_outputs(images)[0].shape[2:] == (1, 7)
    assert [list(one.shape[2:]) for one in backbone(images)] == [[8, 40], [4, 20], [2, 10], [1, 5]]
    with pytest.raises(detkit.DetkitError, match=r"(?s)is not a ResNet-18.*cnn_weights"):
        vit_model("test_vit", weights, 5, f"model.backbone.cnn_weights={weights}")


def test_attention_by_head_equals_pytorchs():
    inputs = torch.randn(3, 2, 3, QUERIES_AT_ONCE + 5, 8, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(attention_by_head(*inputs), F.scaled_dot_product_attention(*inputs))


def test_the_frozen_blocks_in_bfloat16_avoid_pytorchs_attention_and_stay_near_float32():
    backbone, _ = build_backbone(ViTConfig(name="test_vit", frozen_stages=5), 3)
    images = torch.randn(2, 3, 64, 96)
    with torch.autocast("cpu", torch.bfloat16), torch.profiler.profile() as profile:
        rounded = backbone.stage_outputs(images)
    assert not any("scaled_dot_product" in event.name for event in profile.events())
    torch.testing.assert_close(rounded, backbone.stage_outputs(images), atol=0.1, rtol=0, check_dtype=False)


def test_a_backbone_that_a_user_unfreezes_gets_gradients():
    for config in (ViTConfig(name="test_vit"), ResNetConfig(depth=10, width=8, norm="gn")):
        backbone, _ = build_backbone(config, 3)
        sum(one.sum() for one in backbone.requires_grad_()(torch.randn(1, 3, 64, 64))).backward()
        assert all(parameter.grad is not None for parameter in backbone.parameters())


def test_the_learning_rate_decays_with_depth_and_every_parameter_learns():
    model = vit_model("test_vit", "null", 0, "model.backbone.drop_path=0.1", "model.input.channels=gray")
    config = TrainConfig(optimizer=OptimizerConfig(backbone_factor=0.1, layer_decay=0.5), gradient_checkpointing=True)
    train_step = TrainStep(model, StepSettings(config))
    factors = {one: group.lr_factor for group, members in train_step.optimizer.groups.items() for one in members}
    vit = model.backbone.vit
    in_order = [vit.pos_embed, *(block.mlp.fc1.weight for block in vit.blocks), vit.norm.weight]
    assert [factors[one] for one in in_order] == [0.1 * 0.5**depth for depth in (6, 5, 4, 3, 2, 1, 0, 0)]
    assert {factors[one] for one in [*model.backbone.adapter.parameters(), *model.neck.parameters()]} == {1}

    assert not train_step([random_batch()], 1e-3)["skipped"]
    assert all(train_step.optimizer.state[one]["step"] == 1 for one in model.parameters())
    assert all(isinstance(block, CheckpointedBlock) for block in vit.blocks)


def test_what_is_no_plain_vit_or_does_not_fit_is_refused(tmp_path):
    for name in ("test_convnext", "test_vit_relpos", "deit_tiny_distilled_patch16_224"):
        with pytest.raises(detkit.DetkitError, match=f"{name} is not a plain ViT"):
            vit_model(name)
    state = timm.create_model("test_vit").state_dict()
    with pytest.raises(detkit.DetkitError, match=r"blocks\.3\.\S+ is missing"):
        vit_model("test_vit", saved({key: one for key, one in state.items() if "blocks.3" not in key}, tmp_path))
    with pytest.raises(detkit.DetkitError, match="does not fit"):
        vit_model("test_vit2", saved(state, tmp_path))
    with pytest.raises(detkit.DetkitError, match=r"set model\.backbone\.frozen_stages=0"):
        vit_model("test_vit", "null", 2)
    with pytest.raises(detkit.DetkitError, match="layer_decay has no effect"):
        tiny_model("train.optimizer.layer_decay=0.7")


def test_pretrained_weights_are_refused_if_the_norm_of_their_patch_embedding_would_be_skipped():
    config = ModelConfig(backbone=ViTConfig(name="aimv2_large_patch14_224", frozen_stages=0))
    with torch.device("meta"):
        model = Detector(config, [Category(1, "cat")], Ops())
    with pytest.raises(detkit.DetkitError, match=r"(?s)norm after its patch embedding.*backbone\.type=timm"):
        load_backbone(model, "never-opened.safetensors")


@pytest.mark.slow
def test_dinov2_under_transformers_names_loads_as_timms_own_copy():
    ours = vit_model(DINOV2, published("facebook/dinov2-small")).backbone.vit.state_dict()
    torch.testing.assert_close(ours, load_file(published(f"timm/{DINOV2}.lvd142m")), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name, repository",
    [
        (DINOV2, "facebook/dinov2-small"),
        ("vit_small_patch14_reg4_dinov2", "facebook/dinov2-with-registers-small"),
        ("vit_base_patch14_dinov2", "facebook/dinov2-base"),
    ],
)
def test_dinov2s_features_are_those_of_transformers(name, repository):
    transformers = pytest.importorskip("transformers")
    backbone = vit_model(name, published(repository)).eval().backbone
    theirs = transformers.AutoModel.from_pretrained(repository, use_kernels=False).eval()
    # With registers, Transformers antialiases the positions, so only their own size is comparable.
    rows, columns = (37, 37) if "reg4" in name else (12, 20)
    image = torch.randn(1, 3, 16 * rows, 16 * columns)
    with torch.no_grad():
        expected = theirs(F.interpolate(image, (14 * rows, 14 * columns), mode="bilinear")).last_hidden_state
        found = backbone.stage_outputs(image)[-1].flatten(2).mT
    torch.testing.assert_close(found, expected[:, -rows * columns :], atol=1e-3, rtol=0)
