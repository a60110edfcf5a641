"""The head and its losses against `F.cross_entropy` on whole logits."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from layers_check import check, dense_layouts, lengths, noise
from torch import nn
from torch.distributed import fsdp
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from shardwise.layers import LMHead, VocabParallelEmbedding, cross_entropy, linear_cross_entropy
from shardwise.state import Grid, Layout, fully_shard, shard_ranges
from shardwise.testing import assert_same_as_one_process, run

IGNORE = -7
shaping = st.fixed_dictionaries(
    {"multiplier": st.sampled_from([0.7, 1.0]), "soft_cap": st.sampled_from([1.5, None])}
)
objectives = st.fixed_dictionaries(
    {
        "label_smoothing": st.sampled_from([0.1, 0.0]),
        "z_loss": st.sampled_from([0.05, 0.0]),
        "reduction": st.sampled_from(["none", "sum", "mean"]),
        "ignore_index": st.just(IGNORE),
    }
)


def plain_logits(w, x, multiplier, soft_cap):
    weight = w["head.weight"] if "head.weight" in w else w["embedding.weight"]
    logits = (x @ weight.T + w.get("head.bias", 0)) * multiplier
    return logits if soft_cap is None else soft_cap * torch.tanh(logits / soft_cap)


def plain_loss(logits, targets, weights, label_smoothing, z_loss, reduction, ignore_index):
    """`[batch, ...]`: where there is a reduction, each row is a call of its own."""
    losses = F.cross_entropy(
        logits.mT,
        targets,
        reduction="none",
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
    )
    weights = weights * (targets != ignore_index)
    losses = (losses + z_loss * logits.logsumexp(-1) ** 2) * weights
    if reduction == "none":
        return losses
    return losses.sum(1) / (weights.sum(1).clamp(min=1e-30) if reduction == "mean" else 1)


class Top(nn.Module):
    """A head, perhaps tied, and a function of it, all inside one call for FSDP's sake."""

    def __init__(self, grid, vocab, tied, bias, **shaping):
        super().__init__()
        self.embedding = VocabParallelEmbedding(vocab, 3, grid=grid) if tied else None
        self.head = LMHead(3, vocab, bias, tied=self.embedding, grid=grid, **shaping)

    def forward(self, function):
        return function(self.head)


heads = st.fixed_dictionaries(
    {"vocab": st.sampled_from([7, 8, 11]), "tied": st.booleans(), "bias": st.booleans()}
)


@given(st.data(), dense_layouts, heads, shaping, st.sampled_from([1, 2, 5]))
def test_logits_equal_a_linear_whole_or_in_slices(data, layout, head, shaping, slices):
    check(
        layout,
        lambda grid: Top(grid, **head, **shaping),
        lambda w, x: plain_logits(w, x, **shaping),
        noise(2, data.draw(lengths(layout)), 3),
        call=lambda top, grid, x: top(lambda head: head(grid.split_tokens(x), slices=slices)),
    )


@pytest.mark.parametrize("path", ["fused", "from sharded logits"])
@given(st.data(), dense_layouts, heads, shaping, objectives, st.booleans())
def test_the_loss_equals_cross_entropy(path, data, layout, head, shaping, objective, weighted):
    x = noise(layout.data_size, data.draw(lengths(layout)), 3)
    target = st.sampled_from([*range(head["vocab"]), IGNORE, IGNORE])
    targets = torch.tensor([[data.draw(target) for _ in row] for row in x])
    chunk_tokens = data.draw(st.sampled_from([3, 1, None]))

    def call(top, grid, x, targets, weights):
        options = objective | {"weights": weights if weighted else None}

        def loss(layer):
            if path == "fused":
                return layer(grid.split_tokens(x), targets, chunk_tokens=chunk_tokens, **options)
            logits = layer(grid.split_tokens(x), gather_logits=False)
            vocab = head["vocab"]
            return cross_entropy(logits, targets, vocab_size=vocab, grid=grid, **shaping, **options)

        return top(loss) if objective["reduction"] == "none" else top(loss)[None]

    check(
        layout,
        lambda grid: Top(grid, **head, **(shaping if path == "fused" else {})),
        lambda w, x, *rows: plain_loss(plain_logits(w, x, **shaping), *rows, **objective),
        x,
        targets,
        noise(*targets.shape, seed=5).abs() if weighted else torch.ones(targets.shape),
        call=call,
    )


def test_with_no_targets_the_loss_and_every_gradient_are_zero():
    head, x = LMHead(3, 5, bias=True), torch.randn(1, 4, 3, requires_grad=True)
    loss = head(x, torch.full((1, 4), -100))
    loss.backward()
    assert not any(value.any() for value in (loss, x.grad, head.weight.grad, head.bias.grad))


@pytest.mark.parametrize("low_precision", [False, True])
def test_bfloat16_logits_give_a_float32_loss_that_is_rounded_only_on_request(low_precision):
    logits, targets = (noise(1, 9, 50) * 3).bfloat16().requires_grad_(), torch.arange(9)[None]
    loss = cross_entropy(logits, targets, low_precision=low_precision)
    exact = F.cross_entropy(logits[0].double(), targets[0])
    assert loss.dtype == torch.float32
    assert (abs(loss - exact) > 1e-5) == low_precision
    assert abs(loss - exact) < 1e-2
    assert_close(*(torch.autograd.grad(x, logits) for x in (loss, exact)), rtol=0, atol=2e-3)


def test_a_target_outside_the_vocabulary_is_refused():
    with pytest.raises(ValueError, match=r"Target 5 at \[0, 1\] is outside the vocabulary"):
        LMHead(3, 5)(torch.ones(1, 2, 3), torch.tensor([[0, 5]]))


class Tied(nn.Module):
    def __init__(self, grid):
        super().__init__()
        self.embedding = VocabParallelEmbedding(7, 3, grid=grid)
        self.head = LMHead(3, 7, tied=self.embedding, grid=grid)

    def forward(self, ids):
        return self.head(self.embedding(ids), ids.flip(1), reduction="sum")


def test_a_tied_weight_is_right_even_if_the_embedding_is_named_as_a_unit():
    def build(grid):
        model = Tied(grid)
        fully_shard(model, grid, [model.embedding, model.head])
        return model

    ids = torch.arange(6).view(2, 3)
    assert_same_as_one_process(build, lambda model, ids: model(ids), ids, "fsdp=2,tp=2")


def test_a_tied_head_outside_a_hosts_unit_is_refused_although_the_shapes_fit():
    def call():
        grid = Grid(Layout(dp=2))
        model = Tied(grid)
        for module in (model.embedding, model):
            fsdp.fully_shard(module, mesh=grid.mesh("dp", "shard"), reshard_after_forward=True)
        with pytest.raises(ValueError, match="a tied head belongs in its embedding's unit"):
            model(torch.tensor([[1, 2]]))

    run(call, 2)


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
