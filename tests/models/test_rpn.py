import pytest
import torch

from detkit.config.heads import ProposalConfig, RpnConfig
from detkit.models.rpn import RpnHead, ScoredAnchors, select_proposals
from detkit.ops.dispatch import Ops
from detkit.structures.pyramid import Pyramid
from tests.helpers import liven, random_batch, tiny_model


@pytest.mark.parametrize(("convs", "norm"), [(1, "none"), (2, "none"), (3, "frozen_bn")])
def test_sparse_head_equals_dense_at_every_anchor_borders_included(convs, norm):
    torch.manual_seed(0)
    head = RpnHead(RpnConfig(convs=convs, norm=norm), 6, 3).double()
    head.load_state_dict({name: torch.rand_like(tensor) for name, tensor in head.state_dict().items()})
    maps = [torch.randn(2, 6, h, w, dtype=torch.float64, requires_grad=True) for h, w in [(5, 7), (3, 4), (1, 2)]]
    dense = head(maps)
    sparse = head.at(Pyramid.of(maps, [1, 1, 1]), torch.arange(dense.shape[1]).expand(2, -1))
    torch.testing.assert_close(sparse, dense)
    inputs, weights = [*maps, *head.parameters()], torch.randn_like(dense)
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, weights) for output in (sparse, dense)))


@pytest.mark.parametrize("norm", ["none", "gn", "bn"])
def test_sparse_backward_gives_the_dense_losses_and_gradients(norm):
    results = []
    for sparse in ("true", "false"):
        model = liven(tiny_model(f"model.rpn.sparse_backward={sparse}", f"model.rpn.norm={norm}", "model.rpn.convs=2"))
        losses = model(random_batch())
        sum(losses.values()).backward()
        results.append((losses, {name: parameter.grad for name, parameter in model.named_parameters()}))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)


def test_a_diverged_rpn_proposes_nothing_that_is_not_finite():
    anchors = torch.tensor([[0.0, 0, 10, 10], [20, 20, 30, 30], [40, 40, 50, 50], [5, 30, 15, 40]])
    outputs = torch.zeros(1, 4, 5)
    outputs[0, 0, 0] = outputs[0, 1, 2] = torch.nan
    outputs[0, 2, 1] = torch.inf
    proposals = select_proposals(
        ScoredAnchors(outputs, anchors, [3, 1], torch.tensor([[64, 64]])), ProposalConfig(), 0.7, Ops()
    )
    assert proposals.boxes[proposals.valid].tolist() == [[5, 30, 15, 40]]
    assert proposals.boxes.isfinite().all()
