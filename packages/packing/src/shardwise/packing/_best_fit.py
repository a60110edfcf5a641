"""Best-fit decreasing, at a cost in Python that follows the distinct lengths, not the items."""

from bisect import bisect_left, insort
from typing import NamedTuple

import numpy as np

from shardwise.packing._checks import Ints


class _Run(NamedTuple):
    """Consecutive rows that have been filled alike, with `held` items each."""

    first: int
    rows: int
    held: int


class _OpenRows:
    """Runs of rows, by the space they have left."""

    def __init__(self) -> None:
        self._spaces: list[int] = []
        self._runs: dict[int, list[_Run]] = {}

    def add(self, space: int, run: _Run) -> None:
        if space == 0 or run.rows == 0:
            return
        if space not in self._runs:
            insort(self._spaces, space)
            self._runs[space] = []
        self._runs[space].append(run)

    def take_tightest(self, length: int) -> tuple[int, _Run]:
        """Remove a run with the least space that still fits `length`, and return both."""
        index = bisect_left(self._spaces, length)
        space = self._spaces[index]
        run = self._runs[space].pop()
        if not self._runs[space]:
            del self._runs[space], self._spaces[index]
        return space, run


def best_fit_decreasing(lengths: Ints, capacity: int) -> tuple[Ints, Ints]:
    """Pack items with `0 < lengths <= capacity`: longest first, each into the tightest row.

    Returns:
        `order` and `offsets`: row `r` holds the items `order[offsets[r] : offsets[r + 1]]`.
    """
    # NumPy's stable sort is a radix sort up to 16 bits, which covers the usual capacities.
    longest_first = (capacity - lengths.astype(np.min_scalar_type(capacity))).argsort(kind="stable")
    distinct, counts = _histogram(lengths, capacity)
    first, rows, held, added = _place(distinct[::-1], counts[::-1], capacity).T

    # A visit is one row taking items of one length. In order, visits use up `longest_first`.
    visited = _ranges(first, rows)
    taken = added.repeat(rows)
    row_sizes = np.bincount(visited, weights=taken).astype(np.int64)
    offsets = np.concatenate([[0], row_sizes.cumsum()])
    order = np.empty_like(longest_first)
    order[_ranges(offsets[visited] + held.repeat(rows), taken)] = longest_first
    return order, offsets


def _histogram(lengths: Ints, capacity: int) -> tuple[Ints, Ints]:
    """The distinct lengths, rising, and the number of items of each."""
    if capacity > len(lengths):  # a bin for every length would cost more than a sort
        return np.unique(lengths, return_counts=True)
    counts = np.bincount(lengths)
    return counts.nonzero()[0], counts[counts > 0]


def _place(lengths: Ints, counts: Ints, capacity: int) -> Ints:
    """Place `counts[i]` items of each of the falling `lengths[i]`, a run of rows at a time.

    Returns:
        `[placements, 4]`: a `_Run` as it was, and the number of items added to each of its rows.
    """
    open_rows = _OpenRows()
    open_rows.add(capacity, _Run(first=0, rows=int(counts.sum()), held=0))
    placements = []
    for length, count in zip(lengths.tolist(), counts.tolist(), strict=True):
        while count:
            space, (first, available, held) = open_rows.take_tightest(length)
            # The tightest row stays the tightest for as long as this length fits in it.
            added = min(space // length, count)
            rows = min(available, count // added)
            placements.append((first, rows, held, added))
            open_rows.add(space - added * length, _Run(first, rows, held + added))
            open_rows.add(space, _Run(first + rows, available - rows, held))
            count -= rows * added
    return np.array(placements, np.int64).reshape(-1, 4)


def _ranges(starts: Ints, sizes: Ints) -> Ints:
    """Concatenate `range(start, start + size)` for each start and size."""
    values: Ints = (starts - (sizes.cumsum() - sizes)).repeat(sizes)
    values += np.arange(len(values))
    return values
