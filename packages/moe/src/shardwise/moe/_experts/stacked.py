"""Feed-forward experts whose weights are stacked."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from shardwise.moe._dispatch.by_source import BySource
from shardwise.moe._dispatch.dispatcher import local_experts
from shardwise.moe._dispatch.pairs import Assignments, Pairs, pairs_of, sort_pairs
from shardwise.moe._experts.fused import fused_experts
from shardwise.moe._experts.grouped import grouped_linear, has_grouped_kernel, is_aligned
from shardwise.moe._experts.linear import Linear
from shardwise.moe._experts.permute import to_pairs, to_tokens
from shardwise.moe._experts.stack import Stack
from shardwise.moe._experts.tiles import in_tiles, tiled_linear
from shardwise.state import (
    Activation,
    Constant,
    Factors,
    Grid,
    InitRule,
    Uniform,
    add_parameter,
    at_least_float32,
    autocast_dtype,
    fold_key,
    gate_with,
    keyed_mask,
    local_tensor,
    low_rank,
    mark_replicated,
    resolve_activation,
    shard_ranges,
)


class Experts(nn.Module):
    """`num_experts` MLPs. The stacked weights are sharded over ep by expert and over etp by `d_ff`.

    `gate` and `up` are `[experts, d_ff, d_model]`, and `down` is `[experts, d_model, d_ff]`.

    Args:
        activation: `"gelu"`, `"gelu_tanh"`, `"relu"`, `"relu2"` or `"silu"`; the gated `"swiglu"`,
            `"geglu"`, `"geglu_tanh"` or `"reglu"`; a `ClampedSwiGLU`; or any elementwise callable.
        gated: whether a callable gates.
        dropout, output_dropout: after the activation, and on each expert's output. They are
            keyed by token, expert and feature.
        init, output_init: the rules for `gate` and `up`, and for `down` if that differs. Switch
            Transformer's is `TruncatedNormal(gain=0.1)`.
    """

    gate: nn.Parameter | None
    up: nn.Parameter
    down: nn.Parameter
    gate_bias: nn.Parameter | None
    up_bias: nn.Parameter | None
    down_bias: nn.Parameter | None
    low_rank_weights = ("gate", "up", "down")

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
        self._name = activation if isinstance(activation, str) else None
        self._named = self.activation if self._name else None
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

    @property
    def fusable(self) -> bool:
        """Whether the fused function can run them: a named activation, no bias, no dropout."""
        random = self.training and self.uses_keys
        return bool(self._activation_name()) and self.up_bias is None and not random

    def forward(self, x: Tensor, assignments: Assignments) -> Tensor:
        """For each of `[tokens, d_model]`, the weighted sum of its local experts' outputs.

        Under etp that is this rank's part of the sum.
        """
        if isinstance(assignments, BySource):
            return self._one_by_one(x, assignments)
        return self._compute(x, pairs_of(assignments, x.shape[0]), self._stack())

    def _one_by_one(self, x: Tensor, pairs: BySource) -> Tensor:
        """Each expert as a stack of one, for each source: no kernel sees what else a rank has."""
        counts = [count for source in pairs.sources for count in source]
        # Made anew for each source, so that each one's gradient reaches the weights on its own.
        stacks = [stack for _ in pairs.sources for stack in self._stack().singles()]
        keys = [None] * len(counts) if pairs.key is None else pairs.key.split(counts)
        parts = x.split(counts), pairs.weights[:, None].split(counts), keys, stacks
        outputs = []
        for rows, weights, key, stack in zip(*parts, strict=True):
            ends = torch.tensor([len(rows)], dtype=torch.int32, device="cpu")
            choices = torch.zeros_like(weights, dtype=torch.long)
            own = sort_pairs(choices, weights, key, 1, host_ends=ends)
            outputs.append(self._compute(rows, own, stack))
        return torch.cat(outputs)

    def _stack(self) -> Stack:
        def local(*tensors: Tensor | None) -> list[Tensor]:
            return [local_tensor(x, self.grid) for x in tensors if x is not None]

        return Stack(
            local(self.gate, self.up, self.down),
            local(self.gate_bias, self.up_bias, self.down_bias),
            [low_rank(self, w) for w in self.low_rank_weights if getattr(self, w) is not None],
            self.mine.start,
        )

    def _compute(self, x: Tensor, pairs: Pairs, stack: Stack) -> Tensor:
        (*inner, down), biases, terms, first = stack
        name = self._activation_name()
        if name and self.fusable and not any(terms) and _loops(x, pairs, down):
            return fused_experts(x, pairs, name, inner, down)

        pairs, linear = _matmuls(x, pairs, down, *(term.A for term in terms if term))
        survivors = self._kept(self.dropout, 0, self._features, pairs, first)

        def activate(projections: Tensor) -> Tensor:
            hidden = _activated(projections, self.activation, self.gate is not None)
            return hidden if survivors is None else hidden.where(survivors, 0) / (1 - self.dropout)

        y = _formula(x, pairs, linear, inner, biases[:-1], activate, down, not name, terms)
        if biases:
            # Of the etp ranks' parts, only the first has the bias. The others stay in the graph.
            y = _with_bias(y, biases[-1] * (self.grid.rank("etp") == 0), pairs)
        kept = self._kept(self.output_dropout, 1, range(x.shape[1]), pairs, first)
        return to_tokens(y if kept is None else y.where(kept, 0) / (1 - self.output_dropout), pairs)

    def _activation_name(self) -> str | None:
        """None for a user's callable, which may hold parameters or draw at random."""
        return self._name if self.activation is self._named else None

    def _kept(
        self, p: float, place: int, features: range, pairs: Pairs, first: int
    ) -> Tensor | None:
        """The mask of a dropout, `[pairs, features]`, if there is one."""
        if not (self.training and p):
            return None
        key = torch.randint_like(pairs.tokens, 2**62) if pairs.key is None else pairs.key
        key = fold_key(key, 2 * (first + pairs.experts) + place)
        return keyed_mask(key, features, p)


def grouped_mlp(
    x: Tensor,
    assignments: Assignments,
    up: Tensor,
    down: Tensor,
    activation: str | Activation,
    *,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    output: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Tensor:
    """What `Experts` computes, by the same kernels, with this rank's weights of your own.

    Args:
        up: `[experts, width, d_model]`. For a gated activation's name, the gate's rows come first.
        down: `[experts, d_model, d_ff]`.
        activation: a name, as in `Experts`, or a function from `[pairs, width]` to `[pairs, d_ff]`.
        up_bias, down_bias: `[experts, width]` and `[experts, d_model]`.
        output: maps the experts' `[pairs, d_model]`, and their local numbers, to what is weighted.
    """
    pairs, named = pairs_of(assignments, x.shape[0]), isinstance(activation, str)
    function, gated = resolve_activation(activation)
    plain = up_bias is None and down_bias is None and output is None
    if isinstance(activation, str) and plain and _loops(x, pairs, down):
        return fused_experts(x, pairs, activation, up.chunk(2, 1) if gated else [up], down)

    pairs, linear = _matmuls(x, pairs, down)
    # The router's factors go on the narrower activations, unless `output` lies between.
    early = pairs._replace(weights=pairs.real) if output else pairs
    activate = partial(_activated, function=function, gated=gated)
    biases = [] if up_bias is None else [up_bias]
    y = _formula(x, early, linear, [up], biases, activate, down, random=not named)
    if down_bias is not None:
        y = _with_bias(y, down_bias, early)
    if output:
        y = output(y.where(pairs.real[:, None], 0), pairs.experts)
        y = y * pairs.weights[:, None].to(y.dtype)
    return to_tokens(y, pairs)


def _has_kernel(x: Tensor, *weights: Tensor) -> bool:
    return has_grouped_kernel(x) and all(is_aligned(w, autocast_dtype(x)) for w in weights)


def _loops(x: Tensor, pairs: Pairs, down: Tensor) -> bool:
    """Whether the host runs the experts one after another."""
    return pairs.host_ends is not None and not _has_kernel(x, down)


def _matmuls(x: Tensor, pairs: Pairs, *weights: Tensor) -> tuple[Pairs, Linear]:
    """The fastest matmuls for this device, and the pairs as they need them."""
    if _has_kernel(x, *weights):
        return pairs, Linear(partial(grouped_linear, ends=pairs.ends, kernel=True))
    if pairs.host_ends is None:
        pairs, owners = in_tiles(pairs)
        return pairs, Linear(tiled_linear, owners=owners)
    return pairs, Linear(partial(grouped_linear, ends=pairs.host_ends, kernel=False), at_once=False)


def _formula(
    x: Tensor,
    pairs: Pairs,
    linear: Linear,
    inner: list[Tensor],
    biases: list[Tensor],
    activate: Activation,
    down: Tensor,
    random: bool,
    terms: Sequence[Factors | None] = (),
) -> Tensor:
    """Each pair's weighted output, `[pairs, d_model]`, without the last bias.

    `terms` are the low-rank ones of `inner` and then of `down`.
    """
    dtype, real = autocast_dtype(x), pairs.real[:, None]

    def rows(x: Tensor) -> Tensor:
        return to_pairs(x.to(dtype), pairs)

    def hidden(projections: Tensor, weights: Tensor) -> Tensor:
        # The matmuls leave spare rows uninitialised: one mask is for forward, one for backward.
        projections = projections.where(real, 0)
        if biases:
            projections = projections + _of_pairs(torch.cat(biases, 1), pairs).to(dtype)
        return (activate(projections) * weights).where(real, 0).to(dtype)

    weights = pairs.weights[:, None].to(dtype)
    projections = linear.adapted(rows, [x], inner, terms[:-1])
    return linear.adapted(hidden, [projections, weights], [down], terms[-1:], random)


def _activated(projections: Tensor, function: Activation, gated: bool) -> Tensor:
    if not gated:
        return function(projections)
    gate, up = projections.chunk(2, dim=1)
    return gate_with(function, gate, up)


def _with_bias(y: Tensor, bias: Tensor, pairs: Pairs) -> Tensor:
    return y + pairs.weights[:, None].to(y.dtype) * _of_pairs(bias, pairs).to(y.dtype)


def _of_pairs(bias: Tensor, pairs: Pairs) -> Tensor:
    """Widened, or a GPU would round its gradient at each of an expert's pairs."""
    return at_least_float32(bias).index_select(0, pairs.experts)
