"""Regroup the queries of packed rows, and the keys that they see, into dense batches.

The unit is a *stretch*: queries of one document whose keys adjoin, together with those keys. It is
the whole document unless only some positions are queried. No key belongs to two stretches.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from shardwise.packing._checks import Ints
from shardwise.packing._tiles import Tile, cut_tiles

# Documents between two neighbouring limits share a kernel call, padded to the longest of them.
# Past the last limit the padding would cost more than a call, so only equal lengths share one.
_SHORT_LIMITS = np.array([1, 2, 4, 8, 16, 24, 32, 48, 64])
# So few queries can afford a mask each, which lets unlike stretches share a call.
_FEW_QUERIES = 8
_WHOLE, _FEW, _RUNS = range(3)


@dataclass(frozen=True, eq=False)
class Group:
    """Stretches that share their kernel calls. Short ones repeat their last query and key.

    Attributes:
        tokens: `[stretches, queries]`, each query's index in the flattened whole batch.
        positions: `[stretches, queries]`, the slot of each query's own key.
        keys: The number of key slots of each stretch.
        offset: The position in its document of the first stretch's first key.
        tiles: The calls, in the order of the queries; none if each stretch needs its own mask.
    """

    tokens: Ints
    positions: Ints
    keys: int
    offset: int
    tiles: tuple[Tile, ...]


@dataclass(frozen=True, eq=False)
class Grouping:
    """The groups of a batch, and the indices that lead there and back.

    Attributes:
        query_of_slot, key_of_slot: The index in the flattened input that each slot reads.
        slot_of_query: `[batch * queries]`, the way back; padding points just past the last slot.
    """

    groups: tuple[Group, ...]
    query_of_slot: Tensor
    key_of_slot: Tensor
    slot_of_query: Tensor

    def split(self, query: Tensor, key: Tensor, value: Tensor) -> list[tuple[Tensor, ...]]:
        """Turn three `[batch, tokens, ...]` into three `[stretches, slots, ...]` for each group.

        One more group comes last: a single token of zeros, which stands for all the padding.
        """
        query_shapes = [group.tokens.shape for group in self.groups]
        key_shapes = [(len(group.tokens), group.keys) for group in self.groups]
        queries = _gather(query, self.query_of_slot, query_shapes)
        keys, values = (_gather(x, self.key_of_slot, key_shapes) for x in (key, value))
        return list(zip(queries, keys, values, strict=True))

    def merge(self, groups: Iterable[Tensor]) -> Tensor:
        """Put groups shaped like the queries of `split` in order, as `[batch * queries, ...]`."""
        slots = torch.cat([group.flatten(0, 1) for group in groups])
        return slots.index_select(0, self.slot_of_query)


def _gather(x: Tensor, index: Tensor, shapes: list[tuple[int, int]]) -> list[Tensor]:
    # One gather and one split: a slice per document would each get a full-size gradient.
    slots = x.flatten(0, 1).index_select(0, index)
    *blocks, nothing = slots.split([count * width for count, width in shapes] + [0])
    groups = [block.unflatten(0, shape) for block, shape in zip(blocks, shapes, strict=True)]
    # Zeros made as an empty sum keep x in the graph even when there is no document.
    return [*groups, nothing.sum(0)[None, None]]


def group_stretches(
    spans: tuple[Ints, Ints],
    shape: tuple[int, int],
    columns: Ints,
    window: int,
    same_offset: bool,
    device: torch.device,
) -> Grouping:
    """Plan attention from `columns` of each row of a `[batch, seq]` batch.

    Args:
        spans: Each document's start in the flattened batch, and its length.
        same_offset: Group only stretches that begin equally far into their documents.
    """
    sources, tokens, starts = real_queries(spans, shape, columns)
    first_keys = np.maximum(starts, tokens - window + 1)
    begins = np.ones(len(tokens), dtype=bool)
    begins[1:] = (starts[1:] != starts[:-1]) | (first_keys[1:] > tokens[:-1] + 1)

    # From here on, arrays have an entry for each stretch.
    firsts = np.flatnonzero(begins)
    counts = np.diff(firsts, append=len(tokens))
    key_starts = first_keys[firsts]
    key_counts = tokens[firsts + counts - 1] + 1 - key_starts
    offsets = key_starts - starts[firsts]
    kinds = np.select([counts == key_counts, counts <= _FEW_QUERIES], [_WHOLE, _FEW], _RUNS)

    # Stretches share a group if they agree in kind, in size class and in a detail of their kind.
    sizes = np.where(counts > _SHORT_LIMITS[-1], counts, _SHORT_LIMITS.searchsorted(counts))
    half_octaves = np.ceil(2 * np.log2(key_counts.clip(min=_SHORT_LIMITS[-1]))).astype(np.int64)
    details = np.where(kinds == _WHOLE, counts > window, half_octaves)
    patterns: dict[bytes, int] = {}
    for i in np.flatnonzero(kinds == _RUNS):
        pattern = tokens[firsts[i] : firsts[i] + counts[i]] - key_starts[i]
        details[i] = patterns.setdefault(pattern.tobytes(), len(patterns))

    groups, query_slots, key_slots = [], [], []
    slot_of_query, used = np.full(shape[0] * len(columns), -1), 0
    for members in _equal_rows(np.stack([kinds, sizes, details, offsets * same_offset], axis=1)):
        first, count, key_start = (x[members, None] for x in (firsts, counts, key_starts))
        order = np.arange(count.max())
        tiles: tuple[Tile, ...] = ()
        if kinds[members[0]] != _FEW:
            longest = members[count.argmax()]
            order, tiles = cut_tiles(tokens[firsts[longest] + order] - key_starts[longest], window)
        picks, real = first + np.minimum(order, count - 1), order < count
        keys, offset = int(key_counts[members].max()), int(offsets[members[0]])
        groups.append(Group(tokens[picks], tokens[picks] - key_start, keys, offset, tiles))
        query_slots.append(sources[picks])
        key_slots.append(key_start + np.minimum(np.arange(keys), key_counts[members, None] - 1))
        slot_of_query[sources[picks[real]]] = used + np.flatnonzero(real)
        used += picks.size
    slot_of_query[slot_of_query < 0] = used

    # A plan first made while generating may later serve a step that needs gradients.
    with torch.inference_mode(False):
        indices = (_index(parts, device) for parts in (query_slots, key_slots, [slot_of_query]))
        return Grouping(tuple(groups), *indices)


def real_queries(
    spans: tuple[Ints, Ints], shape: tuple[int, int], columns: Ints
) -> tuple[Ints, Ints, Ints]:
    """The queries off padding, ascending: index among queries, token, and its document's start."""
    starts, lengths = spans
    rows, order = np.arange(shape[0])[:, None], columns.argsort(kind="stable")
    sources = (rows * len(columns) + order).ravel()
    tokens = (rows * shape[1] + columns[order]).ravel()
    # A token before every document gets index -1, which is the appended end that nothing precedes.
    documents = starts.searchsorted(tokens, side="right") - 1
    real = tokens < np.append(starts + lengths, 0)[documents]
    return sources[real], tokens[real], starts[documents[real]]


def _equal_rows(labels: Ints) -> list[Ints]:
    """The indices of each set of equal rows."""
    order = np.lexsort(labels.T)
    changes = np.flatnonzero(np.diff(labels[order], axis=0).any(axis=1)) + 1
    return np.split(order, changes) if len(order) else []


def _index(parts: list[Ints], device: torch.device) -> Tensor:
    return torch.as_tensor(np.concatenate([np.empty(0, np.int64), *parts], None), device=device)
