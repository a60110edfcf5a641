"""Experts as one batched matmul, for a device that has no grouped one.

Each expert's pairs are padded to whole tiles, and each tile gets a copy of its expert's weight. No
routing needs more than `pairs / size + experts` tiles, so the host need not know it.
"""

import torch
from torch import Tensor

from shardwise.moe._dispatch.pairs import Pairs

_ALIGNMENT = 16
_COPY_ROWS = 256  # copying a weight takes a GPU about as long as a matmul with this many rows


def in_tiles(pairs: Pairs) -> tuple[Pairs, Tensor]:
    """`pairs` with spare ones that fill each expert's last tile, and the expert of each tile."""
    total, experts, device = pairs.tokens.shape[0], len(pairs.ends), pairs.ends.device
    size = _tile_size(total // experts)
    count = min(total, (total + experts * (size - 1)) // size)

    ends = pairs.ends.long()
    counts = ends.diff(prepend=ends.new_zeros(1))
    padding = -counts % size
    shifts = padding.cumsum(0) - padding
    firsts = size * torch.arange(count, device=device)
    # On a GPU, torch 2.11 can't compile a search in a slice.
    owners = torch.searchsorted(ends + shifts + padding, firsts, right=True).clamp(max=experts - 1)

    sources = (firsts - shifts[owners])[:, None] + torch.arange(size, device=device)
    real = (sources < ends[owners, None]).flatten()
    sources = sources.flatten().where(real, 0)
    places = pairs.places + shifts[pairs.experts[pairs.places]]
    tiled = pairs._replace(
        tokens=pairs.tokens[sources],
        experts=pairs.experts[sources],
        weights=pairs.weights.index_select(0, sources).where(real, 0),
        key=None if pairs.key is None else pairs.key[sources],
        real=real,
        places=places.where(pairs.places >= 0, -1),
    )
    return tiled, owners


def tiled_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Apply `[tiles, out, in]` to the rows of those tiles."""
    tiles = x.unflatten(0, (len(weight), len(x) // max(len(weight), 1)))
    return torch.bmm(tiles, weight.mT).flatten(0, 1)


def _tile_size(load: int) -> int:
    """Large tiles waste rows and small ones copy weights. The cheapest do as much of each."""
    size = _ALIGNMENT
    # Past half of an expert's even load, the padding would take too much memory.
    while 2 * size * size <= _COPY_ROWS * load and 4 * size <= load:
        size *= 2
    return size
