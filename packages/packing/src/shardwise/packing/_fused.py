"""Attention of one group on torch's fused kernels."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from shardwise.packing._grouping import Group


def fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    group: Group,
    *,
    window: int,
    scale: float,
    dropout: float,
) -> Tensor:
    """Attend within `[stretches, slots, heads, head_dim]`."""
    if not group.tiles:
        positions = torch.as_tensor(group.positions, device=query.device)
        mask = visible(positions, range(group.keys), window)[:, None]
        return _masked(query, key, value, mask, scale, dropout)
    if len(group.tiles) == 1 and group.tiles[0].causal:
        return _kernel(query, key, value, None, scale, dropout)

    # An additive mask, because the kernel would expand a boolean one and save it for each call.
    heights = [tile.height for tile in group.tiles]
    line = query.new_full([group.keys + max(heights)], -torch.inf)
    line[max(group.keys - window, 0) : group.keys] = 0
    keys, values = (_slices(x, (tile.keys for tile in group.tiles)) for x in (key, value))
    attended = []
    for tile, q, k, v in zip(group.tiles, query.split(heights, 1), keys, values, strict=True):
        if tile.causal:
            attended.append(_kernel(q, k, v, None, scale, dropout))
        else:
            mask = line.as_strided((tile.height, k.shape[1]), (1, 1), group.keys - k.shape[1])
            attended.append(_masked(q, k, v, mask, scale, dropout))
    return torch.cat(attended, dim=1)


def visible(positions: Tensor, keys: range, window: int) -> Tensor:
    """`[..., len(keys)]`, true for the keys that a query at each of `positions` attends to."""
    columns = torch.arange(keys.start, keys.stop, device=positions.device)
    return (columns <= positions[..., None]) & (columns > positions[..., None] - window)


def _kernel(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, dropout: float
) -> Tensor:
    """One call on `[stretches, slots, heads, head_dim]`: causal, unless there is a mask."""
    attended = F.scaled_dot_product_attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        attn_mask=mask,
        dropout_p=dropout,
        is_causal=mask is None,
        scale=scale,
        enable_gqa=query.shape[2] != key.shape[2],
    )
    return attended.transpose(1, 2)


def _masked(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, dropout: float
) -> Tensor:
    if _reads_masks_in_place(query.device):
        return _kernel(query, key, value, mask, scale, dropout)

    # Other kernels want an aligned copy of the mask, and saving those would take quadratic memory.
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        copy = mask.clone(memory_format=torch.contiguous_format)
        return _kernel(q, k, v, copy, scale, dropout)

    attended: Tensor = checkpoint(attend, query, key, value, use_reentrant=False)
    return attended


def _reads_masks_in_place(device: torch.device) -> bool:
    return device.type == "cpu"


def _slices(x: Tensor, spans: Iterable[slice]) -> Iterator[Tensor]:
    """Views `x[:, span]`, whose gradients add up in one buffer of at least float32.

    Plain slices would each get a gradient of the size of `x`. Use each view before taking the
    next, so that backward holds the gradient of one at a time.
    """
    if not x.requires_grad:
        yield from (x[:, span] for span in spans)
        return
    link = x.to(torch.promote_types(x.dtype, torch.float32))
    for span in spans:
        link, view = _Slice.apply(link, x.detach(), span)  # type: ignore[no-untyped-call]
        yield view


class _Slice(torch.autograd.Function):
    """One link of a chain, along which backward hands the sum of the gradients so far."""

    @staticmethod
    def forward(ctx: Any, link: Tensor, x: Tensor, span: slice) -> tuple[Tensor, Tensor]:
        ctx.span = span
        return link.detach(), x[:, span]

    @staticmethod
    def backward(ctx: Any, total: Tensor, gradient: Tensor) -> tuple[Tensor, None, None]:
        # Nothing else holds `total`: it began as the zeros that autograd gave the last link.
        total[:, ctx.span].add_(gradient)
        return total, None, None
