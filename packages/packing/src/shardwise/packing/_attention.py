"""Causal attention that stays within each document."""

import torch.nn.functional as F
from torch import Tensor

from shardwise.packing._documents import Documents


def document_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    documents: Documents | Tensor,
    *,
    scale: float | None = None,
) -> Tensor:
    """Attend from each token to itself and to the earlier tokens of its own document.

    No mask is built: whole documents go through the fused causal kernel, so time follows the sum
    of the squared document lengths and memory the number of tokens. Padding is never read.

    Args:
        query: `[batch, seq, heads, head_dim]`.
        key: `[batch, seq, kv_heads, head_dim]`. Each of its heads serves `heads / kv_heads`
            consecutive query heads.
        value: `[batch, seq, kv_heads, head_dim]`.
        documents: The boundaries, or their `[batch, seq]` segment ids. Pass one `Documents` to
            every layer, so that they are worked out once.
        scale: The positive factor on the scores; `head_dim ** -0.5` by default.

    Returns:
        `[batch, seq, heads, head_dim]`, zero on padding. It is part of the graph of `query`, `key`
        and `value` even if the batch is empty or all padding.
    """
    if isinstance(documents, Tensor):
        documents = Documents(documents)
    _check_shapes(query, key, value, documents.segment_ids)
    # The fused CPU kernel scales its causal mask too, and would silently return NaN.
    if scale is not None and not scale > 0:
        raise ValueError(f"scale must be positive, got {scale}; None means head_dim ** -0.5.")
    grouping = documents._grouping
    groups = zip(grouping.split(query), grouping.split(key), grouping.split(value), strict=True)
    attended = grouping.merge(_causal_attention(q, k, v, scale) for q, k, v in groups)
    return attended.view(query.shape)


def _causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Plain causal attention on `[documents, width, heads, head_dim]`."""
    attended = F.scaled_dot_product_attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        is_causal=True,
        scale=scale,
        enable_gqa=query.shape[2] != key.shape[2],
    )
    return attended.transpose(1, 2)


def _check_shapes(query: Tensor, key: Tensor, value: Tensor, segment_ids: Tensor) -> None:
    if not (
        query.ndim == key.ndim == 4
        and key.shape == value.shape
        and query.shape[:2] == key.shape[:2] == segment_ids.shape
        and query.shape[3] == key.shape[3]
    ):
        raise ValueError(
            "document_attention needs query [batch, seq, heads, head_dim], key and value "
            "[batch, seq, kv_heads, head_dim] and segment_ids [batch, seq], got "
            f"query {list(query.shape)}, key {list(key.shape)}, value {list(value.shape)} "
            f"and segment_ids {list(segment_ids.shape)}."
        )
    heads, kv_heads = query.shape[2], key.shape[2]
    if not 0 < kv_heads <= heads or heads % kv_heads:
        raise ValueError(
            f"heads={heads} must be a positive multiple of kv_heads={kv_heads}, so that each key "
            "and value head serves equally many query heads."
        )
