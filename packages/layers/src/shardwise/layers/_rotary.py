"""Rotary position embeddings."""

import torch
from torch import Tensor, nn

from shardwise.state import at_least_float32


class Rotary(nn.Module):
    """Turns pairs of a head's features by angles that grow with the token's position."""

    def __init__(self, head_dim: int, base: float = 10_000.0) -> None:
        super().__init__()
        if head_dim % 2:
            raise ValueError(f"Rotary turns pairs of features, but head_dim={head_dim} is odd.")
        self.head_dim = head_dim
        self.base = base

    def forward(self, query: Tensor, key: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Rotate `[batch, seq, heads, head_dim]` queries and keys at `[batch, seq]` positions."""
        dtype = torch.promote_types(query.dtype, torch.float32)
        exponents = torch.arange(0, self.head_dim, 2, dtype=dtype, device=query.device)
        angles = position_ids[..., None, None] * self.base ** (-exponents / self.head_dim)
        cos, sin = angles.cos(), angles.sin()

        def rotate(x: Tensor) -> Tensor:
            a, b = at_least_float32(x).chunk(2, dim=-1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)

        return rotate(query), rotate(key)
