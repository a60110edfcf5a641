"""Cut the queries of a stretch into tiles, each of which is one call of the CPU's kernel."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardwise.packing._checks import Ints

# A masked tile computes a triangle of scores in vain, so its height follows the keys that it sees.
_MIN_HEIGHT, _MAX_HEIGHT, _KEYS_PER_ROW = 128, 1024, 4


class Tile(NamedTuple):
    """Consecutive queries, and the keys that they see.

    Attributes:
        band: None if queries and keys begin at one token, and the call is causal. Otherwise the
            queries run backwards, so that the mask depends only on row + column and can be a view
            of one line. These are the sums that it lets through.
    """

    queries: slice
    keys: slice
    band: slice | None


def cut_tiles(positions: Ints, keys: int, window: int) -> tuple[Ints, tuple[Tile, ...]]:
    """Return the order in which the tiles take ascending `positions`, and the tiles."""
    order, tiles = np.arange(len(positions)), []
    gaps = np.flatnonzero(np.diff(positions) > 1) + 1
    for start, stop in pairwise([0, *gaps.tolist(), len(positions)]):
        while start < stop:
            first = int(positions[start])
            oldest, band = max(first - window + 1, 0), None
            if first == 0:
                height = min(stop, window)
            else:
                height = min(max(min(first, window) // _KEYS_PER_ROW, _MIN_HEIGHT), _MAX_HEIGHT)
                height = min(height, stop - start)
                order[start : start + height] = order[start : start + height][::-1]
                band = slice(max(first + height - oldest - window, 0), first + height - oldest)
            seen = slice(oldest, min(first + height, keys))
            tiles.append(Tile(slice(start, start + height), seen, band))
            start += height
    return order, tuple(tiles)
