"""Cross-entropy over a vocabulary that is cut over tp, from logits or from hidden states."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from shardwise.layers._embedding import check_ids, vocab_shard
from shardwise.layers._fused_loss import Sweep, summed_loss, token_losses
from shardwise.layers._objective import Objective
from shardwise.layers._region import enter
from shardwise.state import Grid, autocast_dtype, collectives, first_order, local_tensor

Reduction = Literal["mean", "sum", "none"]

# The logits in one chunk of the fused loss: enough for the products to run at full speed.
_CHUNK_LOGITS_CPU = 2**23
_CHUNK_LOGITS_GPU = 2**28


@torch.compiler.disable  # type: ignore[untyped-decorator]
def cross_entropy(
    logits: Tensor,
    targets: Tensor,
    *,
    vocab_size: int | None = None,
    weights: Tensor | None = None,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    multiplier: float = 1.0,
    soft_cap: float | None = None,
    low_precision: bool = False,
    grid: Grid | None = None,
) -> Tensor:
    """The cross-entropy of sharded logits, in at least float32, equal on ranks that share a row.

    Args:
        logits: `[batch, seq / cp, vocab / tp]`. For whole logits leave out `grid`.
        targets: whole rows, `[batch, seq]`, already shifted.
        vocab_size: the whole vocabulary's size, needed under tp.
        weights: `[batch, seq]`, a constant factor on each token's loss.
        reduction: `"none"` gives `[batch, seq]`, with zeros at ignored targets. `"mean"` divides
            the sum over this call's rows by their targets' number, or total weight, and is zero
            without any. To add up ranks or micro-batches, divide `"sum"` by the step's count.
        z_loss: the factor on `logsumexp(logits) ** 2`, added to each token's loss.
        multiplier, soft_cap: the logits become `soft_cap * tanh(multiplier * logits / soft_cap)`.
        low_precision: exponentiate 16-bit logits as they are, which saves memory and costs digits.
    """
    grid = grid or Grid.alone()
    if vocab_size is None and grid.size("tp") > 1:
        raise ValueError("Under tp, cross_entropy needs the whole vocabulary's vocab_size.")
    vocab_size = vocab_size or logits.shape[-1]
    objective = Objective(
        grid, vocab_size, label_smoothing, z_loss, multiplier, soft_cap, low_precision
    )
    _check_shard("logits", logits.shape[-1], objective)
    tokens = _Targets(targets, weights, reduction, ignore_index, logits, objective)
    losses = _logit_losses(tokens.select(logits), tokens.targets, objective)
    if reduction == "none":
        return tokens.spread(losses * tokens.weights)
    return tokens.total((losses * tokens.weights).sum())


@torch.compiler.disable  # type: ignore[untyped-decorator]
def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    weights: Tensor | None = None,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    multiplier: float = 1.0,
    soft_cap: float | None = None,
    low_precision: bool = False,
    chunk_tokens: int | None = None,
    with_losses: bool = False,
    grid: Grid | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`cross_entropy(F.linear(hidden, weight, bias), targets)`, without holding all the logits.

    Ignored targets cost nothing. The other options are those of `cross_entropy`.

    Args:
        hidden: `[batch, local_seq, d_model]`.
        weight, bias: those of an `LMHead` or an embedding, `[vocab, d_model]` and `[vocab]`.
        chunk_tokens: how many tokens' logits exist at a time. By default that many make 32 MiB on
            the CPU and 1 GiB on a GPU.
        with_losses: also return each token's loss, `[batch, seq]`, unweighted and detached.
    """
    grid = grid or Grid.alone()
    objective = Objective(
        grid, len(weight), label_smoothing, z_loss, multiplier, soft_cap, low_precision
    )
    if chunk_tokens is None:
        budget = _CHUNK_LOGITS_CPU if hidden.is_cpu else _CHUNK_LOGITS_GPU
        chunk_tokens = max(budget * grid.size("tp") // len(weight), 1)
    elif chunk_tokens < 1:
        raise ValueError(f"chunk_tokens={chunk_tokens} must be at least 1.")
    weight, bias = local_tensor(weight, grid), None if bias is None else local_tensor(bias)
    _check_shard("weight", len(weight), objective)

    hidden = enter(hidden, grid)
    tokens = _Targets(targets, weights, reduction, ignore_index, hidden, objective)
    inputs = (tokens.select(hidden), weight, bias)
    wanted = tuple(torch.is_grad_enabled() and x is not None and x.requires_grad for x in inputs)
    sweep = Sweep(objective, chunk_tokens, autocast_dtype(hidden), wanted)
    if reduction == "none":
        losses = token_losses(*inputs, tokens.targets, sweep)
        loss = tokens.spread(losses * tokens.weights)
    else:
        total, losses = summed_loss(*inputs, tokens.targets, tokens.weights, sweep)
        loss = tokens.total(total)
    return (loss, tokens.spread(losses.detach())) if with_losses else loss


def _check_shard(what: str, size: int, objective: Objective) -> None:
    if size != (mine := len(vocab_shard(objective.vocab_size, objective.grid))):
        raise ValueError(
            f"This rank's shard of a vocabulary of {objective.vocab_size} has {mine} ids under "
            f"{objective.grid.layout}, but its {what} has {size}. Pass the grid that the head was "
            "built on."
        )


class _Targets:
    """This rank's tokens that have a target, and the way from their losses back to whole rows."""

    def __init__(
        self,
        targets: Tensor,
        weights: Tensor | None,
        reduction: Reduction,
        ignore_index: int,
        inputs: Tensor,
        objective: Objective,
    ) -> None:
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction={reduction!r} must be 'mean', 'sum' or 'none'.")
        if weights is not None and (weights.shape != targets.shape or weights.requires_grad):
            raise ValueError(
                f"weights must be constants of the targets' shape {list(targets.shape)}. For "
                "weights with a gradient, multiply the result of reduction='none'."
            )
        self.grid = grid = objective.grid
        counted = targets != ignore_index
        check_ids("Target", targets * counted, objective.vocab_size)
        dtype = torch.promote_types(inputs.dtype, torch.float32)
        weights = counted.to(dtype) if weights is None else weights.to(dtype).where(counted, 0)
        self.divisor = weights.sum() if reduction == "mean" else weights.new_ones(())

        mine = grid.split_tokens(targets, sp=False)
        if mine.shape != inputs.shape[:-1]:
            raise ValueError(
                f"Targets of shape {list(targets.shape)} don't match {list(inputs.shape[:-1])} "
                f"tokens under {grid.layout}: every rank passes the targets of whole rows."
            )
        self.shape = mine.shape
        self.index = (mine != ignore_index).flatten().nonzero()[:, 0]
        self.targets = mine.flatten()[self.index].long()
        self.weights = grid.split_tokens(weights, sp=False).flatten()[self.index]

    def select(self, x: Tensor) -> Tensor:
        """`[batch, seq / cp, features]` to a new `[tokens, features]`."""
        return x.flatten(0, -2).index_select(0, self.index)

    def spread(self, losses: Tensor) -> Tensor:
        """`[tokens]` to `[batch, seq]`."""
        rows = losses.new_zeros(self.shape.numel()).index_copy(0, self.index, losses)
        return self.grid.gather_tokens(rows.view(self.shape), sp=False)

    def total(self, weighted_sum: Tensor) -> Tensor:
        total = collectives.reduce(weighted_sum, self.grid.group("cp"))
        return total / self.divisor.where(self.divisor != 0, 1)


class _LogitLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, objective: Objective) -> Tensor:
        # `logits` is the copy that `select` made and nothing else reads, so it may be overwritten.
        work = objective.precise(logits.detach())
        ones = torch.ones_like(targets, dtype=torch.promote_types(work.dtype, torch.float32))
        losses = objective.losses_(work, targets, ones if ctx.needs_input_grad[0] else None)
        ctx.save_for_backward(work)
        return losses

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (gradient,) = ctx.saved_tensors
        return torch.mul(gradient, grad[:, None], out=torch.empty_like(gradient)), None, None


_logit_losses: Callable[..., Tensor] = _LogitLosses.apply
