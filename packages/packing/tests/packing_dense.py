"""Attention under one dense mask, and the inputs that it is compared on."""

import numpy as np
import torch

from shardwise.packing import document_attention

HEADS = 4


def coin(tokens, heads, keys):
    return (tokens * 7919 + heads * 104729 + keys * 1299709 + tokens * keys) % 11 > 2


def keep(tokens, keys):
    assert tokens.dtype == torch.int64
    assert isinstance(keys, range)
    return coin(tokens[:, None, :, None], torch.arange(HEADS)[:, None, None], torch.tensor(keys))


def draws(keys, positions):
    """A quarter of the SplitMix64 hash, as a signed number shifted to begin at zero."""
    keys, positions = (x.numpy().astype(np.uint64) for x in (keys, positions.clamp(min=0)))
    z = keys + (positions // 4 + 1) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
    quarter = ((z ^ (z >> 31)) >> (16 * (positions % 4))).astype(np.int16)
    return torch.tensor(quarter.astype(np.int64) + 2**15)


def dropping(segment_ids, queries=None):
    """The options for keyed dropout."""
    generator = torch.Generator().manual_seed(1)
    keys = torch.randint(-(2**62), 2**62, (*segment_ids.shape, HEADS), generator=generator)
    return {"dropout": 0.25, "dropout_keys": keys if queries is None else keys[:, queries]}


def dense(query, key, value, segment_ids, queries=None, scale=None, window=None, **options):
    batch, seq = segment_ids.shape
    columns = torch.arange(seq)
    queries = columns if queries is None else queries
    runs = (segment_ids != segment_ids.roll(1, dims=1)).cumsum(dim=1)
    same = runs[:, queries, None] == runs[:, None, :]
    distance = queries[:, None] - columns
    allowed = same & (distance >= 0) & (distance < (window or seq))
    key, value = (x.repeat_interleave(HEADS // x.shape[2], dim=2) for x in (key, value))
    scores = torch.einsum("bqhd,bkhd->bhqk", query, key) * (scale or query.shape[3] ** -0.5)
    if cap := options.get("soft_cap"):
        scores = cap * (scores / cap).tanh()
    weights = scores.masked_fill(~allowed[:, None], -torch.inf).softmax(dim=-1)
    if options.get("keep"):
        tokens = (torch.arange(batch)[:, None] * seq + queries)[:, None, :, None]
        weights = weights * coin(
            tokens, torch.arange(HEADS)[:, None, None], same.cumsum(2)[:, None] - 1
        )
    if rate := options.get("dropout"):
        positions = same.cumsum(2)[:, None] - 1
        kept = draws(options["dropout_keys"].mT[..., None], positions) >= rate * 2**16
        weights = weights * kept / (1 - rate)
    real = segment_ids[:, queries, None, None] != 0
    return torch.einsum("bhqk,bkhd->bqhd", weights, value) * real


def rows_of(*rows):
    """Segment ids from lengths, of which the negative ones are padding."""
    rows = [[(i + 1) * (n > 0) for i, n in enumerate(row) for _ in range(abs(n))] for row in rows]
    seq = max(map(len, rows))
    return torch.tensor([row + [0] * (seq - len(row)) for row in rows])


def zigzag(seq, cp, rank):
    chunks = torch.arange(seq).tensor_split(2 * cp)
    return torch.cat([chunks[rank], chunks[-1 - rank]])


def inputs(segment_ids, queries=None, kv_heads=2, dtype=torch.float64, head_dim=3, padding=None):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (
        torch.randn(*segment_ids.shape, n, head_dim, generator=generator).to(dtype)
        for n in (HEADS, kv_heads, kv_heads)
    )
    if padding is not None:
        q, k, v = (x.masked_fill((segment_ids == 0)[..., None, None], padding) for x in (q, k, v))
    return [x.requires_grad_() for x in (q if queries is None else q[:, queries], k, v)]


def results(attention, tensors, segment_ids, **options):
    output = attention(*tensors, segment_ids, **options)
    upstream = torch.arange(output.numel()).view(output.shape).sin().to(output.dtype)
    return output, *torch.autograd.grad(output, tensors, upstream)


def check(segment_ids, kv_heads=2, attention=document_attention, **options):
    """Outputs and gradients equal the reference's, although the padding holds NaN."""
    given = (segment_ids, options.get("queries"), kv_heads)
    torch.testing.assert_close(
        results(attention, inputs(*given, padding=torch.nan), segment_ids, **options),
        results(dense, inputs(*given), segment_ids, **options),
        rtol=0,
        atol=1e-12,
    )
