"""Check a tensor-parallel layer of your own against one process, from pytest.

Run it with `pytest -s docs/examples/test_my_layer.py`. The tests start their own ranks.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shardwise import state
from shardwise.state import collectives
from shardwise.testing import assert_same_as_one_process


class SquaredReluMLP(nn.Module):
    def __init__(self, grid, d_model=6, d_ff=11):
        super().__init__()
        self.grid = grid
        state.add_parameter(self, "up", (d_ff, d_model), state.Normal(), grid, split={"tp": 0})
        state.add_parameter(self, "down", (d_model, d_ff), state.Normal(), grid, split={"tp": 1})

    def share(self, x):
        return collectives.copy(x, self.grid.group("tp"))

    def forward(self, x):
        hidden = F.linear(self.share(x), state.local_tensor(self.up, self.grid)).relu().square()
        y = F.linear(hidden, state.local_tensor(self.down, self.grid))
        return collectives.reduce(y, self.grid.group("tp"))


class ForgetsToSum(SquaredReluMLP):
    """A common bug: the output is right, but the input gets only this rank's gradient."""

    def share(self, x):
        return x


def check(layer, layout):
    batch = torch.randn(4, 5, 6, generator=torch.Generator().manual_seed(0))
    assert_same_as_one_process(
        # Only parameters' gradients are compared, so a layer in front stands for the input's.
        lambda grid: nn.Sequential(nn.Linear(6, 6), layer(grid)),
        lambda model, rows: model(rows).square().sum() / batch.numel(),
        batch,
        layout,
    )


@pytest.mark.parametrize("layout", ["tp=2", "dp=2", "fsdp=2"])
def test_my_layer_equals_one_process(layout):
    check(SquaredReluMLP, layout)


def test_a_missing_sum_is_caught():
    with pytest.raises(AssertionError, match="0.weight") as caught:
        check(ForgetsToSum, "tp=2")
    print(caught.value)
