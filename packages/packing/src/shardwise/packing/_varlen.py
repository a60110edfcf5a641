"""Attention of all documents in one call of torch's variable-length kernel, on a GPU."""

import inspect
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import varlen

from shardwise.packing._checks import Ints
from shardwise.packing._grouping import real_queries

# Context parallelism's two runs read a key twice at most. Scattered queries would copy far more.
_MAX_COPIES = 2
_TAKES_GQA = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters  # not on 2.11


@dataclass(frozen=True, eq=False)
class Runs:
    """Runs of consecutive queries of one document, each with the keys up to its last query.

    The kernel aligns a run's last query with its last key.

    Attributes:
        queries, keys: The indices in the flattened inputs, run after run.
        query_bounds, key_bounds: `[runs + 1]` int32, where each run begins in those.
    """

    queries: Tensor
    keys: Tensor
    query_bounds: Tensor
    key_bounds: Tensor
    most_queries: int
    most_keys: int


def has_varlen_kernel(query: Tensor) -> bool:
    """Whether the kernel, which is FlashAttention, takes such queries."""
    if not (query.is_cuda and query.itemsize == 2 and query.shape[3] % 8 == 0):
        return False
    major, minor = torch.cuda.get_device_capability(query.device)
    # Backward has room for wide heads only on the cards with the most shared memory.
    widest = 256 if (major, minor) in ((8, 0), (9, 0)) else 192
    return major >= 8 and query.shape[3] <= widest and torch.backends.cuda.flash_sdp_enabled()


def find_runs(
    spans: tuple[Ints, Ints],
    shape: tuple[int, int],
    columns: Ints,
    window: int,
    device: torch.device,
) -> Runs | None:
    """The plan for queries at `columns` of each row, or None if they are none or too scattered."""
    sources, tokens, starts = real_queries(spans, shape, columns)
    begins = np.ones(len(tokens), dtype=bool)
    begins[1:] = (starts[1:] != starts[:-1]) | (tokens[1:] != tokens[:-1] + 1)
    firsts = np.flatnonzero(begins)
    counts = np.diff(firsts, append=len(tokens))
    first_keys = np.maximum(starts[firsts], tokens[firsts] - window + 1)
    key_counts = tokens[firsts] + counts - first_keys
    if not 0 < key_counts.sum() <= _MAX_COPIES * shape[0] * shape[1]:
        return None

    key_bounds = np.append(0, key_counts.cumsum())
    keys = np.arange(key_bounds[-1]) + (first_keys - key_bounds[:-1]).repeat(key_counts)

    def send(x: Ints, dtype: torch.dtype) -> Tensor:
        return torch.as_tensor(x, dtype=dtype, device="cpu").to(device, non_blocking=True)

    return Runs(
        queries=send(sources, torch.int64),
        keys=send(keys, torch.int64),
        query_bounds=send(np.append(firsts, len(tokens)), torch.int32),
        key_bounds=send(key_bounds, torch.int32),
        most_queries=int(counts.max()),
        most_keys=int(key_counts.max()),
    )


def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, runs: Runs, *, window: int, scale: float
) -> Tensor:
    """Attend within `runs` of `[batch, tokens, heads, head_dim]`, with zeros elsewhere."""
    q = query.flatten(0, 1).index_select(0, runs.queries)
    k, v = (x.flatten(0, 1).index_select(0, runs.keys) for x in (key, value))
    group = q.shape[1] // k.shape[1]
    if group > 1 and not _TAKES_GQA:
        k, v = (x.repeat_interleave(group, dim=1) for x in (k, v))
    options: dict[str, Any] = {"enable_gqa": True} if q.shape[1] != k.shape[1] else {}
    attended = varlen.varlen_attn(
        q,
        k,
        v,
        runs.query_bounds,
        runs.key_bounds,
        runs.most_queries,
        runs.most_keys,
        scale=scale,
        window_size=(window - 1 if window < runs.most_keys else -1, 0),
        **options,
    )
    zeros = query.new_zeros(query.shape).flatten(0, 1)
    return zeros.index_copy(0, runs.queries, cast(Tensor, attended)).view(query.shape)
