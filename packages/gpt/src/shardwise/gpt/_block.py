"""One transformer block."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.gpt._config import GPTConfig
from shardwise.layers import MLP, Attention, RMSNorm, Rotary
from shardwise.moe import MoE, Routing
from shardwise.packing import Documents
from shardwise.state import Grid, Normal


class Block(nn.Module):
    """Attention, then an MLP or a mixture of experts, each on a normed residual branch."""

    def __init__(
        self,
        config: GPTConfig,
        grid: Grid | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        where: dict[str, Any] = {"grid": grid, "dtype": dtype, "device": device}
        branch: dict[str, Any] = where | {
            "init": Normal(config.init_std),
            "output_init": Normal(config.init_std / math.sqrt(2 * config.num_layers)),
        }
        rotary = Rotary(config.head_dim or config.d_model // config.num_heads, config.rotary_base)
        self.attention_norm = RMSNorm(config.d_model, config.norm_eps, **where)
        self.attention = Attention(
            config.d_model,
            config.num_heads,
            config.num_kv_heads,
            head_dim=config.head_dim,
            rotary=rotary,
            **branch,
        )
        self.mlp_norm = RMSNorm(config.d_model, config.norm_eps, **where)
        self.mlp = (
            MoE(config.d_model, config.d_ff, config.num_experts, config.top_k, **branch)
            if config.num_experts
            else MLP(config.d_model, config.d_ff, **branch)
        )

    def forward(
        self, x: Tensor, documents: Documents, position_ids: Tensor
    ) -> tuple[Tensor, Routing | None]:
        """Map `[batch, local_seq, d_model]` to the same shape, and report the routing, if any."""
        x = x + self.attention(self.attention_norm(x), documents, position_ids)
        if isinstance(self.mlp, MoE):
            y, routing = self.mlp(self.mlp_norm(x), documents.segment_ids)
            return x + y, routing
        return x + self.mlp(self.mlp_norm(x)), None
