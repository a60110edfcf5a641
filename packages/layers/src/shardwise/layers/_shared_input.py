"""The input of column-parallel layers, communicated once however many of them read it."""

import torch.nn.functional as F
from torch import Tensor

from shardwise.layers._region import enter
from shardwise.state import Grid, autocast_dtype


class SharedInput:
    """Pass this to several `ColumnParallelLinear`s in place of `x`, `[batch, local_seq, d_model]`,
    and they share one collective in each direction."""

    def __init__(self, x: Tensor, grid: Grid) -> None:
        self._x = enter(x.to(autocast_dtype(x)), grid)

    def linear(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        """`F.linear` of the input and this rank's share of a weight."""
        return F.linear(self._x, weight, bias)
