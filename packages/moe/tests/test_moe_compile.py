"""A compiled layer is one graph for every batch, with the numbers of the eager one."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from moe_paths import PATHS, forced
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from shardwise.moe import Capacity, Dispatcher, Experts, GroupLimit, ModuleExperts, MoE, Router
from shardwise.state import Grid, Layout, initialize, local_tensor, token_keys
from shardwise.testing import run

OPTIONS = {
    "plain": {},
    "geglu": {"activation": "geglu_tanh", "capacity": Capacity(0.8, drop="score")},
    "everything": {
        "router": partial(
            Router, score="sigmoid", groups=GroupLimit(2, 1), bias=True, jitter=0.2, noise=0.3
        ),
        "experts": partial(Experts, bias=True, dropout=0.2, output_dropout=0.1),
        "capacity": Capacity(0.9, drop="random"),
        "shared": 8,
        "shared_gate": True,
    },
    "overlap": {"dispatcher": partial(Dispatcher, overlap_local=True), "shared": 8},
}
SEGMENTS = [
    [[1] * 8, [1] * 8],
    [[1, 1, 2, 2, 2, 3, 0, 0], [1, 2, 2, 2, 2, 2, 2, 0]],
    [[1, 0, 0, 0, 0, 0, 0, 0], [0] * 8],
    [[0] * 8, [0] * 8],
]
soak = partial(pytest.param, marks=pytest.mark.soak)


def results(call, moe, step, dtype):
    grid, generator = moe.grid, torch.Generator().manual_seed(step + 9 * moe.grid.data_rank)
    x = grid.split_tokens(torch.randn(2, 8, 8, generator=generator).to(dtype)).requires_grad_()
    y, routing = call(x, torch.tensor(SEGMENTS[step]), token_keys(0, step, range(2), 8))
    loss = y.sin().sum() + routing.balance.sum + routing.z_loss.sum
    gradients = torch.autograd.grad(loss, [x, *moe.parameters()])
    return y, loss, routing.counts, routing.dropped, [local_tensor(g) for g in gradients]


def graphs(options, path, layout="", dtype=torch.float64, backend="aot_eager"):
    """How many graphs serve two layers and all batches, each checked against the eager layer."""
    torch.compiler.reset()
    grid, seen = Grid(Layout.parse(layout)) if layout else None, []
    layers = nn.ModuleList(MoE(8, 16, 4, **OPTIONS[options], grid=grid, dtype=dtype) for _ in "ab")
    initialize(layers, 0)

    def counting(graph, inputs):
        seen.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    tolerance = {torch.float64: 1e-11, torch.float32: 1e-5, torch.bfloat16: 0.04}[dtype]
    with forced(path, None if dtype == torch.float64 else F.grouped_mm):
        for moe in layers:
            compiled = torch.compile(moe, fullgraph=True, backend=counting)
            for step in range(len(SEGMENTS)):
                found, expected = (results(call, moe, step, dtype) for call in (compiled, moe))
                assert_close(found, expected, rtol=tolerance, atol=tolerance)
    return len(seen)


SETTINGS = [("geglu", torch.float32), ("plain", torch.bfloat16), ("everything", torch.float64)]
# The next test's quick case has the grouped path.
QUICK = [("geglu", torch.float32, "cpu"), ("everything", torch.float64, "tiled")]


@pytest.mark.parametrize(
    ("options", "dtype", "path"),
    [
        case if case in QUICK else soak(*case)
        for setting in SETTINGS
        for case in [(*setting, path) for path in PATHS]
    ],
    ids=str,
)
def test_one_graph_serves_every_layer_routing_and_padding(options, dtype, path):
    assert graphs(options, path, dtype=dtype) == 1


@pytest.mark.parametrize(
    ("layout", "options", "path"),
    [
        soak("tp=2", "geglu", "grouped"),
        soak("cp=2,tp=2,sp", "everything", "cpu"),
        soak("dp=2,ep=2", "plain", "cpu"),
        soak("cp=2,ep=2", "overlap", "grouped"),
        ("tp=2,sp,ep=2", "overlap", "grouped"),
        soak("tp=2,sp,etp=2", "geglu", "cpu"),
        soak("dp=2,tp=2,ep=2,etp=2", "everything", "grouped"),
        soak("dp=2,ep=2", "everything", "cpu"),
    ],
)
def test_one_graph_serves_in_any_layout(layout, options, path):
    ranks = Layout.parse(layout).world_size
    assert run(graphs, ranks, options, path, layout) == [1] * ranks


@pytest.mark.soak
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("layout", "options", "path"),
    [
        ("dp=1", "everything", "grouped"),
        ("dp=1", "plain", "tiled"),
        ("dp=2,ep=2", "plain", "cpu"),
        ("dp=2,ep=2", "overlap", "grouped"),
        ("dp=2,ep=2", "everything", "grouped"),
    ],
)
def test_inductor_gives_the_eager_numbers(layout, options, path):
    ranks = Layout.parse(layout).world_size
    arguments = (options, path, layout, torch.float32, "inductor")
    assert run(graphs, ranks, *arguments, timeout=800) == [1] * ranks


@pytest.mark.parametrize("layout", ["dp=1", soak("dp=2,ep=2")])
@pytest.mark.parametrize("inside", [soak(False), True])
def test_recomputation_works_inside_a_graph_and_around_it(layout, inside):
    def check():
        torch.compiler.reset()
        moe = MoE(8, 16, 4, **OPTIONS["overlap"], grid=Grid(Layout.parse(layout))).double()
        compiled = partial(torch.compile, fullgraph=True, backend="aot_eager_decomp_partition")

        def recomputed(call):
            return lambda *inputs: checkpoint(call, *inputs, use_reentrant=False)

        def tensors(*inputs):
            y, routing = moe(*inputs)
            return y * routing.balance.sum

        def gradients(call):
            x = torch.linspace(-99, 99, 128).double().sin().view(2, 8, 8).requires_grad_()
            loss = call(x, torch.tensor(SEGMENTS[1])).sin().sum()
            return [local_tensor(g) for g in torch.autograd.grad(loss, [x, *moe.parameters()])]

        call = compiled(recomputed(tensors)) if inside else recomputed(compiled(tensors))
        with forced("grouped"):
            assert_close(gradients(call), gradients(tensors), rtol=1e-11, atol=1e-11)

    run(check, Layout.parse(layout).world_size)


@pytest.mark.parametrize(
    ("layout", "modules"), [("dp=1", True), soak("dp=2,ep=2", True), soak("dp=2,ep=2", False)]
)
def test_graph_breaks_keep_the_numbers(layout, modules):
    def check():
        torch.compiler.reset()
        experts = partial(ModuleExperts, lambda d, _: nn.Linear(d, d)) if modules else Experts
        moe = MoE(8, 16, 4, experts=experts, grid=Grid(Layout.parse(layout))).double()
        compiled = torch.compile(moe, backend="aot_eager")
        for step in (0, 1):
            found, expected = (results(call, moe, step, torch.float64) for call in (compiled, moe))
            assert_close(found, expected, rtol=1e-11, atol=1e-11)

    run(check, Layout.parse(layout).world_size)


@pytest.mark.parametrize("layout", ["dp=1", soak("dp=2,ep=2")])
def test_a_compiled_layer_refuses_an_unknown_choice(layout):
    def call():
        torch.compiler.reset()
        moe = MoE(4, 3, 4, grid=Grid(Layout.parse(layout)))
        compiled = torch.compile(moe, fullgraph=True, backend="aot_eager")
        with pytest.raises(ValueError, match="0 to 3"):
            compiled(torch.ones(1, 4), choices=torch.tensor([[0, 4]]))

    run(call, Layout.parse(layout).world_size)


def test_a_compiled_backward_repeats_no_matmul():
    torch.compiler.reset()
    moe, x = MoE(8, 16, 4), torch.randn(64, 8, requires_grad=True)

    def flops(call):
        loss = call(x)[0].sum()
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        return counter.get_total_flops()

    with forced("tiled"):
        assert flops(
            torch.compile(moe, fullgraph=True, backend="aot_eager_decomp_partition")
        ) == flops(moe)


@pytest.mark.parametrize("path", PATHS)
def test_no_search_is_in_a_view(path):
    """Only on a GPU does Inductor write that kernel itself, and on torch 2.11 it then crashes."""
    moe = MoE(4, 8, 4, capacity=Capacity(0.8))
    with forced(path), mock.patch.object(torch, "searchsorted", wraps=torch.searchsorted) as search:
        moe(torch.ones(2, 5, 4))
    assert {call.args[0]._base for call in search.call_args_list} == {None}
