"""Cut the queries of a stretch into tiles, each of which is one call of a fused kernel."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardwise.packing._checks import Ints

# A masked tile computes a triangle of scores in vain, so its height follows the keys that it sees.
_MIN_HEIGHT, _MAX_HEIGHT, _KEYS_PER_ROW = 128, 1024, 4


class Tile(NamedTuple):
    """`height` consecutive queries, the latest of which is at the last of `keys`.

    If `causal`, queries and keys are the same tokens, in order. Otherwise the queries run
    backwards: the mask then depends only on row + column, so it can be a view of one line.
    """

    height: int
    keys: slice
    causal: bool


def cut_tiles(positions: Ints, window: int) -> tuple[Ints, tuple[Tile, ...]]:
    """Return the order in which the tiles take ascending `positions`, and the tiles."""
    order, tiles = np.arange(len(positions)), []
    gaps = np.flatnonzero(np.diff(positions) > 1) + 1
    for start, stop in pairwise([0, *gaps.tolist(), len(positions)]):
        while start < stop:
            first = int(positions[start])
            if first == 0:
                height = min(stop, window)
            else:
                height = min(max(min(first, window) // _KEYS_PER_ROW, _MIN_HEIGHT), _MAX_HEIGHT)
                height = min(height, stop - start)
                order[start : start + height] = order[start : start + height][::-1]
            tiles.append(
                Tile(height, slice(max(first - window + 1, 0), first + height), first == 0)
            )
            start += height
    return order, tuple(tiles)
