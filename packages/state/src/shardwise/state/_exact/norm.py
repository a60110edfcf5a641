"""A norm whose bits don't depend on how the elements are cut into shards."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.state import collectives
from shardwise.state._compute.precision import at_least_float32
from shardwise.state._exact.fixed_point import FixedPoint, chunks, extremes
from shardwise.state._topology.grid import Grid

_SQUARES = FixedPoint(top=0, bits=21, digits=3)  # of up to 4e12 elements, over the largest one's


def squared_norm(shards: Sequence[Tensor], grid: Grid, device: torch.device) -> Tensor:
    """The sum of the squares in all ranks' `shards`, in float64. All ranks call this."""
    zero = torch.zeros(1, dtype=torch.float64, device=device)
    # A maximum over ranks may drop a NaN, but never an infinity.
    peak = torch.cat([zero, *map(extremes, shards)]).abs().max().nan_to_num(torch.inf, torch.inf)
    if grid.size("world") > 1:
        dist.all_reduce(peak, dist.ReduceOp.MAX, grid.group("world"))
    # A power of two above the peak, as far as float32 has its inverse.
    bound = peak.clamp(2.0**-100, 2.0**100)
    unit = bound / bound.frexp().mantissa
    inverse, total = unit.reciprocal(), peak.new_zeros(_SQUARES.digits, dtype=torch.int64)
    for part in (part for shard in shards for part in chunks(shard.flatten())):
        squares = (at_least_float32(part) * inverse).square_()
        total += torch.stack([digit.sum() for digit in _SQUARES.split(squares)])
    squared = _SQUARES.join(collectives.reduce(total, grid.group("world"))) * unit.square()
    return squared.where(peak < unit, torch.nan)
