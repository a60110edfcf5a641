"""Feed-forward experts whose weights are stacked."""

from functools import partial

import torch
from torch import Tensor, nn

from shardwise.moe._dispatch import Assignments, local_experts
from shardwise.moe._fused import fused_experts
from shardwise.moe._grouped import grouped_linear, has_grouped_kernel
from shardwise.state import (
    Activation,
    Constant,
    Grid,
    InitRule,
    Uniform,
    add_parameter,
    fold_key,
    keyed_mask,
    local_tensor,
    mark_replicated,
    resolve_activation,
    shard_ranges,
)


class Experts(nn.Module):
    """`num_experts` MLPs. The stacked weights are cut over ep by expert and over etp by `d_ff`.

    `gate` and `up` are `[experts, d_ff, d_model]`, and `down` is `[experts, d_model, d_ff]`.

    Args:
        activation: `"gelu"`, `"gelu_tanh"`, `"relu"` or `"silu"`; the gated `"swiglu"`, `"geglu"`,
            `"geglu_tanh"` or `"reglu"`; or any elementwise callable.
        gated: whether a callable gates.
        dropout, output_dropout: the rates after the activation and on each expert's output. They
            are keyed by token, expert and feature.
        init, output_init: the rules for the first products, and for `down` if that differs. Switch
            Transformer's is `TruncatedNormal(gain=0.1)`.
    """

    gate: nn.Parameter | None
    up: nn.Parameter
    down: nn.Parameter
    gate_bias: nn.Parameter | None
    up_bias: nn.Parameter | None
    down_bias: nn.Parameter | None

    def __init__(
        self,
        d_model: int,
        d_ff: int,
        num_experts: int,
        activation: str | Activation = "swiglu",
        *,
        gated: bool | None = None,
        bias: bool = False,
        dropout: float = 0.0,
        output_dropout: float = 0.0,
        init: InitRule = Uniform(),
        output_init: InitRule | None = None,
        grid: Grid | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        if not (0 <= dropout < 1 and 0 <= output_dropout < 1):
            raise ValueError(
                f"dropout={dropout} and output_dropout={output_dropout} must be from 0 to below 1."
            )
        self.grid = grid = grid or Grid.alone()
        self.mine = local_experts(num_experts, grid)
        self.dropout, self.output_dropout = dropout, output_dropout
        self.activation, gated = resolve_activation(activation, gated)
        # A user's callable may hold trainable tensors, which the fused path would not see.
        self._fusable = self.activation if isinstance(activation, str) and not bias else None
        if isinstance(activation, nn.Module):
            # All experts share it, and each rank applies it to other tokens or features.
            mark_replicated(activation, grid, partial=True)

        add = partial(add_parameter, self, grid=grid, dtype=dtype, device=device)
        for name in ("gate", "up", "down", "gate_bias", "up_bias", "down_bias"):
            self.register_parameter(name, None)
        for name in ("gate", "up") if gated else ("up",):
            add(name, (num_experts, d_ff, d_model), init, split={"ep": 0, "etp": 1})
            if bias:
                add(f"{name}_bias", (num_experts, d_ff), Constant(), split={"ep": 0, "etp": 1})
        add("down", (num_experts, d_model, d_ff), output_init or init, split={"ep": 0, "etp": 2})
        if bias:
            add("down_bias", (num_experts, d_model), Constant(), split={"ep": 0}, partial=True)
        self._features = shard_ranges(d_ff, grid.size("etp"))[grid.rank("etp")]

    @property
    def uses_keys(self) -> bool:
        """Whether it is random in training."""
        return bool(self.dropout or self.output_dropout)

    def forward(self, x: Tensor, assignments: Assignments) -> Tensor:
        """For each of `[tokens, d_model]`, the weighted sum of its local experts' outputs.

        Under etp that is this rank's part of the sum.
        """
        dropping = self.training and self.uses_keys
        if self.activation is self._fusable and not dropping and not has_grouped_kernel(x):
            inner = [local_tensor(w, self.grid) for w in (self.gate, self.up) if w is not None]
            down = local_tensor(self.down, self.grid)
            return fused_experts(x, assignments, self.activation, inner, down)

        rows = x.index_select(0, assignments.tokens)
        hidden = self._linear(rows, self.up, self.up_bias, assignments)
        if self.gate is None:
            hidden = self.activation(hidden)
        else:
            gate = self._linear(rows, self.gate, self.gate_bias, assignments)
            hidden = self.activation(gate) * hidden
        hidden = self._drop(hidden, self.dropout, 0, self._features, assignments)

        weights = assignments.weights[:, None].to(hidden.dtype)
        y = self._linear(hidden * weights, self.down, None, assignments)
        if self.down_bias is not None:
            # Of the etp ranks' parts, only the first has the bias. The others stay in the graph.
            share = weights * (self.grid.rank("etp") == 0)
            y = y + share * self._of_each_pair(self.down_bias, assignments).to(y.dtype)
        y = self._drop(y, self.output_dropout, 1, range(x.shape[1]), assignments)
        return y.new_zeros(x.shape).index_add_(0, assignments.tokens, y)

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, pairs: Assignments) -> Tensor:
        y = grouped_linear(x, local_tensor(weight, self.grid), pairs.counts)
        return y if bias is None else y + self._of_each_pair(bias, pairs).to(y.dtype)

    def _of_each_pair(self, bias: Tensor, pairs: Assignments) -> Tensor:
        return local_tensor(bias, self.grid).index_select(0, pairs.experts)

    def _drop(self, x: Tensor, p: float, place: int, features: range, pairs: Assignments) -> Tensor:
        if not (self.training and p):
            return x
        key = torch.randint(2**62, (len(x),), device=x.device) if pairs.key is None else pairs.key
        key = fold_key(key, 2 * (self.mine.start + pairs.experts) + place)
        return x.where(keyed_mask(key, features, p), 0) / (1 - p)
