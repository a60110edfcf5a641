"""Hand-written backwards give right higher derivatives, or refuse them."""

import pytest
import torch
from torch.testing import assert_close

from shardwise.layers import Attention, RMSNorm, Rotary, cross_entropy, linear_cross_entropy


def noise(*shape):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, dtype=torch.float64, generator=generator).requires_grad_()


def turn(x, **options):
    return Rotary(6, rotary_dim=4, **options)(x, x, torch.arange(3)[None])[0]


@pytest.mark.parametrize(
    "layer",
    [RMSNorm(6, eps=0.1, dtype=torch.float64), turn, lambda x: turn(x, interleaved=True)],
)
def test_two_derivatives_equal_finite_differences_and_torch_func_agrees(layer):
    x = noise(1, 2, 3, 6).detach().transpose(1, 2).requires_grad_()
    assert torch.autograd.gradcheck(layer, x)
    assert torch.autograd.gradgradcheck(layer, x)
    (expected,) = torch.autograd.grad(layer(x).sin().sum(), x)
    assert_close(torch.func.grad(lambda x: layer(x).sin().sum())(x), expected)


def test_a_norm_gives_gradients_by_sample():
    norm, x = RMSNorm(6, dtype=torch.float64), noise(4, 6)
    (expected,) = torch.autograd.grad(norm(x).sin().sum(), x)
    assert_close(torch.func.vmap(torch.func.grad(lambda x: norm(x).sin().sum()))(x), expected)


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, targets: cross_entropy(x, targets),
        lambda x, targets: linear_cross_entropy(x, noise(5, 4), targets),
        lambda x, targets: linear_cross_entropy(x, noise(5, 4), targets, reduction="none"),
        lambda x, targets: Attention(4, 2, soft_cap=1.0, dtype=torch.float64)(x),
    ],
)
def test_the_others_refuse_a_second_derivative(loss):
    x = noise(1, 3, 4)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss(x, torch.tensor([[0, 1, 2]])).sum(), x, create_graph=True)
