import pytest
import timm

from detkit.config.features import backbone_type
from detkit.config.resolver import ConfigResolver, load_config
from detkit.config.source import ConfigSource
from detkit.errors import ConfigError

CONVNEXT = "mask_rcnn_convnext_tiny"


def backbone(config, keys):
    return load_config(config, [f"model.backbone={{{keys}}}"]).model.backbone


def test_a_name_alone_means_vit_for_timms_plain_vits_only():
    # AIMv2 has a norm in its patch embedding, which the ViT backbone does not run.
    plain = timm.list_models(module=["vision_transformer", "deit"], exclude_filters=["*distilled*", "aimv2*"])
    assert {name for name in timm.list_models() if backbone_type({"name": name}) == "vit"} == set(plain)
    assert backbone(CONVNEXT, "name: vit_small_patch14_dinov2.lvd142m").type == "vit"
    assert backbone(CONVNEXT, "type: timm, name: test_vit").type == "timm"


def test_repeating_the_name_of_trained_weights_keeps_their_type():
    trained = ConfigSource({"model": {"backbone": {"type": "timm", "name": "test_vit", "norm": "bn"}}})
    config = ConfigResolver.of(None, ["model.backbone.name=test_vit"]).with_weights(trained).resolve()
    assert (config.model.backbone.type, config.model.backbone.norm) == ("timm", "bn")


@pytest.mark.parametrize(
    ("config", "keys", "expected"),
    [
        ("quickstart", "name: test_vit", {"type": "vit", "name": "test_vit", "weights": "timm/test_vit"}),
        ("quickstart", "type: vit, name: a, weights: null, norm: frozen_bn", {"type": "vit", "name": "a"}),
        (CONVNEXT, "type: resnet, norm: gn", {"norm": "gn"}),
        (CONVNEXT, "type: resnet, norm: gn, name: null, drop_path: 0", {"norm": "gn"}),
        (CONVNEXT, "type: my.Net", {"type": "my.Net"}),
    ],
)
def test_another_kind_inherits_only_the_keys_that_it_has(config, keys, expected):
    found = backbone(config, keys)
    stated = found.model_dump(exclude_defaults=True) | ({"type": found.type} if found.type != "resnet" else {})
    assert stated == expected | {"frozen_stages": 0}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("name: test_vit, depth: 18", r"(?s)depth has no effect on a vit.*the override.*for the type resnet"),
        ("name: test_vit, norm: bn", "norm has no effect on a vit"),
        ("drop_path: 0.1", "for the type timm or vit"),
        ("type: vit", "needs a name"),
        ("name: convnext_tiny", "cannot use gn"),
        ("type: resnt, depth: 18", "did you mean 'resnet'"),
        ("dept: 18", r"(?s)unknown key model\.backbone\.dept.*'depth'"),
        ("width: wide", r"model\.backbone\.width cannot be 'wide'"),
    ],
)
def test_a_key_that_does_not_suit_the_kind_is_refused(keys, message):
    with pytest.raises(ConfigError, match=message):
        backbone("quickstart", keys)
