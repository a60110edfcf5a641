"""Where the documents of a batch begin and end."""

from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise.packing._checks import Ints
from shardwise.packing._grouping import Grouping, group_stretches
from shardwise.packing._varlen import Runs, find_runs


class Documents:
    """The document boundaries of a batch, worked out on first use and shared by every layer.

    A run of one non-zero value in `segment_ids` is one document. Zeros are padding and may be
    anywhere, and no document continues into the next row. Do not change the tensor afterwards.

    Args:
        segment_ids: `[batch, seq]` integers, kept as the attribute of that name.

    >>> Documents(torch.tensor([[2, 2, 1, 1, 1, 0]])).lengths
    [2, 3]
    """

    def __init__(self, segment_ids: Tensor) -> None:
        if segment_ids.ndim != 2 or segment_ids.is_floating_point():
            raise ValueError(
                "segment_ids must be integers of shape [batch, seq], "
                f"got {segment_ids.dtype} of shape {list(segment_ids.shape)}."
            )
        self.segment_ids = segment_ids
        self._groupings: dict[tuple[object, ...], Grouping] = {}
        self._runs: dict[tuple[object, ...], Runs | None] = {}

    @property
    def lengths(self) -> list[int]:
        """The number of tokens in each document, row by row and from left to right."""
        _, lengths = self._spans
        return [int(length) for length in lengths]

    @cached_property
    def position_ids(self) -> Tensor:
        """`[batch, seq]` int64, each token's index in its document, and 0 on padding."""
        columns = torch.arange(self.segment_ids.shape[1], device=self.segment_ids.device)
        run_start = (columns * _begins_run(self.segment_ids)).cummax(dim=1).values
        return (columns - run_start) * (self.segment_ids != 0)

    @cached_property
    def _spans(self) -> tuple[Ints, Ints]:
        """Each document's start in the flattened batch, and its length. The one host sync."""
        if self.segment_ids.is_meta:
            raise ValueError("Meta segment_ids have no values to find documents in: use real ones.")
        segment_ids = self.segment_ids.cpu()
        starts = np.flatnonzero(_begins_run(segment_ids).numpy())
        lengths = np.diff(starts, append=segment_ids.numel())
        real = segment_ids.flatten().numpy()[starts] != 0
        return starts[real], lengths[real]

    def _grouping(
        self, columns: Ints, window: int, same_offset: bool, device: torch.device
    ) -> Grouping:
        """The plan for queries at `columns`, cached by value: each layer brings its own copy."""
        name = (columns.tobytes(), window, same_offset, device)
        if name not in self._groupings:
            batch, seq = self.segment_ids.shape
            self._groupings[name] = group_stretches(
                self._spans, (batch, seq), columns, window, same_offset, device
            )
        return self._groupings[name]

    def _varlen_runs(self, columns: Ints, window: int, device: torch.device) -> Runs | None:
        name = (columns.tobytes(), window, device)
        if name not in self._runs:
            batch, seq = self.segment_ids.shape
            self._runs[name] = find_runs(self._spans, (batch, seq), columns, window, device)
        return self._runs[name]

    def _keys_seen(self, column: int, window: int) -> Ints:
        """`[batch]`, how many keys the token at `column` of each row attends to."""
        batch, seq = self.segment_ids.shape
        starts, lengths = self._spans
        rows, firsts = np.divmod(starts, seq)
        covers = (firsts <= column) & (column < firsts + lengths)
        seen = np.zeros(batch, np.int64)
        seen[rows[covers]] = np.minimum(column + 1 - firsts[covers], window)
        return seen


def _begins_run(segment_ids: Tensor) -> Tensor:
    """`[batch, seq]`, true at the first token of each run of equal values."""
    changes = segment_ids[:, 1:] != segment_ids[:, :-1]
    return F.pad(changes, (1, 0), value=True)[:, : segment_ids.shape[1]]
