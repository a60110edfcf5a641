"""Small inputs with known results, each after a way in which MoE layers go wrong."""

import pytest
import torch

from shardwise.moe import MoE
from shardwise.state import Grid, Layout
from shardwise.testing import assert_same_as_one_process


def test_padding_is_not_counted_in_the_balance_loss():
    moe = MoE(2, 3, num_experts=2, top_k=1)
    with torch.no_grad():
        moe.router.weight.copy_(torch.eye(2))
    x = torch.tensor([[[0.9, 0.1], [0.1, 0.9], *[[0.9, 0.1]] * 6]]).log()
    y, routing = moe(x, torch.tensor([[1, 1, 0, 0, 0, 0, 0, 0]]))
    assert routing.balance.mean.item() == pytest.approx(1.0)
    assert routing.counts.tolist() == [1, 1]
    assert not y[0, 2:].any()


@pytest.mark.parametrize("rows", [1, 3])
def test_ranks_with_unequal_or_no_tokens_equal_one_process(rows):
    def loss(moe, x):
        y, routing = moe(x)
        return y.square().sum() + routing.balance.sum

    x = torch.linspace(-9, 9, rows * 5 * 4).view(rows, 5, 4).sin()
    assert_same_as_one_process(lambda grid: MoE(4, 3, 4, grid=grid), loss, x, "dp=2,ep=2")


def test_a_bad_ep_is_refused_with_one_that_uses_the_same_ranks():
    with pytest.raises(ValueError, match="ep=4 does not divide num_experts=6; ep=2,etp=2 uses"):
        MoE(4, 4, 6, grid=Grid.preview(Layout(dp=4, ep=4)))
