"""A step of several micro-batches: weights cast once, and gradients summed once and early."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from state_models import Model, gradients, mine, plain_gradients, rows
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from shardwise.state import (
    Constant,
    Grid,
    Layout,
    add_parameter,
    collectives,
    full_state_dict,
    fully_shard,
    initialize,
    local_tensor,
    sync_gradients,
)
from shardwise.state.step import GradientNorm, GradientSum, WeightCasts
from shardwise.testing import run

EXACT = {"rtol": 1e-9, "atol": 1e-9}


def accumulate(total, losses):
    for number, loss in enumerate(losses, start=1):
        value = loss()
        total.before_backward(last=number == len(losses))
        value.backward()


@pytest.mark.parametrize(
    ("layout", "reduce", "keep"),
    [
        ("dp=4", "mean", False),
        ("dp=4,ep=2", "sum", False),
        ("dp=2,tp=2,etp=2", "sum", False),
        ("dp=2,fsdp=2", "mean", False),
        ("dp=2,fsdp=2,ep=2", "mean", True),
        ("fsdp=2,tp=2,ep=4", "sum", True),
        ("fsdp=2,cp=2", "sum", True),
    ],
)
def test_steps_give_the_gradients_and_the_norm_of_plain_pytorch(layout, reduce, keep):
    def steps():
        grid = Grid(Layout.parse(layout))
        model, found = Model(grid).double(), []
        fully_shard(model, grid, model.blocks, reduce, reshard_after_forward=not keep)
        initialize(model, 3)
        # Buckets this small are more than may be on their way at once.
        total = GradientSum(model, grid, reduce, keep_gathered=keep, bucket_bytes=8)
        norm, factor = GradientNorm(model, grid), grid.data_size if reduce == "mean" else 1
        for count in (3, 1):
            parts = [mine(x, grid) for x in rows(12).chunk(count)]
            accumulate(total, [lambda x=x: factor * model(x) for x in parts])
            total.finish()
            squares = collectives.reduce(norm.share(), grid.group("world"))
            found.append((gradients(model), norm.clip_(squares, torch.inf)))
            model.zero_grad()
        return full_state_dict(model), found

    for weights, found in run(steps, 4):
        expected = plain_gradients(weights, rows(12))
        norm = torch.cat([x.flatten() for x in expected.values()]).norm()
        assert_close(found, [(expected, norm)] * 2, **EXACT)


def test_each_bucket_leaves_once_and_before_the_last_backward_goes_on():
    def events():
        grid, seen = Grid(Layout(dp=2)), []
        model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(3)))
        initialize(model, 0)
        for layer in model:
            layer.weight.register_hook(lambda _: seen.append("gradient"))
        total, all_reduce = (
            GradientSum(model, grid, "sum", all_used=True, bucket_bytes=16),
            dist.all_reduce,
        )

        def noted(*args, **options):
            seen.append("sum" if options["async_op"] else "wait")
            return all_reduce(*args, **options)

        with patch.object(dist, "all_reduce", noted):
            accumulate(total, [lambda: model(torch.ones(2)).sum()] * 2)
            seen.append("finish")
            total.finish()
        return seen

    assert run(events, 2) == [["gradient"] * 3 + ["gradient", "sum"] * 3 + ["finish"]] * 2


def test_a_parameter_that_the_last_backward_misses_on_one_rank_is_summed_too():
    def step():
        grid = Grid(Layout(dp=2))
        weights = nn.ParameterList(torch.ones(()) for _ in range(3))
        total = GradientSum(weights, grid, "sum", bucket_bytes=4)
        accumulate(total, [lambda: weights[2] * 1, lambda: weights[1 + dist.get_rank()] * 10])
        total.finish()
        return [weight.grad and float(weight.grad) for weight in weights]

    assert run(step, 2) == [[None, 10, 12]] * 2


def test_what_would_sum_twice_or_not_at_all_is_refused():
    def mistakes():
        grid, x = Grid(Layout(dp=2)), torch.ones(2, requires_grad=True)
        model = nn.Linear(2, 2)
        initialize(model, 0)
        total = GradientSum(model, grid, "sum")
        accumulate(total, [lambda: model(x).sum()])
        with pytest.raises(ValueError, match="call its finish instead"):
            sync_gradients(model, grid, "sum")
        for last in (False, True):
            with pytest.raises(ValueError, match="call finish before another"):
                total.before_backward(last)
        with pytest.raises(ValueError, match="not built on this ReLU"):
            total.before_backward(True, nn.ReLU())
        total.finish()

        twice = checkpoint(model, model(x), use_reentrant=True).sum()
        with pytest.raises(ValueError, match="got a gradient after its sum had begun"):
            accumulate(total, [lambda: twice])
        total.finish()

        grid, model = Grid(Layout(fsdp=2)), nn.Linear(2, 2)
        fully_shard(model, grid)
        total = GradientSum(model, grid, "sum", keep_gathered=True)
        total.before_backward(last=False)
        model(x).sum().backward()
        with pytest.raises(ValueError, match="none had last=True"):
            total.finish()

    run(mistakes, 2)


class Mixed(nn.Module):
    """An odd number of bfloat16s comes before the float32s, which misaligns them in a message."""

    def __init__(self, grid):
        super().__init__()
        add_parameter(self, "weight", (2,), Constant(1.001), grid)
        add_parameter(self, "router", (2,), Constant(1.001), grid, precise=True)
        add_parameter(self, "split", (4,), Constant(1.001), grid, split={"tp": 0})
        add_parameter(self, "unused", (4,), Constant(), grid, split={"tp": 0})
        self.frozen = nn.Parameter(torch.ones(4), requires_grad=False)
        self.tied = self.weight

    def forward(self, x):
        weights = [local_tensor(w) for w in (self.weight, self.router, self.split, self.tied)]
        return sum((w * x).sum() for w in weights[:3]), [w.detach().clone() for w in weights]


@pytest.mark.parametrize("layout", ["dp=2", "tp=2", "fsdp=2", "fsdp=2,tp=2"])
@pytest.mark.parametrize("keep", [False, True])
def test_weights_are_rounded_but_routers_inputs_and_sums_of_gradients_are_not(layout, keep):
    def steps():
        grid = Grid(Layout.parse(layout))
        model = Mixed(grid)
        fully_shard(model, grid, gather_dtype=torch.bfloat16)
        casts, parameters = WeightCasts(model, grid, torch.bfloat16), list(model.parameters())
        total = GradientSum(model, grid, "sum", keep_gathered=keep)
        for value in (1.001, 2.001):
            with casts:
                # In bfloat16, 256 + 1 is 256.
                accumulate(total, [lambda x=x: model(torch.tensor([x]))[0] for x in (256.0, 1.0)])
                with torch.no_grad():
                    loss, seen = model(torch.tensor([1001.0]))
            total.finish()
            rounded, exact = torch.full((), value).bfloat16(), torch.full((), value)
            assert_close([w[0] for w in seen], [rounded, exact, rounded, rounded], rtol=0, atol=0)
            assert_close(loss, 1001 * sum(w.float().sum() for w in seen[:3]))
            assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
            assert model.unused.grad is None
            for gradient in gradients(model).values():
                expected = 257.0 * grid.data_size
                assert_close(gradient, torch.full(gradient.shape, expected), rtol=0, atol=0)
            model.zero_grad()
            for parameter in parameters:
                local_tensor(parameter.detach()).fill_(2.001)

    run(steps, Layout.parse(layout).world_size)


def test_casts_add_to_earlier_gradients_and_leave_the_weights_after_an_error():
    model = nn.Linear(1, 1)
    casts, weight = WeightCasts(model, Grid.alone(), torch.bfloat16), model.weight
    model.bias.requires_grad_(False)
    for _ in range(2):
        with casts:
            model(torch.ones(1).bfloat16()).backward()
    with pytest.raises(ValueError, match="does not nest"), casts, casts:
        pass
    assert model.weight is weight
    assert (weight.grad.item(), model.bias.grad) == (2, None)


def test_a_backward_after_the_casts_is_refused_since_its_gradients_would_be_lost():
    model = nn.Linear(1, 1, bias=False)
    with WeightCasts(model, Grid.alone(), torch.bfloat16):
        loss = model(torch.ones(1).bfloat16())
    with pytest.raises(ValueError, match="gradient of weight would be lost"):
        loss.backward()
