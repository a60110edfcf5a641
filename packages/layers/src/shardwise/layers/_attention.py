"""Causal self-attention within packed documents."""

from functools import partial

import torch
from einops import rearrange
from torch import Tensor, nn

from shardwise.layers._heads import Heads
from shardwise.layers._linear import ColumnParallelLinear, RowParallelLinear
from shardwise.layers._rotary import Rotary
from shardwise.layers._shared_input import SharedInput
from shardwise.packing import Documents, document_attention
from shardwise.state import Grid, InitRule, Uniform


class Attention(nn.Module):
    """Multi-head, grouped or multi-query attention, with the heads shared out over tp."""

    def __init__(
        self,
        d_model: int,
        num_heads: int,
        num_kv_heads: int | None = None,
        *,
        head_dim: int | None = None,
        rotary: Rotary | None = None,
        bias: bool = False,
        init: InitRule = Uniform(),
        output_init: InitRule | None = None,
        grid: Grid | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.grid = grid = grid or Grid.alone()
        tp = grid.size("tp")
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        if num_kv_heads < 1 or num_heads % num_kv_heads:
            raise ValueError(f"num_kv_heads={num_kv_heads} does not divide num_heads={num_heads}.")
        if num_heads < tp:
            raise ValueError(
                f"tp={tp} leaves a rank without any of num_heads={num_heads}: lower tp."
            )
        if head_dim is None and d_model % num_heads:
            raise ValueError(
                f"num_heads={num_heads} does not divide d_model={d_model}: give head_dim."
            )
        if grid.size("cp") > 1:
            raise ValueError(f"Attention needs whole rows, but cp={grid.size('cp')} splits them.")
        self.head_dim = width = d_model // num_heads if head_dim is None else head_dim
        self.heads = Heads(range(num_heads), num_heads // num_kv_heads).split(tp)[grid.rank("tp")]
        self.rotary = rotary

        def share(mine: range, total: int) -> range | None:
            return range(mine.start * width, mine.stop * width) if total % tp else None

        q_share, kv_share = share(self.heads.query, num_heads), share(self.heads.kv, num_kv_heads)
        column = partial(
            ColumnParallelLinear, bias=bias, init=init, grid=grid, dtype=dtype, device=device
        )
        self.query = column(d_model, num_heads * width, share=q_share)
        self.key = column(d_model, num_kv_heads * width, share=kv_share)
        self.value = column(d_model, num_kv_heads * width, share=kv_share)
        self.output = RowParallelLinear(
            num_heads * width,
            d_model,
            bias,
            share=q_share,
            init=output_init or init,
            grid=grid,
            dtype=dtype,
            device=device,
        )

    def forward(
        self,
        x: Tensor,
        segment_ids: Tensor | Documents | None = None,
        position_ids: Tensor | None = None,
    ) -> Tensor:
        """Map `[batch, local_seq, d_model]` to the same shape. Ids are whole, `[batch, seq]`."""
        shared = SharedInput(x, self.grid)
        q, k, v = (
            rearrange(project(shared), "batch seq (heads d) -> batch seq heads d", d=self.head_dim)
            for project in (self.query, self.key, self.value)
        )
        if segment_ids is None:
            segment_ids = torch.ones(q.shape[:2], dtype=torch.long, device=q.device)
        documents = segment_ids if isinstance(segment_ids, Documents) else Documents(segment_ids)
        if self.rotary:
            q, k = self.rotary(
                q, k, documents.position_ids if position_ids is None else position_ids
            )
        mixed = document_attention(q, self.heads.align(k), self.heads.align(v), documents)
        y: Tensor = self.output(mixed.flatten(2))
        return y
