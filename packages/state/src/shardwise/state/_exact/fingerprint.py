"""A hash of a model's weights that no layout changes.

Each element's bits are multiplied by an odd number that follows from its name and global index, and
the products are added modulo 2^64. So shards hash apart, and no change to one element goes unseen.
"""

import torch
from torch import Tensor

from shardwise.state import collectives
from shardwise.state._exact.fixed_point import chunk_size
from shardwise.state._exact.replicas import replicas
from shardwise.state._exact.setup import is_exact
from shardwise.state._parameters.model import Model, held_parameters, one_process
from shardwise.state._parameters.shards import local_ranges, local_tensor
from shardwise.state._random.draws import digest, fold_key
from shardwise.state._topology.grid import Grid


@torch.no_grad()
def fingerprint(model: Model, grid: Grid | None = None, *, gradients: bool = False) -> str:
    """16 hex digits that are equal if the weights' bits are, in any layout. All ranks call this.

    Parameters and persistent buffers count, with every replica: one that differs from the others
    changes it. The host waits.

    Args:
        gradients: hash those in the weights' place, after `sync_gradients`.
    """
    grid = grid or one_process(held_parameters(model))
    total = torch.zeros((), dtype=torch.int64, device=grid.device)
    for name, tensor, first, copies in replicas(model, grid, remember=is_exact(model)):
        if (hashed := tensor.grad if gradients else tensor) is not None:
            weight = 3 - 2 * copies if first else 2  # These add up to 1, and none is 0.
            total += weight * _hashed(name, hashed).to(grid.device)
    return f"{int(collectives.reduce(total, grid.group('world'))) % 2**64:016x}"


def _hashed(name: str, tensor: Tensor) -> Tensor:
    shard, ranges = local_tensor(tensor).detach(), local_ranges(tensor) or [range(1)]
    total = shard.new_zeros((), dtype=torch.int64)
    if not shard.numel():
        return total
    # A float64 is two words: two changes to the top bit of whole int64s would cancel.
    word = {1: torch.int8, 2: torch.int16}.get(shard.itemsize, torch.int32)
    words, last = shard.itemsize // word.itemsize, ranges[-1]
    ranges[-1] = range(last.start * words, last.stop * words)
    *leading, columns = (
        fold_key(digest(name, dim), torch.arange(x.start, x.stop, device=shard.device)) | 1
        for dim, x in enumerate(ranges)
    )
    rows = columns.new_ones(1)
    for factors in leading:
        rows = (rows[:, None] * factors).flatten()
    bits = shard.contiguous().flatten().view(word).view(len(rows), -1)
    size = max(chunk_size(bits) // len(columns), 1)
    for block, factors in zip(bits.split(size), rows.split(size), strict=True):
        total += ((block * columns).sum(1) * factors).sum()
    return total
