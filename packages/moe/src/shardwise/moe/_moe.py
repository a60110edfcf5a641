"""The mixture-of-experts layer: route, dispatch, compute, combine."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from shardwise.moe._dense import ReplicatedLinear, SharedExpert, adopt, run_dense
from shardwise.moe._dispatch.by_source import by_source
from shardwise.moe._dispatch.dispatcher import Delivery, Dispatcher, dispatch_cost
from shardwise.moe._dispatch.message import Message
from shardwise.moe._dispatch.sizes import unknown_choices
from shardwise.moe._experts.modules import ModuleExperts
from shardwise.moe._experts.stacked import Experts
from shardwise.moe._parts import DenseLayer, ExpertsFactory, RouterFactory
from shardwise.moe._routing.balance import (
    Scope,
    check_scope,
    count_choices,
    loss_sums,
    scope_numbers,
)
from shardwise.moe._routing.capacity import Capacity
from shardwise.moe._routing.router import Route, Router, checked_route
from shardwise.moe._routing.tokens import TokenShare
from shardwise.state import (
    Activation,
    Grid,
    InitRule,
    Keyed,
    Term,
    Uniform,
    autocast_dtype,
    collectives,
    fold_key,
    mark_replicated,
    resolve_activation,
    undeclared_parameters,
)
from shardwise.state.autograd import in_reentrant_checkpoint
from shardwise.state.costs import Call, Cost
from shardwise.state.step import declare_loss

_ROUTER, _CAPACITY, _EXPERTS = range(3)  # each part gets keys of its own


@dataclass  # Not frozen: Lightning sets the fields of what passes through a model.
class Routing:
    """What a call did with its rows. It is equal on ranks that share them.

    Attributes:
        balance: the balance loss, whose mean is 1 for an even load. Add it to your loss.
        z_loss: the squared `logsumexp` of the router's logits.
        counts: `[experts]` int64, how often each expert was chosen, before dropping.
        choices: `[batch, seq, top_k]`, before dropping, with -1 on padding. It can be replayed.
        dropped: `[batch, seq, top_k]` bool, the choices that were over capacity.
        terms: the losses that a router of your own has returned, by name.
        logits, probabilities: under `scores=True`, the router's `[batch, seq, experts]`, with zeros
            on padding. They are differentiable.
    """

    balance: Term
    z_loss: Term
    counts: Tensor
    choices: Tensor
    dropped: Tensor
    terms: dict[str, Term] = field(default_factory=dict)
    logits: Tensor | None = None
    probabilities: Tensor | None = None


class MoE(Keyed):
    """A mixture of `num_experts` experts, `top_k` of them for each token. Dropless by default.

    Args:
        activation: as in `Experts`.
        shared: an expert that sees every token: the `d_ff` of an MLP, or a module that maps
            `[batch, local_seq, d_model]` to the same shape.
        shared_gate: scale the shared expert by a learned sigmoid of the token.
        residual: a module like `shared`, which a learned two-way softmax mixes with the rest.
        capacity: drop the choices that exceed it.
        balance_scope: take the balance loss over each `"document"` or each `"row"`.
        router, experts, dispatcher: each is called as its default class is. To set a part's
            options pass, for example, `partial(Router, score="sigmoid")`. A part with a true
            `uses_keys` attribute gets a key for each token in training.
        site: as in `Keyed`.
        init, output_init: the rules for the weights, and for those of the experts' outputs. If
            given, they and `activation` go to the experts, and `init` to the router too.
    """

    def __init__(
        self,
        d_model: int,
        d_ff: int,
        num_experts: int,
        top_k: int = 2,
        activation: str | Activation = "swiglu",
        shared: int | DenseLayer | None = None,
        grid: Grid | None = None,
        *,
        shared_gate: bool = False,
        residual: DenseLayer | None = None,
        capacity: Capacity | None = None,
        balance_scope: Scope = "document",
        router: RouterFactory = Router,
        experts: ExpertsFactory = Experts,
        dispatcher: Callable[[int, Grid], Dispatcher] = Dispatcher,
        site: int | str | None = None,
        init: InitRule | None = None,
        output_init: InitRule | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        grid = grid or Grid.alone()
        if shared_gate and shared is None:
            raise ValueError("shared_gate scales a shared expert: give one with shared=.")
        if not isinstance(capacity, Capacity | None):
            raise TypeError(f"capacity={capacity!r} must be a Capacity, such as Capacity(1.25).")
        where: dict[str, Any] = {"grid": grid, "dtype": dtype, "device": device}
        if isinstance(router, nn.Module) or isinstance(experts, nn.Module):
            raise TypeError("router and experts take a class or a partial of one, not a module.")
        other = None if activation == "swiglu" else activation
        options = _given(activation=other, init=init, output_init=output_init)
        dispatch = dispatcher(num_experts, grid)
        parts = (
            cast(nn.Module, router(d_model, num_experts, top_k, **_given(init=init), **where)),
            cast(nn.Module, experts(d_model, d_ff, num_experts, **options, **where)),
        )
        _declare(*parts, grid)
        noisy = any(getattr(part, "uses_keys", False) for part in parts)
        drops_at_random = capacity is not None and capacity.drop == "random"
        super().__init__(site, active=noisy or drops_at_random, grid=grid, device=device)

        self._noisy, self._drops_at_random = noisy, drops_at_random
        self.d_model, self.d_ff, self.num_experts, self.top_k = d_model, d_ff, num_experts, top_k
        self.capacity, self.balance_scope = capacity, check_scope(balance_scope)
        self.dispatcher, self._exact = dispatch, False
        self.router, self.experts = parts
        init = init or Uniform()
        if type(shared) is int:
            form = resolve_activation(activation)
            if isinstance(self.experts, Experts):
                form = (self.experts.activation, self.experts.gate is not None)
            shared = SharedExpert(d_model, shared, *form, init, output_init or init, **where)
        self.shared = None if shared is None else adopt(shared, grid)
        self.shared_gate = ReplicatedLinear(d_model, 1, init, **where) if shared_gate else None
        self.residual = None if residual is None else adopt(residual, grid)
        self.mixer = None if residual is None else ReplicatedLinear(d_model, 2, init, True, **where)

    def forward(
        self,
        x: Tensor,
        segment_ids: Tensor | None = None,
        key: Tensor | None = None,
        choices: Tensor | None = None,
        *,
        scores: bool = False,
    ) -> tuple[Tensor, Routing]:
        """Map `[batch, local_seq, d_model]` to the same shape, with zeros on padding.

        A flat `[tokens, d_model]` is taken as one row, and the other arguments are then flat too.

        Args:
            segment_ids: full rows, `[batch, seq]`, or a 0/1 mask. By default a row is a document.
            key: full rows of `token_keys`, for noise, dropout and random dropping.
            choices: full rows, `[batch, seq, top_k]`, to replay in place of the router's own.
            scores: also report the router's logits and probabilities, gathered to full rows.
        """
        if in_reentrant_checkpoint():
            raise ValueError(
                "A reentrant checkpoint would leave the balance loss and the z-loss without a "
                "gradient: pass use_reentrant=False."
            )
        shape = x.shape
        if x.ndim == 2:
            x = x[None]
            segment_ids, key, choices = (
                t if t is None else t[None] for t in (segment_ids, key, choices)
            )
        share, padded = self._checked_share(x, segment_ids, choices), segment_ids is not None
        if segment_ids is None:
            segment_ids = x.new_ones(len(x), share.length, dtype=torch.long)
        random = self._drops_at_random or (self._noisy and self.training)
        keys = self.site_keys(key, segment_ids.shape, x.device) if random else None

        def keys_for(part: int) -> Tensor | None:
            return None if keys is None else fold_key(share.select(keys), part)

        x = x.where(self.grid.split_tokens(segment_ids)[..., None] != 0, 0) if padded else x
        tokens, real = share.take(x), share.select(segment_ids) != 0
        replay = None if choices is None else share.select(choices).long()
        route = self.router(tokens, keys_for(_ROUTER), replay)
        route = checked_route(route, self.router, tokens, self.num_experts, self.top_k)

        # Balance and capacity need the choices of full rows.
        chosen = share.collect(route.choices.where(real[..., None], -1))
        known = unknown_choices(chosen, self.num_experts) == 0
        chosen = chosen.clamp(-1, self.num_experts - 1)
        dropped = self._dropped(chosen, route, segment_ids, keys, share)
        # One unknown choice spoils all, so that the dispatcher refuses it on every rank of the row.
        kept = chosen.masked_fill(dropped, -1).where(known, self.num_experts)

        expert_keys = keys_for(_EXPERTS)
        message = Message(
            tokens.flatten(0, 1).to(autocast_dtype(x)),
            route.weights.flatten(0, 1),
            share.select(kept).flatten(0, 1),
            None if expert_keys is None else expert_keys.flatten(),
        )
        routed = self._start(message)
        # The dense parts run while the tokens travel.
        shared, residual = (
            None if part is None else run_dense(part, x, tokens, share, key)
            for part in (self.shared, self.residual)
        )
        y = routed().view_as(tokens)
        if shared is not None or residual is not None:
            y = self._mix(y, shared, residual, tokens).where(real[..., None], 0)

        groups = scope_numbers(segment_ids, self.balance_scope)
        counts = count_choices(chosen, groups, self.num_experts)
        sums = loss_sums(route.logits, route.probabilities, counts[share.select(groups)], real)
        own = {
            name: x.where(real, 0).sum(dtype=sums.dtype) for name, x in (route.terms or {}).items()
        }
        sums = torch.cat([sums, torch.stack([*own.values()])]) if own else sums
        balance, z_loss, *others = self._terms(sums, segment_ids.count_nonzero())
        rows = slice(None) if len(shape) == 3 else 0
        routing = Routing(balance, z_loss, counts.sum(0), chosen[rows], dropped[rows])
        routing.terms = dict(zip(own, others, strict=True))
        if scores:
            both = torch.stack([route.logits, route.probabilities], -1)
            both = share.gather(both.where(real[..., None, None], 0))[rows]
            routing.logits, routing.probabilities = (x.clone() for x in both.unbind(-1))
        y = share.restore(collectives.mark_local(y.view_as(y), self.grid.group("row")))
        return y.view(shape).clone(), routing

    def use_exact_kernels(self) -> None:
        """From now on, give the same bits at any ep. `state.make_exact` calls this."""
        experts = self.experts
        if type(self.dispatcher) is not Dispatcher or type(experts).forward is not Experts.forward:
            raise ValueError("An exact MoE has the default dispatcher and Experts, not your own.")
        if isinstance(activation := experts.activation, nn.Module) and [*activation.parameters()]:
            raise ValueError(
                f"The experts share the parameters of a {type(activation).__name__}, so the sum of "
                "their gradients depends on ep, and can't be exact."
            )
        self._exact = True

    def flops(self, lengths: Sequence[int]) -> int:
        """The matmuls' operations in forward and backward, over all ranks, for these documents.

        A part without `flops` of its own counts a matmul for each of its weight matrices.
        """
        experts, tokens = self.experts, sum(lengths)
        if isinstance(experts, Experts):
            each = self.d_model * self.d_ff * (2 if experts.gate is None else 3)
        else:
            held = len(experts.mine) if isinstance(experts, ModuleExperts) else self.num_experts
            each = _matrix_elements(experts) // held
        return 6 * tokens * self.top_k * each + sum(
            part.flops(lengths) if hasattr(part, "flops") else 6 * tokens * _matrix_elements(part)
            for part in cast(Iterable[Any], self.children())
            if part is not experts
        )

    def cost(self, call: Call) -> Cost:
        """The bytes that a call keeps and sends, under an even load.

        `shared` and `residual` are asked for their own `cost`, if they have one.
        """
        grid, tp = self.grid, self.grid.size("tp")
        tokens = call.rows * call.length / grid.size("row")
        routed = tokens * self.d_model
        total = dispatch_cost(call, routed, self.num_experts, self.top_k, grid)
        ours = self.experts if isinstance(self.experts, Experts) else None
        inner = tokens * self.d_ff * (1 if ours and ours.gate is None else 2)
        if ours and ours.fusable:
            total += Cost(call.computed * self.top_k * inner)
        else:  # plain autograd keeps each pair's input and output, in place of what travelled
            pairs = 2 * self.top_k * (routed * grid.size("etp") + inner)
            total = replace(total, saved=call.computed * pairs)
        total += Cost(call.stored * (routed + 2 * tokens * self.num_experts))  # the router's

        # Without sp, each split of the tokens is gathered in backward, and the output in forward.
        gather = {"tp": 0 if grid.layout.sp else (tp - 1) * routed * call.computed}
        total += Cost(forward=gather, backward=gather)
        for part in filter(None, (self.shared, self.residual)):
            total += getattr(part, "cost", lambda call: Cost())(call)
            total += Cost(backward={} if isinstance(part, SharedExpert) else gather)
        return total

    def _terms(self, sums: Tensor, count: Tensor) -> list[Term]:
        """From each term's sum over this rank's share of the tokens."""
        grid = self.grid
        # Copies, as FSDP2 loses its hooks if a unit returns a view that is then changed in place.
        totals = (x.clone() for x in collectives.reduce(sums, grid.group("row")))
        return [Term(declare_loss(total, grid, "sum", count), count, grid) for total in totals]

    def _dropped(
        self,
        chosen: Tensor,
        route: Route,
        segment_ids: Tensor,
        keys: Tensor | None,
        share: TokenShare,
    ) -> Tensor:
        if self.capacity is None:
            return torch.zeros_like(chosen, dtype=torch.bool)
        scores = None
        if self.capacity.drop == "score":
            scores = share.collect(
                route.probabilities.gather(-1, share.select(chosen).clamp(min=0))
            )
        keys = fold_key(keys, _CAPACITY) if keys is not None and self._drops_at_random else None
        tokens = segment_ids.count_nonzero(1)
        limits = self.capacity._limits(tokens, self.top_k, self.num_experts, self.training)
        return self.capacity._dropped(chosen, limits, scores, keys)

    def _start(self, message: Message) -> Callable[[], Tensor]:
        """Send the tokens off, and return a function that gives their experts' weighted sums."""
        if self._exact:
            return partial(by_source, message, self.experts, self.num_experts, self.grid)
        deliver = self._dispatch(message)

        def finish() -> Tensor:
            delivery = deliver()
            return delivery.combine(self.experts(delivery.x, delivery.assignments))

        return finish

    def _dispatch(self, message: Message) -> Callable[[], Delivery]:
        """Send the tokens off, and return a function that waits for those that come here."""
        dispatcher = self.dispatcher
        if type(dispatcher).__call__ is not Dispatcher.__call__:
            delivery = dispatcher(message.x, message.choices, message.weights, message.key)
            return lambda: delivery
        overlap = dispatcher.overlap_local
        if overlap is None:
            overlap = type(self.experts) is Experts and not message.x.is_cpu
        return dispatcher._start(message, self.experts if overlap else None)

    def _mix(
        self, y: Tensor, shared: Tensor | None, residual: Tensor | None, tokens: Tensor
    ) -> Tensor:
        if shared is not None:
            y = y + (shared * self.shared_gate(tokens).sigmoid() if self.shared_gate else shared)
        if residual is not None and self.mixer is not None:
            routed, direct = self.mixer(tokens).softmax(-1).to(y.dtype).split(1, dim=-1)
            y = routed * y + direct * residual
        return y

    def _checked_share(
        self, x: Tensor, segment_ids: Tensor | None, choices: Tensor | None
    ) -> TokenShare:
        if x.ndim != 3 or x.shape[-1] != self.d_model:
            raise ValueError(
                f"MoE takes [batch, local_seq, {self.d_model}] or [tokens, {self.d_model}], not "
                f"{list(x.shape)}."
            )
        share = TokenShare(self.grid, x.shape[1])
        rows = [len(x), share.length]
        given = [("segment_ids", segment_ids, rows), ("choices", choices, [*rows, self.top_k])]
        for name, tensor, shape in given:
            if tensor is not None and list(tensor.shape) != shape:
                raise ValueError(
                    f"{name} has the shape {list(tensor.shape)}, but for full rows of this input "
                    f"it is {shape} under {self.grid.layout}."
                )
        return share


def _given(**options: object) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _declare(router: nn.Module, experts: nn.Module, grid: Grid) -> None:
    """Each tp rank shows the parts other tokens, which their plain parameters can't know."""
    if grid.size("experts") > 1 and (names := undeclared_parameters(experts)):
        raise ValueError(
            f"Under {grid.layout}, nothing says which ranks hold the experts' {', '.join(names)}. "
            "Use add_parameter(..., split={'ep': 0}) or ModuleExperts, or call "
            "mark_replicated(module, grid, partial=True) if every rank has the same."
        )
    mark_replicated(router, grid, partial=True)
    mark_replicated(experts, grid, partial=True)


def _matrix_elements(module: nn.Module) -> int:
    named = module.named_parameters()
    return sum(x.numel() for name, x in named if x.ndim > 1 and not name.endswith("bias"))
