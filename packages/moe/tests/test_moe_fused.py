"""The fused experts against the same formula in plain autograd."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from moe_paths import PATHS, forced
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from shardwise.moe import Experts, MoE
from shardwise.state import initialize, resolve_activation

NAMES = ["gelu", "gelu_tanh", "relu", "silu", "geglu", "geglu_tanh", "reglu", "swiglu"]


def twins(name, experts, top_k):
    """By its name an activation is fused, and as a callable it is not."""
    function, gated = resolve_activation(name)
    fused = MoE(5, 7, experts, top_k, name, dtype=torch.float64)
    plain = MoE(5, 7, experts, top_k, function, experts=partial(Experts, gated=gated)).double()
    initialize(fused, 0)
    plain.load_state_dict(fused.state_dict())
    return fused, plain


def tokens(count):
    generator = torch.Generator().manual_seed(count)
    return torch.randn(count, 5, dtype=torch.float64, generator=generator).requires_grad_()


@given(st.sampled_from(NAMES), st.integers(0, 9), st.integers(1, 6), st.data())
def test_any_of_the_gradients_equal_plain_autograds_also_twice(name, count, experts, data):
    top_k, x = data.draw(st.integers(1, experts)), tokens(count)
    asked = data.draw(st.sets(st.integers(0, 4), min_size=1))

    def results(moe):
        leaves = [x, *moe.parameters()]
        wanted, y = [leaves[i % len(leaves)] for i in asked], moe(x)[0]
        return y, [torch.autograd.grad(y.sin().sum(), wanted, retain_graph=True) for _ in range(2)]

    assert_close(*map(results, twins(name, experts, top_k)), rtol=1e-12, atol=1e-12)


def test_a_backward_for_the_inputs_alone_leaves_out_the_weights_products():
    moe, x = twins("swiglu", 4, 2)[0], tokens(9)

    def flops(wanted):
        loss = moe(x)[0].sum()
        with FlopCounterMode(display=False) as counter:
            loss.backward(inputs=wanted)
        return counter.get_total_flops()

    weights = list(moe.experts.parameters())
    assert flops([x, *weights]) - flops([x]) == 3 * 2 * (9 * 2) * 5 * 7


@pytest.mark.parametrize("path", PATHS[1:])
@given(st.integers(0, 150), st.integers(1, 6), st.data())
def test_a_gpus_paths_equal_the_loop_under_any_load(path, count, experts, data):
    moe, x = twins("swiglu", experts, 1)[0], tokens(count)
    busy = torch.tensor(data.draw(st.lists(st.integers(-1, experts - 1), min_size=1, max_size=9)))
    choices = busy[torch.arange(count) % len(busy), None]

    def results():
        y = moe(x, choices=choices)[0]
        return y, torch.autograd.grad(y.sin().sum(), [x, *moe.parameters()])

    expected = results()
    with forced(path):
        assert_close(results(), expected, rtol=1e-12, atol=1e-12)
        with torch.no_grad():
            assert_close(moe(x, choices=choices)[0], expected[0], rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("path", PATHS)
def test_bfloat16_weights_with_a_float32_router_give_what_autocast_does(path):
    moe, x = twins("swiglu", 4, 2)[0].float(), tokens(9).detach().bfloat16().requires_grad_()

    def results(autocast):
        with torch.autocast("cpu", enabled=autocast):
            y = moe(x)[0]
        return y, [g.float() for g in torch.autograd.grad(y.sum(), [x, *moe.parameters()])]

    with forced(path):
        expected = results(True)
        moe.experts.bfloat16()
        assert_close(results(False), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_stays_near_float32(dtype):
    moe, x = twins("swiglu", 4, 2)[0].float(), tokens(9).detach().float().requires_grad_()

    def results(enabled):
        with torch.autocast("cpu", dtype, enabled):
            y = moe(x)[0].float()
        return y, torch.autograd.grad(y.sum(), [x, *moe.parameters()])

    assert_close(results(True), results(False), rtol=0.03, atol=0.02)


def test_a_second_derivative_is_refused():
    x = tokens(9)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(twins("swiglu", 4, 2)[0](x)[0].sum(), x, create_graph=True)


def test_an_activation_that_is_put_in_later_is_trained():
    moe = twins("relu", 4, 2)[0]
    moe.experts.activation = torch.nn.PReLU().double()
    moe(tokens(9))[0].sum().backward()
    assert moe.experts.activation.weight.grad != 0


def test_backward_keeps_two_values_for_each_pair_and_hidden_feature():
    moe, saved = MoE(64, 32, 8, 4), {}
    weights = {p.data_ptr() for p in moe.parameters()}

    def pack(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        moe(torch.randn(100, 64, requires_grad=True))
    needed = 4 * (100 * 64 + 2 * 100 * 4 * 32)
    assert needed <= sum(n for at, n in saved.items() if at not in weights) <= 1.25 * needed
