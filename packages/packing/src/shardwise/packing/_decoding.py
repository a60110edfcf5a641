"""One query a row, attending to a long cache where it lies."""

from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise.packing._checks import Ints

# Copying this many elements of keys, and as many of values, takes about as long as one more call.
_ELEMENTS_PER_CALL = 2**14


def worth_decoding_in_place(query: Tensor, key: Tensor, value: Tensor, seen: Ints) -> bool:
    """Whether a call for each run of like rows beats gathering the `seen` keys of each row."""
    if torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value)):
        return False
    calls = 1 + (seen[1:] != seen[:-1]).sum()
    return bool(seen.sum() * key.shape[2] * key.shape[3] >= calls * _ELEMENTS_PER_CALL)


def decode_in_place(
    query: Tensor, key: Tensor, value: Tensor, column: int, seen: Ints, scale: float
) -> Tensor:
    """Attend from `[batch, 1, heads, head_dim]` to each row's `seen` keys up to `column`."""
    # With no mask to tell them apart, the query heads of one key head can be rows of one head.
    stacked = query[:, 0].unflatten(1, (key.shape[2], -1))
    key, value = key.transpose(1, 2), value.transpose(1, 2)
    attended, stop = [], 0
    for count, run in groupby(seen.tolist()):
        start, stop = stop, stop + len(list(run))
        q = stacked[start:stop]
        k, v = (x[start:stop, :, column + 1 - count : column + 1] for x in (key, value))
        attended.append(
            F.scaled_dot_product_attention(q, k, v, scale=scale) if count else torch.zeros_like(q)
        )
    return torch.cat(attended).reshape(query.shape)
