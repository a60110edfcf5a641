"""Any router, capacity, experts and layout against plain loops."""

from functools import partial
from itertools import product

import moe_reference
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from moe_paths import PATHS, forced
from moe_reference import Case
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from shardwise.moe import Capacity, Dispatcher, Experts, GroupLimit, ModuleExperts, MoE, Router
from shardwise.state import (
    Grid,
    Layout,
    full_state_dict,
    full_tensor,
    fully_shard,
    initialize,
    load_full_state_dict,
    make_exact,
    named_parameters,
    shard_experts,
    sync_gradients,
    token_keys,
)
from shardwise.testing import (
    all_layouts,
    assert_same_as_one_process,
    covering_layouts,
    layouts,
    run,
)

EXACT = {"rtol": 1e-9, "atol": 1e-9}
D_MODEL, D_FF = 3, 7
soak = partial(pytest.param, marks=pytest.mark.soak)


def all_of(*axes, quick):
    """Every combination of the axes' values, of which all but the `quick` ones are for soak."""
    return [*quick, *(soak(*case) for case in product(*axes) if case not in quick)]


def noise(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def small_module(d_model=D_MODEL, d_ff=2):
    return nn.Sequential(nn.Linear(d_model, d_ff), nn.Tanh(), nn.Linear(d_ff, d_model))


def build(case, grid, overlap=None):
    router = partial(
        Router,
        score=case.score,
        renormalize=case.renormalize,
        scale=case.scale,
        groups=case.groups and GroupLimit(*case.groups),
        bias=case.router_bias,
    )
    experts = {
        "swiglu": {},
        "tanh with bias": {"activation": torch.tanh, "experts": partial(Experts, bias=True)},
        "module": {"experts": partial(ModuleExperts, small_module)},
    }
    factor, minimum, drop = case.capacity or (None, None, None)
    return MoE(
        D_MODEL,
        D_FF,
        case.num_experts,
        case.top_k,
        shared=case.shared and (small_module() if case.shared == "module" else 5),
        shared_gate=case.shared == "gated size",
        residual=small_module() if case.residual else None,
        capacity=case.capacity and Capacity(factor, minimum=minimum, drop=drop),
        balance_scope=case.scope,
        router=router,
        dispatcher=partial(Dispatcher, overlap_local=overlap),
        grid=grid,
        **experts[case.experts],
    ).double()


def check(case, layout, segments, own_mesh=False, path="cpu", overlap=None, exact=False):
    x, probe = noise(*segments.shape, D_MODEL), noise(*segments.shape, D_MODEL, seed=1)
    shapes = build(case, Grid.alone()).state_dict()
    weights = {name: noise(*shapes[name].shape, seed=i + 2) for i, name in enumerate(shapes)}
    leaves = {name: w.clone().requires_grad_() for name, w in weights.items()}
    leaf = x.clone().requires_grad_()
    y, sums, counts, dropped = moe_reference.moe(case, leaves, leaf, segments)
    loss = (y * probe).sum() + sums.sum(0) @ x.new_tensor([0.7, 0.3]) + 0 * leaf.sum()
    x_grad, *grads = torch.autograd.grad(loss, [leaf, *leaves.values()], materialize_grads=True)
    expected = dict(zip(leaves, grads, strict=True))
    expected.pop("router.bias", None)
    y, sums = y.detach(), sums.detach()

    def on_rank():
        if own_mesh:
            mesh = init_device_mesh("cpu", (layout.fsdp, layout.tp), mesh_dim_names=("a", "b"))
            grid = Grid.from_mesh(mesh, fsdp="a", tp="b", ep=layout.ep, etp=layout.etp)
            moe = build(case, grid)
            shard_experts(moe, grid)
            fsdp.fully_shard(moe, mesh=mesh["a"])
        else:
            grid = Grid(layout)
            moe = build(case, grid, overlap)
            fully_shard(moe, grid)
        load_full_state_dict(moe, weights)
        if exact:
            make_exact(moe, grid, None)
        rows = torch.arange(len(x)).tensor_split(grid.data_size)[grid.data_rank]
        # Padding is never read.
        inputs = grid.split_tokens(x[rows].masked_fill(segments[rows, :, None] == 0, torch.nan))
        out, routing = moe(inputs.requires_grad_(), segments[rows])
        out, factor = grid.gather_tokens(out), grid.data_size if own_mesh else 1
        loss = (out * probe[rows]).sum() + 0.7 * routing.balance.sum + 0.3 * routing.z_loss.sum
        (loss * factor).backward()
        sync_gradients(moe, grid, "mean" if own_mesh else "sum")

        assert_close(out, y[rows], **EXACT)
        assert_close([routing.balance.sum, routing.z_loss.sum], [*sums[rows].sum(0)], **EXACT)
        assert routing.balance.count == routing.z_loss.count == segments[rows].count_nonzero()
        assert_close([routing.counts, routing.dropped], [counts[rows].sum(0), dropped[rows]])
        assert_close(inputs.grad / factor, grid.split_tokens(x_grad[rows]), **EXACT)
        found = {name: p.grad for name, p in named_parameters(moe)}
        return {n: g.full_tensor() if hasattr(g, "full_tensor") else g for n, g in found.items()}

    def on_path():
        with forced(path):
            return on_rank()

    results = run(on_path, layout.world_size)
    assert set().union(*results) == expected.keys()
    for found in results:
        assert_close(found, {name: expected[name] for name in found}, **EXACT)


@st.composite
def cases(draw, layout):
    count = layout.ep * draw(st.sampled_from([2, 3, 1, 4]))
    top_k = min(count, draw(st.sampled_from([2, 3, 1])))
    limits = [
        (groups, keep, ranked_by)
        for groups in range(2, count + 1)
        for keep in range(1, groups)
        for ranked_by in (1, 2)
        if count % groups == 0 and ranked_by <= count // groups and keep * count // groups >= top_k
    ]
    capacities = st.tuples(
        st.sampled_from([0.5, 1.1]), st.integers(0, 2), st.sampled_from(["position", "score"])
    )
    return Case(
        count,
        top_k,
        score=draw(st.sampled_from(["softmax", "sigmoid"])),
        renormalize=top_k > 1 and draw(st.booleans()),
        scale=draw(st.sampled_from([1.0, 2.5])),
        groups=draw(st.sampled_from([None, *limits])),
        router_bias=draw(st.booleans()),
        capacity=draw(st.none() | capacities),
        scope=draw(st.sampled_from(["document", "row"])),
        experts=draw(
            st.sampled_from(["swiglu", "tanh with bias", "module"][: 2 + (layout.etp == 1)])
        ),
        shared=draw(st.sampled_from([None, "size", "gated size", "module"])),
        residual=draw(st.booleans()),
    )


@pytest.mark.parametrize("round_", [0, soak(1), soak(2)])
@given(st.data(), layouts())
def test_any_moe_in_any_layout_equals_plain_loops(round_, data, layout):
    multiple = layout.length_multiple
    length = multiple * data.draw(st.integers(1, max(1, 8 // multiple)))
    row = st.lists(st.sampled_from([1, 1, 1, 2, 2, 0]), min_size=length, max_size=length)
    segments = torch.tensor(data.draw(st.lists(row, min_size=1, max_size=3)))
    path, overlap = data.draw(st.sampled_from(PATHS)), data.draw(st.booleans())
    case = data.draw(cases(layout))
    exact = case.experts != "module" and data.draw(st.booleans())
    check(case, layout, segments, path=path, overlap=overlap, exact=exact)


SEGMENTS = torch.tensor([[1] * 7 + [2] * 15 + [0] * 2, [0] * 19 + [1] * 5, [3] * 24])
EVERYTHING = {
    "score": "sigmoid",
    "renormalize": True,
    "groups": (4, 2, 2),
    "router_bias": True,
    "capacity": (1.1, 0, "score"),
    "shared": "gated size",
    "residual": True,
}
EIGHT_RANKS = ["fsdp=2,cp=2,tp=2,sp,ep=2,etp=2", "dp=2,fsdp=2,tp=2,ep=2"]
COVERING = covering_layouts(min_world=2)
EVERY = [*all_layouts(min_world=2), *map(Layout.parse, EIGHT_RANKS)]


@pytest.mark.parametrize("layout", [x if x in COVERING else soak(x) for x in EVERY], ids=str)
def test_every_layout_equals_plain_loops_with_every_option_on(layout):
    check(Case(12, 3, experts="tanh with bias", **EVERYTHING), layout, SEGMENTS[:2])


@pytest.mark.parametrize("experts", ["swiglu", "tanh with bias"])
@pytest.mark.parametrize("layout", ["dp=1", "fsdp=2,tp=2,ep=2,etp=2"])
def test_an_exact_moe_equals_plain_loops(layout, experts):
    check(Case(12, 3, experts=experts, **EVERYTHING), Layout.parse(layout), SEGMENTS, exact=True)


def test_a_rank_with_only_padding_keeps_its_sources_apart_too():
    def gradients(layout):
        grid = Grid(Layout.parse(layout))
        initialize(moe := MoE(D_MODEL, D_FF, 4, grid=grid), seed=0)
        make_exact(moe, grid, None)
        for row in range(4)[grid.data_rank :: grid.data_size]:
            segments = torch.full((1, 40), int(row > 0))
            moe(noise(1, 40, D_MODEL, seed=row).float(), segments)[0].square().sum().backward()
        sync_gradients(moe, grid)
        return {name: full_tensor(x.grad) for name, x in named_parameters(moe)}

    assert_close(run(gradients, 4, "dp=4,ep=4"), run(gradients, 1, "dp=1") * 4, rtol=0, atol=0)


def test_an_exact_moe_that_runs_twice_calls_its_experts_with_their_hooks_and_shards():
    class Looped(nn.Module):
        def __init__(self, grid):
            super().__init__()
            self.moe = MoE(D_MODEL, D_FF, 4, grid=grid)

        def forward(self, x):
            return self.moe(x + self.moe(x)[0])[0].square().sum()

    def gradients(layout, factor=0.5):
        model = Looped(grid := Grid(Layout.parse(layout)))
        model.moe.experts.register_forward_hook(lambda *call: factor * call[2])
        fully_shard(model, grid)
        initialize(model, seed=0)
        make_exact(model, grid, None)
        for row in range(4)[grid.data_rank :: grid.data_size]:
            model(noise(1, 40, D_MODEL, seed=row).float()).backward()
        sync_gradients(model, grid)
        return {name: full_tensor(x.grad) for name, x in named_parameters(model)}

    assert_close(run(gradients, 4, "fsdp=4,ep=2"), run(gradients, 1, "dp=1") * 4, rtol=0, atol=0)
    assert not gradients("dp=1", factor=0)["moe.experts.up"].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"experts": partial(ModuleExperts, small_module)}, "default dispatcher and Experts"),
        ({"dispatcher": type("Own", (Dispatcher,), {})}, "default dispatcher and Experts"),
        ({"activation": nn.PReLU()}, "share the parameters of a PReLU"),
    ],
)
def test_parts_that_cannot_be_exact_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        make_exact(MoE(D_MODEL, D_FF, 2, **options), None, None)


@pytest.mark.parametrize(
    ("layout", "experts", "path"),
    all_of(
        ["dp=1", "fsdp=2,ep=2", "tp=2,etp=2"],
        ["swiglu", "tanh with bias"],
        PATHS,
        quick=[
            *(("dp=1", "swiglu", path) for path in PATHS),
            ("fsdp=2,ep=2", "swiglu", "cpu"),
            ("fsdp=2,ep=2", "tanh with bias", "grouped"),
            ("tp=2,etp=2", "swiglu", "cpu"),
            ("tp=2,etp=2", "swiglu", "grouped"),
        ],
    ),
)
def test_every_path_equals_plain_loops_with_padding_and_dropped_tokens(layout, experts, path):
    case = Case(12, 3, experts=experts, **EVERYTHING)
    check(case, Layout.parse(layout), SEGMENTS, path=path, overlap=True)


def test_more_experts_than_a_byte_can_name_are_reached():
    check(Case(300, 2), Layout(dp=2, ep=2), SEGMENTS[:2, -8:])


@pytest.mark.parametrize(
    ("count", "layout"),
    [(3, "dp=2,etp=2"), (6, "dp=4,ep=2,etp=2"), (2, "dp=4,ep=2"), (2, "fsdp=4,ep=2")],
)
def test_any_number_of_experts_runs_on_any_number_of_ranks(count, layout):
    check(Case(count, 2), Layout.parse(layout), SEGMENTS)


@pytest.mark.parametrize(
    ("layout", "experts", "own_mesh"),
    all_of(
        ["fsdp=4,ep=2", "fsdp=2,tp=2,ep=4", "fsdp=2,tp=2"],
        ["swiglu", "module"],
        [False, True],
        quick=[
            ("fsdp=4,ep=2", "swiglu", True),
            ("fsdp=4,ep=2", "module", False),
            ("fsdp=4,ep=2", "module", True),
            ("fsdp=2,tp=2", "swiglu", True),
        ],
    ),
)
def test_both_kinds_of_experts_work_under_our_fsdp_and_the_callers(layout, experts, own_mesh):
    check(Case(8, 2, experts=experts, shared="size"), Layout.parse(layout), SEGMENTS[1:], own_mesh)


def random_moe(grid):
    return MoE(
        D_MODEL,
        D_FF,
        12,
        capacity=Capacity(0.9, drop="random"),
        router=partial(Router, jitter=0.3, noise=0.5),
        experts=partial(Experts, bias=True, dropout=0.3, output_dropout=0.2),
        grid=grid,
    )


RANDOM_BATCH = (noise(3, 24, D_MODEL), SEGMENTS, token_keys(1, 2, range(3), 24))


def loss_of(moe, batch, recompute=False):
    x, segments, key = batch
    call = partial(checkpoint, moe, use_reentrant=False) if recompute else moe
    y, routing = call(moe.grid.split_tokens(x), segments, key)
    return moe.grid.gather_tokens(y).square().sum() + routing.balance.sum + routing.z_loss.sum


KEYED = [("fsdp=2,cp=2,ep=4", True), ("dp=2,tp=2,sp,ep=2,etp=2", False), ("tp=2", True)]


@pytest.mark.parametrize(
    ("layout", "recompute"),
    all_of([*dict(KEYED), *COVERING], [False, True], quick=KEYED),
    ids=str,
)
def test_noise_dropout_and_random_dropping_are_those_of_one_process(layout, recompute):
    def loss(moe, batch):
        return loss_of(moe, batch, recompute and moe.grid.size("world") > 1)

    assert_same_as_one_process(random_moe, loss, RANDOM_BATCH, layout)


@pytest.mark.parametrize("path", PATHS[1:])
@pytest.mark.parametrize("recompute", [False, True])
def test_a_gpus_paths_drop_what_the_cpus_does(path, recompute):
    moe = random_moe(None).double()

    def gradients():
        return torch.autograd.grad(loss_of(moe, RANDOM_BATCH, recompute), [*moe.parameters()])

    expected = gradients()
    with forced(path):
        assert_close(gradients(), expected, **EXACT)


@pytest.mark.parametrize(
    ("layout", "dtype", "experts"),
    all_of(
        ["dp=2,ep=2", "tp=2,etp=2"],
        [torch.bfloat16, torch.float16],
        ["tanh with bias", "module"],
        quick=[
            ("dp=2,ep=2", torch.bfloat16, "module"),
            ("dp=2,ep=2", torch.float16, "tanh with bias"),
            ("tp=2,etp=2", torch.bfloat16, "tanh with bias"),
            ("tp=2,etp=2", torch.float16, "module"),
        ],
    ),
    ids=str,
)
def test_autocast_routes_as_float32_does_and_stays_near_it(layout, dtype, experts):
    layout = Layout.parse(layout.replace("etp", "ep") if experts == "module" else layout)

    def step(low):
        moe = build(Case(12, 3, experts=experts, **EVERYTHING), Grid(layout)).float()
        initialize(moe, 0)
        x = RANDOM_BATCH[0].float().requires_grad_()
        with torch.autocast("cpu", dtype, enabled=low):
            y, routing = moe(x, SEGMENTS)
        assert y.dtype == (dtype if low else torch.float32)
        y.float().square().sum().backward()
        return y.detach().float(), x.grad, routing.choices, routing.balance.sum.detach()

    for exact, low in run(lambda: (step(False), step(True)), 2):
        assert_close(low[2:], exact[2:], rtol=0, atol=0)
        for found, expected in zip(low[:2], exact[:2], strict=True):
            assert (found - expected).norm() < 4 * torch.finfo(dtype).eps * expected.norm()


def test_module_experts_differ_agree_between_replicas_and_load_at_any_ep():
    def factory(d_model, d_ff):
        inner = small_module(d_model, d_ff)
        inner.register_buffer("table", torch.randn(2))
        return nn.Sequential(inner)

    def state(layout, loaded=None):
        moe = MoE(D_MODEL, D_FF, 4, experts=partial(ModuleExperts, factory), grid=Grid(layout))
        if loaded:
            load_full_state_dict(moe, loaded)
        return full_state_dict(moe), {
            name.split(".")[1] for name in moe.state_dict() if "table" in name
        }

    saved, numbers = zip(*run(state, 4, Layout(dp=4, ep=2)), strict=True)
    assert numbers == ({"0", "1"}, {"2", "3"}) * 2
    assert_close(saved[0], saved[3], rtol=0, atol=0)
    for name in ("0.table", "0.0.weight"):
        assert len({saved[0][f"experts.{e}.{name}"].sum().item() for e in range(4)}) == 4
    changed = {name: tensor + 1 for name, tensor in saved[0].items()}
    for layout in (Layout(), Layout(dp=4, ep=4)):
        assert_close(run(state, layout.world_size, layout, changed)[-1][0], changed, rtol=0, atol=0)
