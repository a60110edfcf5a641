"""The input of column-parallel layers, communicated once however many of them read it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise.layers._region import enter, require_rows
from shardwise.state import Grid, Overlap, autocast_dtype, first_order


class SharedInput:
    """Pass this to several `ColumnParallelLinear`s in place of `x`, `[batch, local_seq, d_model]`,
    and they share one collective in each direction.

    In backward, that collective runs while the first layer's weight gradient is computed.
    """

    def __init__(self, x: Tensor, grid: Grid) -> None:
        x = x.to(autocast_dtype(x))
        group = grid.group("tp") if grid.size("tp") > 1 else None
        self._x: Tensor | Overlap
        # The compiler orders backward by itself.
        if group and x.requires_grad and not torch.compiler.is_compiling():
            self._x = Overlap(require_rows(x), group, 1) if grid.layout.sp else Overlap(x, group)
        else:
            self._x = enter(x, grid)

    def linear(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        """`F.linear` of the input and this rank's share of a weight."""
        if isinstance(self._x, Tensor):
            return F.linear(self._x, weight, bias)
        if not torch.is_grad_enabled():
            return F.linear(self._x.value, weight, bias)
        # The same product, with the parameters' gradients in a node that backward reaches later.
        weight = weight.to(autocast_dtype(weight))
        rows = self._x.value.reshape(-1, self._x.value.shape[-1])
        offset = _offset(rows, weight, None if bias is None else bias.to(autocast_dtype(bias)))
        self._x = x = self._x.result()
        y = torch.addmm(offset, x.reshape(rows.shape), weight.detach().T)
        return y.view(*x.shape[:-1], len(weight))


def share_input(x: Tensor, grid: Grid) -> Tensor | SharedInput:
    """Without tp there is nothing to share, and hooks and stand-ins get an ordinary tensor."""
    return SharedInput(x, grid) if grid.size("tp") > 1 else x.to(autocast_dtype(x))


class _Offset(torch.autograd.Function):
    """The bias of `F.linear(x, weight, bias)`, whose backward gives the weight's gradient too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None)
        return (x.new_zeros(()) if bias is None else bias.clone()).expand(len(x), len(weight))

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None, Tensor | None]:
        (x,), (_, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return None, grad.T @ x if for_weight else None, grad.sum(0) if for_bias else None


_offset: Callable[[Tensor, Tensor, Tensor | None], Tensor] = _Offset.apply
