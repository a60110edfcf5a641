"""Regroup the tokens of packed rows into dense batches of whole documents, and back."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from shardwise.packing._checks import Ints

# Documents between two neighbouring limits share a kernel call, padded to the longest of them.
# Past the last limit the padding would cost more than a call, so only equal lengths share one.
_SHORT_LIMITS = np.array([1, 2, 4, 8, 16, 24, 32, 48, 64])


@dataclass(frozen=True, eq=False)
class Grouping:
    """Groups of documents of like length, each a `[documents, width]` block of slots.

    A document fills its slots from the left and repeats its last token in the rest, which a
    causal function of the real slots never sees.

    Attributes:
        shapes: `(documents, width)` of each group.
        token_of_slot: `[slots]`, the index in the flattened batch that each slot reads.
        slot_of_token: `[batch * seq]`, the way back; padding points just past the last slot.
    """

    shapes: tuple[tuple[int, int], ...]
    token_of_slot: Tensor
    slot_of_token: Tensor

    def split(self, x: Tensor) -> list[Tensor]:
        """Turn `[batch, seq, ...]` into a `[documents, width, ...]` tensor for each group.

        One more group comes last: a single token of zeros, which stands for all the padding.
        """
        # One gather and one split: a slice per document would each get a full-size gradient.
        slots = x.flatten(0, 1).index_select(0, self.token_of_slot.to(x.device))
        *blocks, nothing = slots.split([count * width for count, width in self.shapes] + [0])
        groups = [b.unflatten(0, shape) for b, shape in zip(blocks, self.shapes, strict=True)]
        # Zeros made as an empty sum keep x in the graph even when there is no document.
        return [*groups, nothing.sum(0)[None, None]]

    def merge(self, groups: Iterable[Tensor]) -> Tensor:
        """Put groups shaped like those of `split` back in order, as `[batch * seq, ...]`."""
        slots = torch.cat([group.flatten(0, 1) for group in groups])
        return slots.index_select(0, self.slot_of_token.to(slots.device))


def group_by_length(starts: Ints, lengths: Ints, num_tokens: int, device: torch.device) -> Grouping:
    """Group the documents that begin at `starts` in a flattened batch of `num_tokens`."""
    size_class = np.where(lengths > _SHORT_LIMITS[-1], lengths, _SHORT_LIMITS.searchsorted(lengths))
    order = size_class.argsort(kind="stable")
    starts, lengths = starts[order], lengths[order]
    _, firsts, counts = np.unique(size_class[order], return_index=True, return_counts=True)
    group_widths = np.maximum.reduceat(lengths, firsts)

    widths = group_widths.repeat(counts)
    slots = np.arange(widths.sum())
    columns = slots - (widths.cumsum() - widths).repeat(widths)
    last_column = (lengths - 1).repeat(widths)
    token_of_slot = starts.repeat(widths) + np.minimum(columns, last_column)

    real = columns <= last_column
    slot_of_token = np.full(num_tokens, len(slots))
    slot_of_token[token_of_slot[real]] = slots[real]
    return Grouping(
        shapes=tuple(zip(counts.tolist(), group_widths.tolist(), strict=True)),
        token_of_slot=torch.as_tensor(token_of_slot, device=device),
        slot_of_token=torch.as_tensor(slot_of_token, device=device),
    )
