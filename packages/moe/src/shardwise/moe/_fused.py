"""The experts one after another, each while its tokens are in cache.

For every pair of a token t and an expert e, with the router's factor w, it computes

    y[t] += down[e] @ (w * activation(first[e] @ x[t]) * (second[e] @ x[t]))

where only gated experts have `second`. No `[pairs, d_model]` tensor ever exists, and of all that
lies between `x` and `y`, backward needs just the products with `first` and `second`.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise.moe._compat import askable, wanted_gradients
from shardwise.moe._dispatch import Assignments
from shardwise.state import Activation, autocast_dtype, first_order


def fused_experts(
    x: Tensor, pairs: Assignments, activation: Activation, inner: Sequence[Tensor], down: Tensor
) -> Tensor:
    """Map `[tokens, d_model]` to the same shape.

    Args:
        activation: a function without parameters, which returns a new tensor.
        inner: `first`, and perhaps `second`, each `[experts, d_ff, d_model]`.
    """
    x, down, *inner = (tensor.to(autocast_dtype(tensor)) for tensor in (x, down, *inner))
    inputs = map(askable, (x, pairs.weights[:, None].to(x.dtype), down, *inner))
    return _experts(pairs.tokens, pairs.counts, activation, *inputs)


class _Expert(NamedTuple):
    """One expert's views of the inputs, or of their gradients, of which any may be None."""

    tokens: Tensor  # [pairs]
    factors: Any  # [pairs, 1]
    down: Any  # [d_model, d_ff]
    inner: Sequence[Any]  # each [d_ff, d_model]
    products: Sequence[Tensor]  # each [pairs, d_ff]


def _by_expert(
    counts: list[int],
    tokens: Tensor,
    factors: Tensor | None,
    down: Tensor | None,
    inner: Sequence[Tensor | None],
    products: Sequence[Tensor],
) -> Iterator[_Expert]:
    nothing = [None] * len(counts)
    return map(
        _Expert,
        tokens.split(counts),
        nothing if factors is None else factors.split(counts),
        nothing if down is None else down.unbind(),
        zip(*(nothing if weight is None else weight.unbind() for weight in inner), strict=True),
        zip(*(product.split(counts) for product in products), strict=True),
    )


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        tokens: Tensor,
        counts: list[int],
        activation: Activation,
        x: Tensor,
        factors: Tensor,
        down: Tensor,
        *inner: Tensor,
    ) -> Tensor:
        y = torch.zeros_like(x)
        products = [x.new_empty(len(tokens), down.shape[2]) for _ in inner]
        for expert in _by_expert(counts, tokens, factors, down, inner, products):
            rows = x.index_select(0, expert.tokens)
            for weight, product in zip(expert.inner, expert.products, strict=True):
                torch.mm(rows, weight.T, out=product)
            first, *second = expert.products
            hidden = activation(first).mul_(second[0]) if second else activation(first)
            y.index_add_(0, expert.tokens, hidden.mul_(expert.factors) @ expert.down.T)
        ctx.save_for_backward(tokens, x, factors, down, *inner, *products)
        ctx.counts, ctx.activation = counts, activation
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        tokens, x, factors, down, *rest = ctx.saved_tensors
        inner, products = rest[: len(rest) // 2], rest[len(rest) // 2 :]
        wanted = zip((x, factors, down, *inner), wanted_gradients(ctx)[1:], strict=True)
        d_x, d_factors, d_down, *d_inner = (t.new_empty(t.shape) if w else None for t, w in wanted)
        d_x = None if d_x is None else d_x.zero_()
        experts = _by_expert(ctx.counts, tokens, factors, down, inner, products)
        gradients = _by_expert(ctx.counts, tokens, d_factors, d_down, d_inner, products)
        with torch.autocast(x.device.type, enabled=False):
            for expert, d in zip(experts, gradients, strict=True):
                _backward(expert, ctx.activation, x, d_y, d_x, d)
        return None, None, None, d_x, d_factors, d_down, *d_inner


def _backward(
    expert: _Expert, activation: Activation, x: Tensor, d_y: Tensor, d_x: Tensor | None, d: _Expert
) -> None:
    """Add one expert's part to `d_x`, and fill those of its gradients `d` that are not None."""
    first, *second = expert.products
    activated, slope = _value_and_slope(activation, first)
    hidden = activated * second[0] if second else activated
    d_rows = d_y.index_select(0, expert.tokens)
    d_hidden = d_rows @ expert.down
    if d.factors is not None:
        torch.sum(d_hidden * hidden, 1, keepdim=True, out=d.factors)
    if d.down is not None:
        torch.mm(d_rows.T, hidden.mul_(expert.factors), out=d.down)

    d_hidden *= expert.factors
    d_products = [slope.mul_(d_hidden)]
    if second:
        d_products = [slope.mul_(second[0]), activated.mul_(d_hidden)]
    if d_x is not None:
        torch.mm(d_products[0], expert.inner[0], out=d_rows)
        if second:
            d_rows.addmm_(d_products[1], expert.inner[1])
        d_x.index_add_(0, expert.tokens, d_rows)
    rows = torch.index_select(x, 0, expert.tokens, out=d_rows)
    for d_weight, d_product in zip(d.inner, d_products, strict=True):
        if d_weight is not None:
            torch.mm(d_product.T, rows, out=d_weight)


def _value_and_slope(activation: Activation, x: Tensor) -> tuple[Tensor, Tensor]:
    if activation is F.silu and x.itemsize >= 4:
        # One exponential serves both: the slope is s + value * (1 - s).
        value = x * (s := x.sigmoid())
        return value, s.addcmul_(value, s, value=-1).add_(value)
    with torch.enable_grad():
        value = activation(x.requires_grad_())
    return value.detach(), torch.autograd.grad(value, x, torch.ones_like(x))[0]


# The loop follows the counts, so a compiled graph would serve one batch only.
_experts: Callable[..., Tensor] = torch.compiler.disable(_Experts.apply)
