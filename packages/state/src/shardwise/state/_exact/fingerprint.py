"""A hash of a model's weights that no layout changes.

Each element's bits are multiplied by an odd number that follows from its name and global index, and
the products are added modulo 2^64. So shards hash apart, and no change to one element goes unseen.
"""

import torch
from torch import Tensor

from shardwise.state import collectives
from shardwise.state._exact.account import account_of
from shardwise.state._exact.fixed_point import chunk_size
from shardwise.state._exact.replicas import find_replicas
from shardwise.state._parameters.model import Model, held_parameters, one_process
from shardwise.state._parameters.shards import local_ranges, local_tensor
from shardwise.state._random.draws import digest, fold_key
from shardwise.state._topology.grid import Grid


@torch.no_grad()
def fingerprint(model: Model, grid: Grid | None = None, *, gradients: bool = False) -> str:
    """16 hex digits that are equal if the parameters' bits are, in any layout. All ranks call this.

    Every replica counts, so one that differs from the others changes it. The host waits.

    Args:
        gradients: hash those in the parameters' place, after `sync_gradients`.
    """
    held = held_parameters(model, grid)
    grid = grid or one_process(held)
    known = [account.replica for x in held if (account := account_of(x.parameter))]
    total = torch.zeros((), dtype=torch.int64, device=grid.device)
    for item, replica in zip(held, known or find_replicas(held, grid), strict=True):
        if (tensor := item.parameter.grad if gradients else item.parameter) is not None:
            # These add up to 1, and none is 0.
            weight = 3 - 2 * replica.copies if replica.first else 2
            total += weight * _hashed(item.name, tensor).to(grid.device)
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
