"""Q, K and V as one matmul, and gate and up as another, unless somebody is listening."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from layers_check import EXACT, noise
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from shardwise.layers import MLP, Attention
from shardwise.state import Grid, Layout, initialize
from shardwise.testing import assert_same_as_one_process, run


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d" or op.__name__.startswith(("mm.", "addmm")):
            self.counts["collectives" if op.namespace == "c10d" else "matmuls"] += 1
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("layout", ["", "tp=2", "tp=2,sp"])
@pytest.mark.parametrize("bias", [False, True])
def test_attention_and_an_mlp_are_two_matmuls_each(layout, bias):
    def count():
        grid = Grid(Layout.parse(layout))
        layers = nn.Sequential(
            Attention(8, 4, 2, bias=bias, grid=grid), MLP(8, 6, bias=bias, grid=grid)
        )
        with Calls() as calls:
            layers(grid.split_tokens(torch.ones(2, 4, 8)).requires_grad_())
        return calls.counts["matmuls"]

    assert set(run(count, Layout.parse(layout).world_size)) == {4}


def test_no_copy_of_the_weights_is_saved_for_backward():
    mlp, x, saved = MLP(64, 128), torch.ones(1, 1, 64, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        mlp(x)
    large = {t.untyped_storage().data_ptr() for t in saved if t.numel() > 256}
    assert large == {p.data_ptr() for p in mlp.parameters()}


@pytest.mark.parametrize("frozen", [None, "gate.weight", "up.bias", "x"])
@pytest.mark.parametrize("activation", ["swiglu", nn.SiLU(inplace=True)], ids=["named", "in place"])
def test_first_and_second_derivatives_equal_those_of_separate_matmuls(activation, frozen):
    mlp = MLP(3, 5, activation, gated=True, bias=True, dtype=torch.float64)
    tensors = {"x": noise(2, 4, 3).requires_grad_(), **dict(mlp.named_parameters())}
    x, inputs = (
        tensors["x"],
        [t for name, t in tensors.items() if name not in (frozen, "down.bias")],
    )
    if frozen:
        tensors[frozen].requires_grad_(False)

    def derivatives(y):
        first = torch.autograd.grad(y.square().sum(), inputs, create_graph=True)
        return first, torch.autograd.grad(sum(g.square().sum() for g in first), inputs)

    gate, up = (F.linear(x, layer.weight, layer.bias) for layer in (mlp.gate, mlp.up))
    assert_close(derivatives(mlp(x)), derivatives(mlp.down(F.silu(gate) * up)), **EXACT)


def test_per_sample_gradients_by_vmap():
    mlp, x = MLP(3, 5, dtype=torch.float64), noise(2, 4, 3)
    weights = dict(mlp.named_parameters())

    def loss(weights, row):
        return torch.func.functional_call(mlp, weights, row).square().sum()

    found = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))(weights, x)
    expected = torch.autograd.grad(loss(weights, x[1]), list(weights.values()))
    assert_close([g[1] for g in found.values()], list(expected), **EXACT)


class Doubled(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(2 * x)


def wrap(mlp):
    mlp.up = Doubled(mlp.up)


def replace_forward(mlp):
    mlp.up.forward = lambda x, forward=mlp.up.forward: forward(2 * x)


CHANGES = {
    "pre-hook": lambda mlp: mlp.up.register_forward_pre_hook(lambda _, args: 2 * args[0]),
    "hook": lambda mlp: mlp.up.register_forward_hook(lambda _, args, y: 2 * y),
    "wrapper": wrap,
    "forward": replace_forward,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_hook_or_wrapper_runs_and_gets_a_tensor(change):
    def build(grid):
        mlp = MLP(4, 6, grid=grid)
        CHANGES[change](mlp)
        return mlp

    def loss(mlp, x):
        y = mlp(mlp.grid.split_tokens(x).requires_grad_())
        return mlp.grid.gather_tokens(y).square().sum()

    mlp, x = build(Grid.alone()).double(), noise(2, 4, 4)
    gate, up, down = mlp.parameters()
    assert_close(mlp(x), (F.silu(x @ gate.T) * (2 * x @ up.T)) @ down.T, **EXACT)
    assert_same_as_one_process(build, loss, x, "tp=2,sp")


@pytest.mark.parametrize("layout", ["tp=2", "tp=2,sp"])
def test_a_hook_on_one_rank_changes_no_collective(layout):
    def step(hooked):
        grid, seen = Grid(Layout.parse(layout)), []
        layer = Attention(4, 2, grid=grid, dtype=torch.float64)
        initialize(layer, 0)
        if hooked and grid.rank("tp") == 0:
            layer.key.register_forward_hook(lambda _, args, y: seen.append(type(args[0])))
        x = grid.split_tokens(noise(2, 4, 4)).requires_grad_()
        with Calls() as calls:
            layer(x).square().sum().backward()
        assert seen == [torch.Tensor] * (hooked and grid.rank("tp") == 0)
        return x.grad, calls.counts["collectives"]

    assert_close(run(step, 2, True), run(step, 2, False), **EXACT)
