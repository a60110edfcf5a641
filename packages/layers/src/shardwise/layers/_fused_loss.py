"""The head and its loss, a chunk of tokens at a time, so that all the logits never exist at once.

It computes `objective.losses_(F.linear(hidden, weight, bias), targets)`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwise.layers._objective import Objective
from shardwise.state import at_least_float32, first_order

_Gradients = list[Tensor | None]  # of hidden, weight and bias


@dataclass(frozen=True)
class Sweep:
    """A pass over `[tokens, d_model]` hidden states, with the products in `dtype`."""

    objective: Objective
    chunk_tokens: int
    dtype: torch.dtype
    wanted: tuple[bool, ...]  # which of the gradients

    def __call__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        scale: Tensor | None,
    ) -> tuple[Tensor, _Gradients]:
        """The losses and, given `scale`, the gradients of `(losses * scale).sum()`."""
        wide = torch.promote_types(hidden.dtype, torch.float32)
        losses = hidden.new_empty(len(hidden), dtype=wide)
        gradients = [
            torch.zeros_like(x, dtype=wide)
            if x is not None and wanted and scale is not None
            else None
            for x, wanted in zip((hidden, weight, bias), self.wanted, strict=True)
        ]
        d_hidden, d_weight, d_bias = gradients
        hidden, weight = hidden.to(self.dtype), weight.to(self.dtype)
        buffer = hidden.new_empty(min(self.chunk_tokens, len(hidden)), len(weight))

        with torch.autocast(hidden.device.type, enabled=False):
            for start in range(0, len(hidden), self.chunk_tokens):
                chunk = slice(start, start + self.chunk_tokens)
                x = hidden[chunk]
                product = torch.mm(x, weight.T, out=buffer[: len(x)])
                logits = self.objective.precise(product)
                if bias is not None:
                    logits += bias
                part = None if scale is None else scale[chunk]
                losses[chunk] = self.objective.losses_(logits, targets[chunk], part)
                if scale is None:
                    continue
                d_logits = product if logits is product else product.copy_(logits)
                if d_hidden is not None:
                    d_hidden[chunk] = d_logits @ weight
                if d_weight is not None:
                    _add_product_(d_weight, d_logits.T, x)
                if d_bias is not None:
                    d_bias += logits.sum(0, dtype=wide)
        return losses, gradients


def _add_product_(total: Tensor, a: Tensor, b: Tensor) -> None:
    if total.dtype == a.dtype:
        total.addmm_(a, b)
    else:
        total += a @ b


def _normalize(scale: Tensor) -> tuple[Tensor, Tensor]:
    """Factor out the largest scale: times one over a step's tokens, float16 would underflow."""
    unit = torch.cat([scale.abs(), scale.new_full((1,), torch.finfo(scale.dtype).tiny)]).max()
    return scale / unit, unit


class _SummedLoss(torch.autograd.Function):
    """The weighted sum, and the detached losses. Backward can only scale the sum's gradients, so
    they are taken in forward, while each chunk is at hand: three products in all."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        weights: Tensor,
        sweep: Sweep,
    ) -> tuple[Tensor, Tensor]:
        scale, unit = _normalize(weights)
        losses, gradients = sweep(
            hidden, weight, bias, targets, scale if any(sweep.wanted) else None
        )
        ctx.save_for_backward(unit, *gradients)
        ctx.mark_non_differentiable(losses)
        return (losses * weights).sum(), losses

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        unit, *gradients = ctx.saved_tensors
        return *(None if g is None else g * (grad * unit) for g in gradients), None, None, None


class _TokenLosses(torch.autograd.Function):
    """A loss for each token. Backward computes the logits again: four products in all."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, sweep: Sweep
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.sweep = sweep
        return sweep(hidden, weight, bias, targets, None)[0]

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        scale, unit = _normalize(at_least_float32(grad))
        _, gradients = ctx.sweep(*ctx.saved_tensors, scale)
        return *(None if g is None else g.mul_(unit) for g in gradients), None, None


summed_loss: Callable[..., tuple[Tensor, Tensor]] = _SummedLoss.apply
token_losses: Callable[..., Tensor] = _TokenLosses.apply
