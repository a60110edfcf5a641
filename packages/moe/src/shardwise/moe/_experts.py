"""Feed-forward experts whose weights are stacked."""

from functools import partial

import torch
from torch import Tensor, nn

from shardwise.moe._dispatch import Assignments, local_experts
from shardwise.moe._grouped import grouped_linear
from shardwise.state import (
    Activation,
    Grid,
    InitRule,
    Uniform,
    add_parameter,
    local_tensor,
    resolve_activation,
)


class Experts(nn.Module):
    """`num_experts` MLPs. The stacked weights are cut over ep by expert and over etp by `d_ff`."""

    gate: nn.Parameter | None
    up: nn.Parameter
    down: nn.Parameter

    def __init__(
        self,
        d_model: int,
        d_ff: int,
        num_experts: int,
        activation: str | Activation = "swiglu",
        *,
        init: InitRule = Uniform(),
        output_init: InitRule | None = None,
        grid: Grid | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        grid = grid or Grid.alone()
        self.mine = local_experts(num_experts, grid)
        self.activation, gated = resolve_activation(activation)
        add = partial(add_parameter, self, grid=grid, dtype=dtype, device=device)
        self.register_parameter("gate", None)
        for name in ("gate", "up") if gated else ("up",):
            add(name, (num_experts, d_ff, d_model), init, split={"ep": 0, "etp": 1})
        add("down", (num_experts, d_model, d_ff), output_init or init, split={"ep": 0, "etp": 2})

    def forward(self, x: Tensor, assignments: Assignments) -> Tensor:
        """For each of `[tokens, d_model]`, the weighted sum of its local experts' outputs."""
        rows = x.index_select(0, assignments.tokens)
        linear = partial(grouped_linear, counts=assignments.counts)
        hidden = linear(rows, local_tensor(self.up))
        if self.gate is None:
            hidden = self.activation(hidden)
        else:
            hidden = self.activation(linear(rows, local_tensor(self.gate))) * hidden
        y = linear(hidden * assignments.weights[:, None].to(hidden.dtype), local_tensor(self.down))
        return y.new_zeros(x.shape).index_add_(0, assignments.tokens, y)
