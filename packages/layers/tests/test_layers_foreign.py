"""Our layers among somebody else's modules, used in ways that we would not."""

import pytest
import torch
from layers_check import noise
from torch import nn

from shardwise.layers import MLP, Attention, ColumnParallelLinear, RMSNorm, SharedInput
from shardwise.state import (
    Grid,
    Layout,
    Normal,
    add_parameter,
    collectives,
    fully_shard,
    local_tensor,
    mark_replicated,
    sync_gradients,
)
from shardwise.testing import assert_same_as_one_process, run


class Classifier(nn.Module):
    def __init__(self, grid):
        super().__init__()
        self.grid = grid
        self.before = nn.Sequential(nn.LayerNorm(8), RMSNorm(8))
        mark_replicated(self.before, grid)
        self.attention = Attention(8, 2, qk_norm=lambda width, **_: nn.RMSNorm(width), grid=grid)
        self.pooled = nn.Linear(8, 3)
        mark_replicated(self.pooled, grid, whole_rows=True)

    def forward(self, x):
        x = self.attention(self.before(self.grid.split_tokens(x)))
        return self.pooled(self.grid.gather_tokens(x).mean(1)).square().sum()


@pytest.mark.parametrize("layout", ["tp=2", "tp=2,sp", "cp=2,tp=2,sp", "fsdp=2,cp=2"])
def test_marked_modules_are_right_in_every_layout(layout):
    assert_same_as_one_process(Classifier, lambda model, x: model(x), noise(2, 4, 8), layout)


def test_a_layer_built_without_the_grid_or_on_another_is_refused_under_sp():
    def sync():
        grid = Grid(Layout(tp=2, sp=True))
        with pytest.raises(ValueError, match="nothing says whether these do: weight"):
            sync_gradients(RMSNorm(4), grid)
        with pytest.raises(ValueError, match="built under tp=2, not tp=2,sp"):
            sync_gradients(RMSNorm(4, grid=Grid(Layout(tp=2))), grid)

    run(sync, 2)


def test_parameters_that_get_one_gradient_do_not_share_its_memory():
    def build(grid):
        model = nn.Module()
        model.group = grid.group("tp")
        for name in "ab":
            add_parameter(model, name, (4,), Normal(), grid, split={"tp": 0})
        return model

    def twice(model, _):
        def loss():
            total = (local_tensor(model.a) + local_tensor(model.b)).square().sum()
            return collectives.reduce(total, model.group)

        loss().backward()
        return loss()

    assert_same_as_one_process(build, twice, (), "tp=2")


def test_a_first_reader_without_gradients_does_not_cut_off_the_others():
    def loss(mlp, x):
        shared = SharedInput(mlp.first(x), mlp.grid)
        with torch.no_grad():
            gate = mlp.gate(shared)
        return mlp.down(gate * mlp.up(shared)).square().sum()

    def build(grid):
        mlp = MLP(3, 4, grid=grid)
        mlp.first = nn.Linear(3, 3)
        return mlp

    assert_same_as_one_process(build, loss, noise(2, 3), "tp=2")


def test_a_layer_called_outside_its_fsdp_unit_is_refused():
    def call():
        grid = Grid(Layout(fsdp=2))
        model = nn.Sequential(ColumnParallelLinear(8, 6, grid=grid))
        fully_shard(model, grid)
        with pytest.raises(ValueError, match="use it inside its unit's forward"):
            model[0](torch.ones(8))

    run(call, 2)


def test_without_tp_a_projection_can_be_swapped_for_a_plain_one():
    mlp, x = MLP(3, 4), torch.randn(2, 3)
    expected, plain = mlp(x), nn.Linear(3, 4, bias=False)
    plain.weight, mlp.up = mlp.up.weight, plain
    assert torch.equal(mlp(x), expected)
