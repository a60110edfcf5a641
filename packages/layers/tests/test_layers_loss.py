"""The head and its losses against `F.cross_entropy` on whole logits."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from shardwise.layers import LMHead, cross_entropy, linear_cross_entropy
from shardwise.state import Grid, Layout, load_full_state_dict, shard_ranges
from shardwise.testing import run


@given(st.integers(1, 3), st.sampled_from([None, 1, 4]))
def test_the_fused_loss_equals_cross_entropy(tp, chunk_tokens):
    torch.manual_seed(0)
    hidden = torch.randn(2, 5, 4, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(11, 4, dtype=torch.float64, requires_grad=True)
    targets = torch.randint(11, (2, 5)).index_fill(1, torch.tensor(2), -100)
    loss = F.cross_entropy((hidden @ weight.T).flatten(0, 1), targets.flatten())
    expected = (loss, *torch.autograd.grad(loss, (hidden, weight)))

    def fused():
        head = LMHead(4, 11, grid=Grid(Layout(tp=tp)), dtype=torch.float64)
        load_full_state_dict(head, {"weight": weight})
        loss = head(hidden, targets, chunk_tokens=chunk_tokens)
        loss.backward()
        return (
            loss.detach(),
            hidden.grad,
            getattr(g := head.weight.grad, "full_tensor", lambda: g)(),
        )

    for result in run(fused, tp):
        assert_close(result, expected, rtol=1e-9, atol=1e-9)


def sharded_loss(tp, logits, target, **options):
    def on_rank():
        grid = Grid(Layout(tp=tp))
        mine = shard_ranges(len(logits), tp)[grid.rank("tp")]
        shard = logits[None, None, mine.start : mine.stop]
        targets = torch.tensor([[target]])
        return float(cross_entropy(shard, targets, vocab_size=len(logits), grid=grid, **options))

    [loss] = set(run(on_rank, tp))
    return loss


@pytest.mark.parametrize("tp", [1, 2, 4])
def test_smoothing_spreads_over_the_whole_vocabulary(tp):
    logits = torch.tensor([1 / 2, 1 / 4, 1 / 8, 1 / 8]).log()
    assert sharded_loss(tp, logits, 0, label_smoothing=0.1) == pytest.approx(0.77979, abs=1e-5)
    assert sharded_loss(tp, logits * 1000, 3) == pytest.approx(1000 * math.log(4))


def test_an_uneven_vocabulary_has_no_padding_to_count():
    assert sharded_loss(2, torch.zeros(5), 4, soft_cap=1.0) == pytest.approx(math.log(5))


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.largest = self.product_rows = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
        if op is torch.ops.aten.mm.out:
            self.product_rows += len(result)
        return result


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_fused_loss_holds_one_chunk_of_logits(reduction):
    hidden, weight = torch.randn(1, 400, 4), torch.randn(300, 4, requires_grad=True)
    targets = torch.zeros(1, 400, dtype=torch.long)
    with Shapes() as shapes:
        loss = linear_cross_entropy(hidden, weight, targets, chunk_tokens=8, reduction=reduction)
        loss.sum().backward()
    assert shapes.largest == 8 * 300


def test_the_fused_loss_skips_ignored_targets():
    targets = torch.tensor([[-100, 1, -100, 2, 3, -100]])
    with Shapes() as shapes:
        linear_cross_entropy(torch.randn(1, 6, 4), torch.randn(9, 4), targets)
    assert shapes.product_rows == 3
