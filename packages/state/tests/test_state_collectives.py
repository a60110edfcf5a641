"""Each collective, and its backward, against the same arithmetic on one process."""

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from shardwise.state import collectives
from shardwise.testing import run


def noise(seed, *shape):
    """Not contiguous, because gloo silently mistreats such tensors."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(*shape, 2, dtype=torch.float64, generator=generator)[..., 0]


def apply(collective, inputs, gradients):
    def on_rank():
        x = inputs[dist.get_rank()].requires_grad_()
        y = collective(x, dist.group.WORLD)
        y.backward(gradients[dist.get_rank()])
        return y.detach(), x.grad

    return [list(values) for values in zip(*run(on_rank, len(inputs)), strict=True)]


def assert_transposes(forward, backward, inputs, outputs):
    """`forward` maps the ranks' inputs to outputs, and so does the backward of `backward`."""
    assert_close(apply(forward, inputs, outputs)[0], outputs)
    assert_close(apply(backward, outputs, inputs)[1], outputs)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=3), st.sampled_from([0, 1, -1]))
def test_each_collective_is_the_backward_of_its_partner(sizes, dim):
    count = len(sizes)
    wholes = [noise(rank, sum(sizes), 2).movedim(0, dim) for rank in range(count)]
    shared, slices = [wholes[0]] * count, list(wholes[0].split(sizes, dim))
    split, gather, all_gather, reduce_scatter = (
        lambda x, group, name=name: getattr(collectives, name)(x, group, dim, sizes)
        for name in ("split", "gather", "all_gather", "reduce_scatter")
    )
    assert_transposes(collectives.copy, collectives.reduce, shared, shared)
    assert_transposes(collectives.reduce, collectives.copy, wholes, [sum(wholes)] * count)
    assert_transposes(split, gather, shared, slices)
    assert_transposes(gather, split, slices, shared)
    assert_transposes(all_gather, reduce_scatter, slices, shared)
    assert_transposes(reduce_scatter, all_gather, wholes, list(sum(wholes).split(sizes, dim)))


@given(st.lists(st.lists(st.integers(0, 2), min_size=3, max_size=3), min_size=3, max_size=3))
def test_all_to_all_takes_uneven_and_empty_parts_there_and_gradients_back(table):
    inputs = [noise(rank, sum(row), 2) for rank, row in enumerate(table)]
    parts = [x.split(row) for x, row in zip(inputs, table, strict=True)]
    outputs = [torch.cat(column) for column in zip(*parts, strict=True)]

    def exchange(x, group):
        rank = group.rank()
        return collectives.all_to_all(x, group, table[rank], [row[rank] for row in table])

    assert_close(apply(exchange, inputs, outputs), [outputs, inputs])


def test_an_uneven_length_without_sizes_is_refused():
    def scatter():
        with pytest.raises(ValueError, match="3 does not split evenly over 2 ranks"):
            collectives.reduce_scatter(torch.ones(3), dist.group.WORLD)

    run(scatter, 2)


def test_compiled_collectives_have_the_gradients_of_eager_ones():
    names = ["copy", "reduce", "split", "gather", "all_gather", "reduce_scatter", "all_to_all"]

    def on_rank():
        group = dist.group.WORLD

        def each(inputs):
            pairs = zip(names, inputs, strict=True)
            return sum(getattr(collectives, name)(2 * x, group).sin().sum() for name, x in pairs)

        x = torch.randn(len(names), 4, dtype=torch.float64, requires_grad=True)
        compiled = torch.compile(each, backend="aot_eager")
        eager, found = (torch.autograd.grad(f(x.unbind()), x) for f in (each, compiled))
        assert_close(found, eager, rtol=1e-12, atol=1e-12)

    run(on_rank, 2)
