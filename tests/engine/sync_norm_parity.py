"""Run as two ranks, with one image and with three, against BatchNorm on all four."""

import copy

import torch
from timm.layers import BatchNormAct2d

from detkit.distributed.launch import join_world
from detkit.distributed.sync_norm import synchronise_norms
from detkit.weights.fit import without_counters

with join_world() as world:
    world.use(torch.device("cpu"))
    torch.manual_seed(0)
    images, gradient = (5 + 3 * torch.randn(4, 6, 5, 7)).requires_grad_(), torch.randn(4, 6, 5, 7)
    for norm in (torch.nn.BatchNorm2d(6), BatchNormAct2d(6)):
        torch.nn.init.normal_(norm.weight)
        plain = torch.nn.Sequential(norm)
        synchronise_norms(ours := copy.deepcopy(plain), world)
        own = slice(1, 4) if world.rank else slice(1)
        expected, found = plain(images), ours(images[own])
        wanted = torch.autograd.grad(expected, [images, norm.weight], gradient)
        got = torch.autograd.grad(found, [images, ours[0].weight], gradient[own])
        torch.testing.assert_close((found, *map(world.sum_, got)), (expected[own], *wanted), atol=1e-4, rtol=1e-4)
        assert list(ours.state_dict()) == list(plain.state_dict())
        torch.testing.assert_close(without_counters(ours.state_dict()), without_counters(plain.state_dict()))
        torch.testing.assert_close(ours.eval()(images), plain.eval()(images))
