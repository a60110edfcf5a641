"""FlexAttention, for what FlashAttention lacks on a GPU: soft caps, dropout and float32."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from shardwise.packing._attention.kernels.kernel import Gradients, Weighting, survives
from shardwise.packing._attention.kernels.pattern import Pattern, Sight
from shardwise.packing._batch.documents import positions_in_documents
from shardwise.packing._compat import as_outside_an_op
from shardwise.packing._device import send

_BLOCK = 128
# Each dtype, mode and set of options is a graph, and torch's own limit is 8.
_GRAPHS = 256


def has_flex_kernel(query: Tensor) -> bool:
    """Less than a block of queries, as in decoding, is not worth compiling for."""
    batch, queries, _, head_dim = query.shape
    fits = query.is_cuda and query.dtype != torch.float64 and 16 <= head_dim <= 256
    return fits and batch > 0 and queries >= _BLOCK


class Reach(NamedTuple):
    """A pattern on the device, in tensors whose shapes don't depend on the documents."""

    first: Tensor  # [batch, queries], the first key that a query sees
    last: Tensor  # its last, which is before the first if it sees none
    positions: Tensor  # [batch, keys], each key's index in its document, and -1 on padding


def find_reach(segment_ids: Tensor, queries: Sequence[int], sight: Sight) -> Reach:
    """Of self-attention, inside a graph. `queries` has the start and the stop of each run."""
    positions = _positions(segment_ids)
    columns = torch.arange(segment_ids.shape[1], device=segment_ids.device)
    first = columns - positions.clamp(max=sight.window - 1)
    last = columns.expand_as(first)
    if not sight.causal:
        last = last + positions_in_documents(segment_ids.flip(1)).flip(1).clamp(max=sight.ahead)
    runs = list(zip(queries[::2], queries[1::2], strict=True))
    first, last = (torch.cat([x[:, a:b] for a, b in runs], dim=1).int() for x in (first, last))
    return Reach(first, last, positions)


def reach_of(pattern: Pattern, device: torch.device) -> Reach:
    (batch, seq), keys = pattern.key_ids.shape, pattern.keys
    ends = np.array([[0], [-1]]).repeat(batch * sum(map(len, pattern.queries)), axis=1)
    ends[:, pattern.sources] = np.stack([pattern.firsts, pattern.lasts]) % seq - keys.start
    # A plan first made while generating may later serve a step that needs gradients.
    with torch.inference_mode(False):
        first, last = (send(x.reshape(batch, -1), device, torch.int32) for x in ends)
        positions = _positions(send(pattern.key_ids, device))
        return Reach(first, last, positions[:, keys.start : keys.stop].contiguous())


def _positions(segment_ids: Tensor) -> Tensor:
    return positions_in_documents(segment_ids).masked_fill(segment_ids == 0, -1)


@dataclass(frozen=True)
class Flex:
    reach: Reach
    weighting: Weighting

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """`forward`, but differentiable. A compiled caller takes it into its own graph."""
        if torch.compiler.is_compiling():
            return _attend(q, k, v, self.reach, self.weighting)
        with torch.compiler.config.patch(recompile_limit=_GRAPHS):  # type: ignore[attr-defined]
            return _compiled()(q, k, v, self.reach, self.weighting)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        with as_outside_an_op(), torch.no_grad():
            return self.attend(q.detach(), k.detach(), v.detach())

    def backward(
        self, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> Gradients:
        """FlexAttention has no backward of its own to call, so this repeats the forward."""
        with as_outside_an_op():
            inputs = [x.detach().requires_grad_() for x in (q, k, v)]
            with torch.enable_grad():
                part, part_lse = self.attend(*inputs)
            with torch.no_grad():
                share = (part_lse - lse).exp().masked_fill(part_lse.isneginf(), 0)
                d_part = d_out * share[..., None]
                d_lse = (d_part * (part.to(lse.dtype) - out)).sum(-1)
            upstream = d_part.to(part.dtype), d_lse
            d_q, d_k, d_v = torch.autograd.grad((part, part_lse), inputs, upstream)
        return d_q, d_k, d_v


@cache
def _compiled() -> Callable[..., tuple[Tensor, Tensor]]:
    """Uncompiled, FlexAttention would build all the scores."""
    return torch.compile(_attend, fullgraph=True)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, reach: Reach, weighting: Weighting
) -> tuple[Tensor, Tensor]:
    first, last, positions = reach
    scale, cap, rate, dropout_keys, _ = weighting
    scale, rate, cap = _constant(scale), _constant(rate), None if cap is None else _constant(cap)
    # A weight of zero would not keep NaN in the padding from spreading.
    blind, padding = (last < first)[..., None], (positions < 0)[..., None]
    q = q.masked_fill(blind[..., None], 0)
    k, v = (x.masked_fill(padding[..., None], 0) for x in (k, v))
    # Inductor sizes its tiles by the queries' width. For one that is no power of two it has only
    # a default, which in float32 can need more shared memory than an H100 has.
    width = v.shape[3]
    q, k = (_widened(x, max(x.shape[3], width)) for x in (q, k))
    v, mask = _widened(v, width), block_mask(reach)

    def capped(score: Tensor, *_: Tensor) -> Tensor:
        return score if cap is None else cap * (score / cap).tanh()

    def call(change: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
        out, extras = flex_attention(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            score_mod=change,
            block_mask=mask,
            scale=scale,
            enable_gqa=q.shape[2] != k.shape[2],
            return_aux=AuxRequest(lse=True),
        )
        lse = cast(Tensor, extras.lse)
        return out[..., :width].transpose(1, 2).contiguous(), lse.transpose(1, 2).contiguous()

    out, lse = call(capped)
    if dropout_keys is None:
        return out, lse

    def dropped(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        kept = survives(dropout_keys[row, query, head], positions[row, key], rate)
        return torch.where(kept, capped(score), -torch.inf)

    # The kernel can change scores, but not weights. So take the softmax of the survivors, and
    # shrink it by their share of the full sum.
    kept, kept_lse = call(dropped)
    share = (kept_lse - lse.masked_fill(blind, 0)).exp() * weighting.survivor_scale
    # Inductor can't compile the backward of a call whose output is unused.
    return (kept * share[..., None] + 0 * out).to(q.dtype), lse


def _constant(number: float) -> float:
    """The compiler turns a number that has changed into a symbol, which the kernel can't hold."""
    # Not at the top, as it imports sympy.
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(number)


def _widened(x: Tensor, least: int) -> Tensor:
    """With zeros up to a head_dim that is a power of two, as the kernel computes in any case."""
    width = 16
    while width < least:
        width *= 2
    return x if width == x.shape[3] else F.pad(x, (0, width - x.shape[3]))


def block_mask(reach: Reach) -> BlockMask:
    """The blocks to visit, from each query's two bounds: `create_block_mask` tries every pair."""
    first, last, positions = reach
    queries, keys = first.shape[1], positions.shape[1]

    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (first[row, query] <= key) & (key <= last[row, query])

    def by_block(x: Tensor, unseen: int) -> Tensor:
        x = F.pad(x.masked_fill(last < first, unseen), (0, -queries % _BLOCK), value=unseen)
        return x.view(len(x), 1, -1, 1, _BLOCK)

    firsts, lasts = by_block(first, keys), by_block(last, -1)
    starts = torch.arange(0, keys, _BLOCK, device=first.device)
    ends = starts + _BLOCK - 1
    touched = (firsts.amin(-1) <= ends) & (starts <= lasts.amax(-1))
    full = (firsts.amax(-1) <= starts) & (ends <= lasts.amin(-1))

    def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
        order = blocks.int().argsort(dim=-1, descending=True, stable=True)
        return blocks.sum(-1).int(), order.int()

    return BlockMask.from_kv_blocks(
        *listed(touched & ~full),
        *listed(full),
        BLOCK_SIZE=_BLOCK,
        mask_mod=sees,
        seq_lengths=(queries, keys),
    )
