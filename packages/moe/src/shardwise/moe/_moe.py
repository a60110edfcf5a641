"""The mixture-of-experts layer: route, dispatch, compute, combine."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from shardwise.moe._balance import balance_per_token, count_choices, document_numbers
from shardwise.moe._dispatch import Dispatcher
from shardwise.moe._experts import Experts
from shardwise.moe._router import Router
from shardwise.moe._tokens import TokenShare
from shardwise.state import Activation, Grid, InitRule, Term, Uniform, autocast_dtype, collectives


@dataclass(frozen=True)
class Routing:
    """What a call did with its rows. It is equal on ranks that share them.

    Attributes:
        balance: the balance loss, whose mean is 1 when every document spreads evenly.
        counts: `[experts]` int64, how often each expert was chosen.
    """

    balance: Term
    counts: Tensor


class MoE(nn.Module):
    """A dropless mixture of `num_experts` feed-forward experts, `top_k` of them for each token."""

    def __init__(
        self,
        d_model: int,
        d_ff: int,
        num_experts: int,
        top_k: int = 2,
        activation: str | Activation = "swiglu",
        *,
        init: InitRule = Uniform(),
        output_init: InitRule | None = None,
        grid: Grid | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.grid = grid = grid or Grid.alone()
        self.num_experts = num_experts
        self.dispatcher = Dispatcher(num_experts, grid)
        self.router = Router(
            d_model, num_experts, top_k, init=init, grid=grid, dtype=dtype, device=device
        )
        self.experts = Experts(
            d_model,
            d_ff,
            num_experts,
            activation,
            init=init,
            output_init=output_init,
            grid=grid,
            dtype=dtype,
            device=device,
        )

    def forward(self, x: Tensor, segment_ids: Tensor | None = None) -> tuple[Tensor, Routing]:
        """Map `[batch, local_seq, d_model]` to the same shape, with zeros on padding.

        Args:
            segment_ids: whole rows, `[batch, seq]`. By default each row is one document.
        """
        share = TokenShare(self.grid, x.shape[1])
        if segment_ids is None:
            segment_ids = x.new_ones(len(x), share.length, dtype=torch.long)
        if segment_ids.shape != (len(x), share.length):
            raise ValueError(
                f"segment_ids has the shape {list(segment_ids.shape)}, but whole rows of this "
                f"input are {[len(x), share.length]} under {self.grid.layout}."
            )
        real = share.select(segment_ids) != 0
        tokens = share.take(x).where(real[..., None], 0)

        route = self.router(tokens)
        choices = route.choices.where(real[..., None], -1)
        delivery = self.dispatcher(
            tokens.flatten(0, 1).to(autocast_dtype(x)),
            choices.flatten(0, 1),
            route.weights.flatten(0, 1),
        )
        y = delivery.combine(self.experts(delivery.x, delivery.assignments)).view_as(tokens)

        documents = document_numbers(segment_ids)
        counts = count_choices(
            share.collect(choices), documents, documents.numel(), self.num_experts
        )
        balance = balance_per_token(route.probabilities, counts[share.select(documents)]).sum()
        balance = collectives.reduce(balance, self.grid.group("row"))
        return share.restore(y), Routing(Term(balance, segment_ids.count_nonzero()), counts.sum(0))
