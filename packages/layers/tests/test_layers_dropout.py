"""Dropout has one process's mask in any layout, and a sound one without keys."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layers_check import check, dense_layouts, lengths, noise
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardwise.layers import MLP, Dropout
from shardwise.state import Grid, Layout, initialize, token_keys
from shardwise.testing import run


@given(st.data(), dense_layouts, st.sampled_from([0.3, 0.9]), st.sampled_from([(7,), (2, 3)]))
def test_dropout_multiplies_by_one_processs_mask(data, layout, p, features):
    x = noise(3, data.draw(lengths(layout)), *features)
    key = token_keys(1, 2, range(3), x.shape[1])
    kept = Dropout(p, site="here")(torch.ones_like(x), key) != 0
    check(
        layout,
        lambda grid: Dropout(p, site="here", grid=grid),
        lambda w, x, key: x * kept / (1 - p),
        x,
        key,
    )


@given(st.data(), dense_layouts, st.sampled_from([7, 10, 16]))
def test_dropout_inside_the_mlp_follows_global_features(data, layout, d_ff):
    x = noise(3, data.draw(lengths(layout)), 3)
    key = token_keys(1, 2, range(3), x.shape[1])
    kept = Dropout(0.5, site="dropout")(torch.ones(*key.shape, d_ff), key) != 0

    def build(grid):
        mlp = MLP(3, d_ff, torch.tanh, dropout=0.5, grid=grid)
        initialize(mlp, 0)
        return mlp

    def reference(w, x, key):
        return ((x @ w["up.weight"].T).tanh() * kept * 2) @ w["down.weight"].T

    check(layout, build, reference, x, key)


@pytest.mark.parametrize("keyed", [False, True])
def test_without_initialize_replicas_agree_and_shards_and_layers_differ(keyed):
    def masks(equal_seeds):
        if equal_seeds:
            torch.manual_seed(0)
        grid = Grid(Layout(dp=2, tp=2))
        key = token_keys(0, 0, [grid.data_rank], 4) if keyed else None
        layers = [Dropout(grid=grid), Dropout(grid=grid), Dropout(split_features=64, grid=grid)]
        return [layer(torch.ones(1, 4, 32), key).tolist() for layer in layers]

    for equal_seeds in (False, True):
        (one, two, split), peer, other_rows, _ = run(masks, 4, equal_seeds)
        assert [one, two] == peer[:2]
        assert one != two
        assert split != peer[2]
        assert one != other_rows[0]


@pytest.mark.parametrize("key", [None, token_keys(0, 0, [0], 6)])
def test_recomputation_gives_equal_gradients(key):
    mlp, x = MLP(4, 16, dropout=0.5), torch.randn(1, 6, 4, requires_grad=True)

    def gradients(call):
        torch.manual_seed(0)
        return torch.autograd.grad(call(x, key).square().sum(), [x, *mlp.parameters()])

    recomputed = gradients(lambda *inputs: checkpoint(mlp, *inputs, use_reentrant=False))
    assert all(map(torch.equal, gradients(mlp), recomputed))


def test_keys_leave_the_generator_alone_and_keyless_calls_differ():
    dropout, x = Dropout(), torch.ones(2, 8, 8)
    state = torch.get_rng_state()
    dropout(x, token_keys(0, 0, range(2), 8))
    assert torch.equal(state, torch.get_rng_state())
    assert not torch.equal(dropout(x), dropout(x))


@pytest.mark.parametrize("shape", [(), (5,), (4, 5), (0, 3, 2), (2, 3, 4, 5)])
def test_it_takes_the_place_of_torchs_on_any_shape(shape):
    x = torch.ones(shape)
    assert set(nn.Sequential(Dropout(0.5))(x).flatten().tolist()) <= {0, 2}
    assert not Dropout(1.0)(x).any()
    assert Dropout(0.5).eval()(x) is x


def test_keys_for_part_of_a_row_are_refused():
    dropout = Dropout(grid=Grid.preview(Layout(cp=2)), site=0)
    with pytest.raises(ValueError, match=r"cover whole rows, \[1, 8\] under cp=2"):
        dropout(torch.ones(1, 4, 2), token_keys(0, 0, [0], 4))
