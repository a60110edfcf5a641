"""Causal attention that stays within each document."""

import math
from collections.abc import Callable
from functools import partial
from typing import ParamSpec, cast

import numpy as np
import torch
from torch import Tensor

from shardwise.packing._blockwise import Keep, blockwise_attention
from shardwise.packing._checks import Ints, whole_number
from shardwise.packing._decoding import decode_in_place, worth_decoding_in_place
from shardwise.packing._documents import Documents
from shardwise.packing._fused import fused_attention
from shardwise.packing._varlen import has_varlen_kernel, varlen_attention

_P = ParamSpec("_P")


def _never_compiled(function: Callable[_P, Tensor]) -> Callable[_P, Tensor]:
    """`torch.compiler.disable`, without losing the signature for type checkers."""
    return cast("Callable[_P, Tensor]", torch.compiler.disable(function))


# The calls follow the lengths of the documents, so a traced graph would serve one batch only.
@_never_compiled
def document_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    documents: Documents | Tensor,
    *,
    queries: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    keep: Keep | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Attend from each token to itself and to the earlier tokens of its own document.

    No `[seq, seq]` mask is built: time follows the pairs of tokens that attend, and memory the
    number of tokens. Padding is never read. Torch's fused kernels do the work, except with
    `soft_cap` or `keep`, whose weights are computed in blocks, and again in backward.

    Args:
        query: `[batch, seq, heads, head_dim]`, or `[batch, len(queries), heads, head_dim]`.
        key: `[batch, seq, kv_heads, head_dim]`. Each of its heads serves `heads / kv_heads`
            consecutive query heads.
        value: `[batch, seq, kv_heads, head_dim]`.
        documents: The boundaries, or their `[batch, seq]` segment ids. Pass one `Documents` to
            every layer, so that they are worked out once.
        queries: The distinct positions in the row that `query` holds, in any order, as a 1-D
            int64 tensor on the CPU. Runs of consecutive positions are fast.
        scale: The positive factor on the scores; `head_dim ** -0.5` by default.
        window: A token sees itself and at most `window - 1` tokens before it.
        soft_cap: The scaled scores become `soft_cap * tanh(scores / soft_cap)`.
        keep: A pure function `keep(tokens, keys)` that returns bool
            `[documents, heads, q, len(keys)]`. Weights where it is false are zeroed after the
            softmax, and none is rescaled. `tokens` is int64 `[documents, q]`, each query's
            `row * seq + column`. `keys` is a range of positions in each query's document, and may
            include some that the query does not see or that lie past the document's end.
        dropout: The kernel's own dropout of the weights, from torch's generator. Its masks depend
            on how the batch is packed and split.

    Returns:
        The shape of `query`, zero on padding. It is part of the graph of `query`, `key` and
        `value` even if there are no queries or no documents.
    """
    if isinstance(documents, Tensor):
        documents = Documents(documents)
    seq = documents.segment_ids.shape[1]
    columns = np.arange(seq) if queries is None else _columns(queries, seq)
    _check_shapes(query, key, value, documents.segment_ids, len(columns))
    _check_options(scale, soft_cap, keep, dropout)
    query, key, value = _in_one_dtype(query, key, value)
    scale = query.shape[3] ** -0.5 if scale is None else scale
    window = seq if window is None else min(whole_number("window", window), seq)

    if soft_cap is not None or keep is not None:
        attend = partial(blockwise_attention, soft_cap=soft_cap, keep=keep)
    else:
        attend = partial(fused_attention, dropout=dropout)
        if len(columns) == 1 and not dropout:
            seen = documents._keys_seen(int(columns[0]), window)
            if worth_decoding_in_place(query, key, value, seen):
                return decode_in_place(query, key, value, int(columns[0]), seen, scale)
        one_call = not dropout and has_varlen_kernel(query)
        if one_call and (runs := documents._varlen_runs(columns, window, query.device)):
            return varlen_attention(query, key, value, runs, window=window, scale=scale)

    # `keep` gets one range of keys for all the documents of a call.
    grouping = documents._grouping(columns, window, keep is not None, query.device)
    *inputs, (no_query, no_key, no_value) = grouping.split(query, key, value)
    attended = [
        attend(q, k, v, group, window=window, scale=scale)
        for (q, k, v), group in zip(inputs, grouping.groups, strict=True)
    ]
    # Zeros that depend on all three inputs. CUDA's autocast makes sums in float32.
    padding = (no_query + (no_key + no_value).sum()).to(query.dtype)
    return grouping.merge([*attended, padding]).view(query.shape)


def _in_one_dtype(*tensors: Tensor) -> list[Tensor]:
    """Cast as autocast would, but once: its own casts would be saved for each kernel call."""
    device = tensors[0].device.type
    inputs = list(tensors)
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        inputs = [x.to(dtype) if x.is_floating_point() and x.itemsize < 8 else x for x in tensors]
    if len({(x.dtype, x.device) for x in inputs}) > 1 or not inputs[0].is_floating_point():
        raise ValueError(
            "query, key and value must share one floating-point dtype and one device, got "
            + ", ".join(f"{x.dtype} on {x.device}" for x in tensors)
            + "."
        )
    return inputs


def _columns(queries: object, seq: int) -> Ints:
    if not isinstance(queries, Tensor):
        raise ValueError(f"queries must be a 1-D int64 CPU tensor, got {type(queries).__name__}.")
    if queries.ndim != 1 or queries.dtype != torch.int64 or not queries.is_cpu:
        raise ValueError(
            f"queries must be a 1-D int64 CPU tensor, got {queries.dtype} of shape "
            f"{list(queries.shape)} on {queries.device}."
        )
    columns: Ints = queries.numpy()
    if (outside := columns[(columns < 0) | (columns >= seq)]).size:
        raise ValueError(f"queries must be positions in a row of seq={seq}, got {outside[0]}.")
    if (repeated := np.flatnonzero(np.bincount(columns) > 1)).size:
        raise ValueError(f"queries must be distinct, but position {repeated[0]} is repeated.")
    return columns


def _check_options(
    scale: float | None, soft_cap: float | None, keep: object, dropout: float
) -> None:
    # The fused CPU kernel scales its causal mask too, and would silently return NaN.
    if scale is not None and not scale > 0:
        raise ValueError(f"scale must be positive, got {scale}; None means head_dim ** -0.5.")
    if soft_cap is not None and not 0 < soft_cap < math.inf:
        raise ValueError(
            f"soft_cap must be positive and finite, got {soft_cap}; None means no cap."
        )
    if keep is not None and not callable(keep):
        raise ValueError(f"keep must be a function keep(tokens, keys), got {type(keep).__name__}.")
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout must be a probability from 0 to 1, got {dropout}.")
    if dropout and (soft_cap is not None or keep is not None):
        raise ValueError(
            f"dropout={dropout} is the fused kernel's own, and that kernel takes neither soft_cap "
            "nor keep. Drop the weights through keep instead."
        )


def _check_shapes(
    query: Tensor, key: Tensor, value: Tensor, segment_ids: Tensor, num_queries: int
) -> None:
    if not (
        query.ndim == key.ndim == 4
        and key.shape == value.shape
        and key.shape[:2] == segment_ids.shape
        and query.shape[:2] == (len(segment_ids), num_queries)
        and query.shape[3] == key.shape[3] > 0
    ):
        raise ValueError(
            f"document_attention needs query [batch, {num_queries} queries, heads, head_dim], key "
            "and value [batch, seq, kv_heads, head_dim] and segment_ids [batch, seq], got "
            f"query {list(query.shape)}, key {list(key.shape)}, value {list(value.shape)} "
            f"and segment_ids {list(segment_ids.shape)}."
        )
    heads, kv_heads = query.shape[2], key.shape[2]
    if not 0 < kv_heads <= heads or heads % kv_heads:
        raise ValueError(
            f"heads={heads} must be a positive multiple of kv_heads={kv_heads}, so that each key "
            "and value head serves equally many query heads."
        )
