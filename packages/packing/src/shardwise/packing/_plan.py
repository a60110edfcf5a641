"""Decide which documents share a row, from their lengths alone."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import ArrayLike

from shardwise.packing._best_fit import best_fit_decreasing
from shardwise.packing._checks import Ints, whole_number, whole_numbers

Overflow = Literal["error", "split", "truncate", "drop"]


class Piece(NamedTuple):
    """The tokens `start:stop` of a document: all of it, unless it was split or truncated."""

    document: int
    start: int
    stop: int


class _Pieces(NamedTuple):
    """Many pieces, as columns."""

    documents: Ints
    starts: Ints
    lengths: Ints


@dataclass(frozen=True, eq=False)
class RowPlan:
    """A sequence of rows, each a list of document indices. Made by `plan_rows`.

    Attributes:
        capacity: The tokens that a row holds.
        num_tokens: The tokens placed in rows.
        lost_tokens: The tokens left out by truncating or dropping.
        long_documents: The documents longer than a row, so split, truncated or dropped.
        empty_documents: The documents skipped because they have no tokens.
    """

    capacity: int
    num_tokens: int
    lost_tokens: int
    long_documents: int
    empty_documents: int
    _pieces: _Pieces = field(repr=False)
    # Row r holds the pieces _order[_offsets[r] : _offsets[r + 1]].
    _order: Ints = field(repr=False)
    _offsets: Ints = field(repr=False)

    @property
    def num_rows(self) -> int:
        """The number of rows, none of them empty."""
        return len(self._offsets) - 1

    @property
    def fill(self) -> float:
        """The share of the rows that is not padding, or 0 without rows."""
        return self.num_tokens / (self.num_rows * self.capacity) if self.num_rows else 0.0

    def pieces(self, row: int) -> list[Piece]:
        """Return which tokens of which documents make up `row`, from left to right."""
        chosen = self._piece_indices(row)
        columns = (column[chosen].tolist() for column in self._pieces)
        return [Piece(index, start, start + n) for index, start, n in zip(*columns, strict=True)]

    def __getitem__(self, row: int) -> list[int]:
        return [int(index) for index in self._pieces.documents[self._piece_indices(row)]]

    def __iter__(self) -> Iterator[list[int]]:
        return (self[row] for row in range(self.num_rows))

    def __len__(self) -> int:
        return self.num_rows

    def _piece_indices(self, row: int) -> Ints:
        if not -self.num_rows <= row < self.num_rows:
            raise IndexError(f"Row {row} is outside a plan of {self.num_rows} rows.")
        row %= self.num_rows
        return self._order[self._offsets[row] : self._offsets[row + 1]]


def plan_rows(lengths: ArrayLike, capacity: int, overflow: Overflow = "error") -> RowPlan:
    """Pack documents into few rows by best-fit decreasing. Empty ones are skipped and counted.

    Args:
        lengths: The number of tokens in each document.
        capacity: The number of tokens that a row holds.
        overflow: What becomes of a document longer than a row. `"error"` raises, `"split"` cuts it
            into full rows and a remainder, `"truncate"` keeps its first `capacity` tokens, and
            `"drop"` leaves it out.

    >>> list(plan_rows([3, 3, 2, 4, 1], capacity=5))
    [[3, 4], [0, 2], [1]]
    """
    sizes = whole_numbers("lengths", lengths)
    capacity = whole_number("capacity", capacity)
    if overflow not in get_args(Overflow):
        raise ValueError(f"overflow must be one of {get_args(Overflow)}, got {overflow!r}.")
    long = np.flatnonzero(sizes > capacity)
    if overflow == "error" and len(long):
        raise ValueError(
            f"Document {long[0]} has {sizes[long[0]]} tokens but a row holds {capacity} "
            f"({len(long)} of {len(sizes)} documents too long, the longest {sizes.max()} tokens); "
            "use longer rows, or overflow='split', 'truncate' or 'drop'."
        )
    pieces = _cut(sizes, long, capacity, overflow)
    order, offsets = best_fit_decreasing(pieces.lengths, capacity)
    num_tokens = int(pieces.lengths.sum())
    return RowPlan(
        capacity=capacity,
        num_tokens=num_tokens,
        lost_tokens=int(sizes.sum()) - num_tokens,
        long_documents=len(long),
        empty_documents=len(sizes) - int(np.count_nonzero(sizes)),
        _pieces=pieces,
        _order=order,
        _offsets=offsets,
    )


def _cut(lengths: Ints, long: Ints, capacity: int, overflow: Overflow) -> _Pieces:
    """Turn documents into non-empty pieces that fit in a row; `long` lists those that do not."""
    kept = lengths.copy()
    kept[long] = 0 if overflow == "drop" else capacity
    documents = np.flatnonzero(kept)
    heads = _Pieces(documents, np.zeros(len(documents), np.int64), kept[documents])
    if overflow != "split":
        return heads
    extra = (lengths[long] - 1) // capacity
    owners = long.repeat(extra)
    starts = (np.arange(len(owners)) - (extra.cumsum() - extra).repeat(extra) + 1) * capacity
    tails = _Pieces(owners, starts, np.minimum(lengths[owners] - starts, capacity))
    return _Pieces(*(np.concatenate(columns) for columns in zip(heads, tails, strict=True)))
