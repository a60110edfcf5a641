"""Attention of one group with explicit weights, for what no fused kernel can do."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwise.packing._fused import visible
from shardwise.packing._grouping import Group

Keep = Callable[[Tensor, range], Tensor]

# So many queries meet all their keys at once: the scores are about as large as all the queries.
_HEIGHT = 64


def blockwise_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    group: Group,
    *,
    window: int,
    scale: float,
    soft_cap: float | None,
    keep: Keep | None,
) -> Tensor:
    """Attend within `[stretches, slots, heads, head_dim]`, saving only the three inputs."""
    positions, tokens = (
        torch.as_tensor(x, device=query.device) for x in (group.positions, group.tokens)
    )
    blocks = _Blocks(group, positions, tokens, window, scale, soft_cap, keep)
    attended: Tensor = _Recomputed.apply(query, key, value, blocks)  # type: ignore[no-untyped-call]
    return attended


@dataclass(frozen=True, eq=False)
class _Blocks:
    """The blocks of a group's scores, and the attention of each."""

    group: Group
    positions: Tensor
    tokens: Tensor
    window: int
    scale: float
    soft_cap: float | None
    keep: Keep | None

    def __iter__(self) -> Iterator[tuple[slice, slice]]:
        """Each block's query slots, and the key slots that any of them sees."""
        for start in range(0, self.positions.shape[1], _HEIGHT):
            rows = slice(start, start + _HEIGHT)
            positions = self.group.positions[:, rows]
            first, last = int(positions.min()), int(positions.max())
            yield rows, slice(max(first - self.window + 1, 0), last + 1)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rows: slice, keys: slice) -> Tensor:
        """One block, on `[stretches, heads, slots, head_dim]`."""
        count, heads, height, head_dim = query.shape
        slots = range(keys.start, keys.stop)
        # The query heads of one key head become more rows, so that keys are never repeated.
        stacked = (count, key.shape[1], heads // key.shape[1] * height)
        scores = (query * (self.scale / (self.soft_cap or 1))).reshape(*stacked, head_dim) @ key.mT
        if self.soft_cap is not None:
            scores = self.soft_cap * scores.tanh()
        seen = visible(self.positions[:, None, rows], slots, self.window)
        weights = scores.view(count, heads, height, -1).where(seen, -torch.inf).softmax(dim=-1)
        if self.keep is not None:
            offset = self.group.offset
            kept = self.keep(self.tokens[:, rows], range(offset + keys.start, offset + keys.stop))
            weights = weights.where(_checked(kept, weights.shape), 0)
        return (weights.reshape(*stacked, -1) @ value).view(query.shape)


class _Recomputed(torch.autograd.Function):
    """Runs the blocks one after another, and again in backward."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: _Blocks) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.blocks = blocks
        q, k, v = map(_widen, (query, key, value))
        attended = torch.empty_like(query)
        with torch.autocast(query.device.type, enabled=False):
            for rows, keys in blocks:
                block = blocks.attend(q[:, :, rows], k[:, :, keys], v[:, :, keys], rows, keys)
                attended[:, rows] = block.transpose(1, 2)
        return attended

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        # Under `once_differentiable`, `autograd.grad` would silently take this for a constant.
        if torch.is_grad_enabled():
            raise RuntimeError("Attention has no second derivative: leave out create_graph=True.")
        inputs = [_widen(x) for x in ctx.saved_tensors]
        totals = [torch.zeros_like(x) for x in inputs]
        wide = _widen(upstream)
        with torch.autocast(upstream.device.type, enabled=False):
            for rows, keys in ctx.blocks:
                spans = rows, keys, keys
                parts = [
                    x[:, :, span].detach().requires_grad_()
                    for x, span in zip(inputs, spans, strict=True)
                ]
                with torch.enable_grad():
                    block = ctx.blocks.attend(*parts, rows, keys)
                gradients = torch.autograd.grad(block, parts, wide[:, :, rows])
                for total, span, gradient in zip(totals, spans, gradients, strict=True):
                    total[:, :, span].add_(gradient)
        return *(total.transpose(1, 2).to(upstream.dtype) for total in totals), None


def _widen(x: Tensor) -> Tensor:
    """To `[stretches, heads, slots, head_dim]` in at least float32."""
    return x.transpose(1, 2).contiguous().to(torch.promote_types(x.dtype, torch.float32))


def _checked(kept: object, shape: torch.Size) -> Tensor:
    if isinstance(kept, Tensor) and kept.dtype == torch.bool and kept.shape == shape:
        return kept
    got = f"{kept.dtype} {list(kept.shape)}" if isinstance(kept, Tensor) else type(kept).__name__
    raise ValueError(
        f"keep must return torch.bool [documents, heads, q, len(keys)] = {list(shape)}, got {got}."
    )
