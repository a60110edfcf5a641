"""Somebody's own loop after `make_exact`: sums that no order changes, and what is refused."""

import math
from contextlib import nullcontext
from fractions import Fraction
from itertools import product
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from state_models import Model, gradients, plain_gradients, rows
from torch import nn
from torch.distributed import fsdp
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from shardwise.state import (
    Grid,
    Layout,
    clip_grad_norm_,
    exact_sum,
    fingerprint,
    full_state_dict,
    fully_shard,
    initialize,
    local_tensor,
    make_exact,
    param_groups,
    sync_gradients,
)
from shardwise.state.step import GradientSum, WeightCasts
from shardwise.testing import run

SAME = {"rtol": 0, "atol": 0}


class Terms(nn.Module):
    """Its gradient is its input."""

    def __init__(self, *shape):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(shape))

    def forward(self, term):
        return (self.weight * term).sum()


def summed(terms, grid=None):
    """A model whose gradient is the sum of `terms`, which the data ranks take in turn."""
    model, grid = Terms(*terms.shape[1:]), grid or Grid.alone()
    fully_shard(model, grid)
    make_exact(model, grid, None)
    for term in terms[grid.data_rank :: grid.data_size]:
        model(term).backward()
    sync_gradients(model, grid)
    return model


def true_sums(terms):
    return [sum(map(Fraction, column)) for column in terms.T.tolist()]


def drawn_terms(seed, count=64):
    """A column for each power of ten from 1e-12 to 1e4, and some that mix them all."""
    generator = torch.Generator().manual_seed(seed)
    powers = torch.arange(-12, 5).repeat(count, 4)
    mixed = torch.randint(-12, 5, (count, 8), generator=generator)
    sizes = 10.0 ** torch.cat([powers, mixed], 1)
    signs = torch.randint(2, sizes.shape, generator=generator) * 2 - 1
    return sizes * signs * (1 + torch.rand(sizes.shape, generator=generator))


@given(st.integers(0, 2**32))
def test_a_sum_is_the_float32_nearest_to_the_true_one_in_any_order(seed):
    terms = drawn_terms(seed)
    nearest = torch.tensor([*map(float, true_sums(terms))], dtype=torch.float64).float()
    for order in (terms, terms.flip(0), terms.sort(0).values):
        assert_close(summed(order).weight.grad, nearest, **SAME)
    assert not torch.equal(sum(terms), nearest)


def test_terms_at_the_limit_do_not_wrap_around_and_tiny_ones_are_rounded_to_the_grid():
    terms = torch.tensor([2.0**20, -(2.0**20), 2.0**-66, 2.0**-68]).expand(300, 4)
    assert summed(terms).weight.grad.tolist() == [300 * 2.0**20, -300 * 2.0**20, 300 * 2.0**-66, 0]


def test_too_many_terms_give_nan():
    many = [torch.tensor(2.0**64)] * 2**20
    assert exact_sum(many[1:]) == (2**20 - 1) * 2.0**64
    assert exact_sum(many).isnan()


@pytest.mark.parametrize("layout", ["dp=2", "fsdp=2"])
def test_a_term_out_of_range_on_one_rank_makes_the_norm_nan_on_all(layout):
    def norms():
        grid, found = Grid(Layout.parse(layout)), []
        for bad in (math.nan, math.inf, -math.inf, 1.1 * 2**20, -1e30, 2**20):
            terms = torch.ones(4, 3)
            terms[1, 0], terms[3, 0] = bad, -bad  # which must not cancel
            found.append(clip_grad_norm_(summed(terms, grid), 1.0, grid).item())
        return found

    for *spoiled, good in run(norms, 2):
        assert all(map(math.isnan, spoiled))
        assert good == 6


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e4])
def test_the_norm_and_the_losses_have_the_same_bits_on_any_ranks(size):
    terms = size * torch.randn(6, 7, 1001, generator=torch.Generator().manual_seed(0))

    def measure(layout):
        grid = Grid(Layout.parse(layout))
        losses = terms[grid.data_rank :: grid.data_size, 0, :9].unbind()
        norm = clip_grad_norm_(model := summed(terms, grid), math.inf, grid)
        return norm, exact_sum(losses, grid), gradients(model)["weight"]

    norm, losses, gradient = expected = run(measure, 1, "dp=1")[0]
    assert norm == gradient.double().norm().float()
    assert losses.tolist() == [*map(float, true_sums(terms[:, 0, :9]))]
    for layout in ("dp=3", "fsdp=3"):
        assert_close(run(measure, 3, layout), [expected] * 3, **SAME)


def own_loop(layout, dtype, early=False, keep=False):
    grid = Grid(Layout.parse(layout))
    model, found = Model(grid).to(dtype), []
    fully_shard(model, grid, model.blocks, reshard_after_forward=not keep)
    initialize(model, 3)
    optimizer = torch.optim.AdamW(param_groups(model, 0.1), lr=0.01, fused=True)
    make_exact(model, grid, optimizer)
    total = GradientSum(model, grid, keep_gathered=keep, bucket_bytes=200) if early else None
    for _ in range(2):
        before = full_state_dict(model)
        mine, losses = rows(8).to(dtype).split(2)[grid.data_rank :: grid.data_size], []
        for number, x in enumerate(mine, 1):
            losses.append(model(x))
            if total:
                total.before_backward(last=number == len(mine))
            losses[-1].backward()
        total.finish() if total else sync_gradients(model, grid)
        unclipped = {name: x.clone() for name, x in gradients(model).items()}
        found.append((before, unclipped, exact_sum(losses, grid)))
        norm = clip_grad_norm_(model, 1.0, grid)
        optimizer.step()
        optimizer.zero_grad()
    assert all(group["fused"] for group in optimizer.param_groups)
    return found, norm, list(bytes.fromhex(fingerprint(model, grid)))


@pytest.mark.parametrize(
    ("smallest", "layout", "early", "keep"),
    [
        ("dp=1", "dp=4", True, False),
        pytest.param("dp=1", "fsdp=4", False, False, marks=pytest.mark.soak),
        ("dp=1", "dp=2,fsdp=2", True, True),
        ("tp=2", "fsdp=2,tp=2", False, False),
        pytest.param("cp=2", "dp=2,cp=2", True, False, marks=pytest.mark.soak),
    ],
)
def test_a_loop_has_the_bits_of_fewer_ranks_and_the_gradients_of_plain_pytorch(
    smallest, layout, early, keep
):
    expected, *_ = run(own_loop, Layout.parse(smallest).world_size, smallest, torch.float32)
    for found in run(own_loop, 4, layout, torch.float32, early, keep):
        assert_close(found, expected, **SAME)
    (steps, *_), *_ = run(own_loop, 4, layout, torch.float64, early, keep)
    for weights, found, _ in steps:
        assert_close(found, plain_gradients(weights, rows(8)), rtol=1e-9, atol=1e-9)


def test_a_parameter_that_no_rank_used_keeps_no_gradient_and_one_that_some_used_is_summed():
    class Some(nn.Module):
        def __init__(self):
            super().__init__()
            self.all, self.some, self.none = (Terms(5) for _ in range(3))

        def forward(self, x, more):
            return self.all(x) + (self.some(x) if more else 0)

    def found(layout):
        model, grid = Some(), Grid(Layout.parse(layout))
        fully_shard(model, grid)
        make_exact(model, grid, None)
        model(torch.full((5,), 2.0), grid.data_rank == 1).backward()
        sync_gradients(model, grid)
        return {name: x.tolist() for name, x in gradients(model).items()}

    for layout in ("dp=2", "fsdp=2"):
        assert run(found, 2, layout) == [{"all.weight": [4] * 5, "some.weight": [2] * 5}] * 2


def test_asking_autograd_for_a_gradient_adds_nothing_to_the_sum():
    model = nn.Embedding(3, 2)
    make_exact(model, None, None)
    [asked] = torch.autograd.grad(model(torch.tensor([0])).sum(), model.weight)
    model(torch.tensor([1])).sum().backward()
    sync_gradients(model, Grid.alone())
    assert asked[:, 0].tolist() == [1, 0, 0]
    assert model.weight.grad[:, 0].tolist() == [0, 1, 0]


class Twice(nn.Embedding):
    def forward(self, first, second):
        return (self.weight * first).sum() + (self.weight * second).sum()


@pytest.mark.parametrize("chosen", [False, True], ids=["backward()", "backward(inputs=)"])
def test_each_use_of_a_tied_weight_is_a_term(chosen):
    make_exact(model := Twice(1, 1), None, None)
    for uses in [(1.0, 2.0**-30), (-1.0, 0.0)]:
        model(*uses).backward(inputs=[model.weight] if chosen else None)
    sync_gradients(model, Grid.alone())
    assert model.weight.grad.item() == 2.0**-30


def test_a_hook_on_a_gradient_applies_or_is_refused():
    once, twice = nn.Embedding(2, 1), Twice(2, 1)
    for model in (once, twice):
        make_exact(model, None, None)
        model.weight.register_hook(lambda grad: grad * torch.tensor([[0.0], [1.0]]))
    for _ in range(2):
        once(torch.arange(2)).sum().backward()
    sync_gradients(once, Grid.alone())
    assert once.weight.grad.tolist() == [[0], [2]]
    with pytest.raises(ValueError, match="weight has a hook on its gradient"):
        twice(1.0, 1.0).backward()


def test_a_fingerprint_follows_persistent_buffers_alone():
    model, found = nn.Linear(2, 2), []
    for name in ("kept", "passing"):
        model.register_buffer(name, torch.zeros(2), persistent=name == "kept")
    for buffer in (model.passing, model.kept, model.passing):
        buffer += 1
        found.append(fingerprint(model))
    assert found[0] != found[1] == found[2]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_a_fingerprint_follows_every_bit_of_every_replica_and_no_layout(dtype):
    def prints(layout):
        grid = Grid(Layout.parse(layout))
        model = Model(grid).to(dtype)
        fully_shard(model, grid, model.blocks)
        initialize(model, 3)
        found = [fingerprint(model, grid)]
        for rank in range(grid.size("world")):
            for parameter in (model.scale, model.blocks[1].up, model.blocks[0].experts.weight):
                bytes_ = local_tensor(parameter).detach().flatten().view(torch.uint8)
                for place, bit in ((0, 1), (-1, 128)):
                    bytes_[place] ^= bit * (rank == dist.get_rank())
                    found.append(fingerprint(model, grid))
                    bytes_[place] ^= bit * (rank == dist.get_rank())
        return found

    [[expected, *_]] = run(prints, 1, "dp=1")
    for layout in ("dp=2,tp=2,ep=4", "fsdp=2,tp=2,etp=2"):
        (intact, *flipped), *others = run(prints, 4, layout)
        assert others == [[intact, *flipped]] * 3
        assert intact == expected
        assert intact not in flipped


def test_a_fingerprint_tells_values_that_have_changed_places():
    model = nn.ParameterDict({name: torch.zeros(2, 2) for name in "ab"})
    found = set()
    for x in model.values():
        for index in range(4):
            x.detach().view(-1)[index] = 1
            found.add(fingerprint(model))
            x.detach().zero_()
    assert len(found) == 8


class Branches(Terms):
    def forward(self, term):
        return super().forward(term), (self.weight * 0).sum()


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.policy = Terms(1)

    def forward(self, term):
        return self.policy(2 * term), -self.policy(term)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("make", [lambda: Branches(1), Pair], ids=["two outputs", "inner calls"])
def test_all_forwards_may_come_first_and_be_recomputed(make, reentrant):
    make_exact(model := make(), None, None)
    terms = torch.tensor([1.0, 2.0**-30, -1.0], requires_grad=True)
    if reentrant is None:
        outputs = [model(x) for x in terms]
    else:
        outputs = [checkpoint(model, x, use_reentrant=reentrant) for x in terms]
    for output in outputs:
        sum(output).backward()
    sync_gradients(model, Grid.alone())
    assert [x.grad.item() for x in model.parameters()] == [2.0**-30]


@pytest.mark.parametrize("layout", ["dp=2", "fsdp=2"])
def test_weights_that_only_some_layouts_would_cast_are_refused_in_all(layout):
    def attempt():
        grid, dtypes = Grid(Layout.parse(layout)), (None, torch.bfloat16, torch.float16)
        for gathered, cast in product(dtypes, repeat=2):
            fully_shard(model := Terms(4), grid, gather_dtype=gathered)
            make_exact(model, grid, None)
            refused = pytest.raises(ValueError, match=f"has gather_dtype={gathered} and runs")
            casts = WeightCasts(model, grid, cast) if cast else nullcontext()
            with casts, nullcontext() if gathered == cast else refused:
                model(torch.ones(4)).backward()

    run(attempt, 2)


def test_casts_are_judged_by_weight_and_in_evaluation_too():
    make_exact(model := Pair(), grid := Grid.alone(), None)
    casts = WeightCasts(model.policy, grid, torch.bfloat16)
    with casts:
        assert model(torch.ones(1)) == (2, -1)
    fully_shard(model.policy, grid, gather_dtype=torch.bfloat16)
    with casts:
        assert model(torch.ones(1)) == (2, -1)
    with torch.no_grad(), pytest.raises(ValueError, match=r"policy\.weight .* outside WeightCasts"):
        model(torch.ones(1))


def test_a_weight_that_autocast_meets_twice_has_the_same_bits_under_fsdp():
    def found(layout):
        torch.manual_seed(0)
        grid, layer, rows = Grid(Layout.parse(layout)), nn.Linear(8, 8), torch.randn(4, 3, 8)
        fully_shard(model := nn.Sequential(layer, nn.Tanh(), layer), grid, [layer])
        make_exact(model, grid, None)
        for x in rows[grid.data_rank :: grid.data_size]:
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(x).float().square().sum()
                assert torch.is_autocast_cache_enabled()
            loss.backward()
        sync_gradients(model, grid)
        return gradients(model)

    assert_close(run(found, 2, "fsdp=2"), run(found, 2, "dp=2"), **SAME)


def test_an_output_that_hides_its_graph_is_refused():
    class Boxed(Terms):
        def forward(self, term):
            return SimpleNamespace(loss=super().forward(term))

    make_exact(model := Boxed(1), None, None)
    with pytest.raises(ValueError, match="in tuples, dicts or dataclasses"):
        model(torch.ones(1)).loss.backward()


def backward(model):
    model(torch.ones(2, 3)).sum().backward()


def two_steps_without_zero_grad(model, optimizer):
    for _ in range(2):
        backward(model)
        sync_gradients(model, Grid.alone())


def with_two_threads(model, optimizer):
    torch.set_num_threads(2)
    try:
        backward(model)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (two_steps_without_zero_grad, "still has its gradient of the step before"),
        (lambda m, o: (backward(m), backward(m), o.step()), "call sync_gradients before"),
        (lambda m, _: sync_gradients(m, Grid.alone(), "mean"), "A mean over the ranks"),
        (lambda m, _: clip_grad_norm_(m, 1.0, norm_type=3), "norm_type 2 or math.inf, not 3"),
        (lambda m, _: backward(m.append(nn.Dropout())), "draws from torch's generator"),
        (lambda m, _: (m[0].compile(backend="aot_eager"), backward(m)), "in compiled code"),
        (lambda m, o: make_exact(m, None, o), "exact already"),
        (lambda m, _: m.forward(torch.ones(3)).sum().backward(), "Call the module, and not"),
        (lambda m, _: clip_grad_norm_(m.append(nn.Linear(3, 3)), 1.0), "1.weight is newer than"),
        (lambda m, _: sync_gradients(m.append(nn.Linear(3, 3)), Grid.alone()), "is newer than"),
        (lambda m, _: sum(m(x).sum() for x in torch.eye(3)).backward(), "through two calls"),
        (with_two_threads, r"set_num_threads\(1\)"),
    ],
)
def test_a_loop_that_cannot_be_exact_is_refused(misuse, message):
    class Layer(nn.Linear):
        def forward(self, x):  # The compiler leaves torch's own modules alone.
            return x @ self.weight

    model = nn.Sequential(Layer(3, 3, bias=False))
    make_exact(model, None, optimizer := torch.optim.SGD(model.parameters()))
    with pytest.raises(ValueError, match=message):
        misuse(model, optimizer)
    assert torch.is_autocast_cache_enabled()


def test_a_model_that_cannot_be_exact_is_refused_on_all_ranks():
    def refuse():
        grid = Grid(Layout(dp=2, ep=2))
        models = {
            "DDP sums in floating point": DistributedDataParallel(nn.Linear(2, 2)),
            "not by torch's": fsdp.fully_shard(nn.Linear(2, 2), mesh=grid.mesh("dp")),
            "0 keeps running statistics": nn.Sequential(nn.BatchNorm1d(2)).eval(),
            "weight is on the meta device": nn.Linear(2, 2, device="meta"),
            "Keep it in float32": nn.Linear(2, 2).bfloat16(),
            "blocks.0.experts.weight is an expert's outside an MoE": Model(grid),
        }
        for message, model in models.items():
            with pytest.raises(ValueError, match=message):
                make_exact(model, grid, None)
        total = GradientSum(model := nn.Linear(2, 2), grid, "sum")
        make_exact(model, grid, None)
        with pytest.raises(ValueError, match="built before make_exact"):
            total.finish()

    run(refuse, 2)
