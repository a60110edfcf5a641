"""Taking tokens to the ranks of their experts, and the results back."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwise.state import Grid, collectives

NOT_A_NUMBER = -(2**62)  # in place of a choice whose weight is NaN


@dataclass(frozen=True)
class Assignments:
    """The work of this rank's experts: pairs of a token and an expert, sorted by expert."""

    tokens: Tensor  # [pairs], which row of the delivered tokens
    experts: Tensor  # [pairs], which of the local experts
    weights: Tensor  # [pairs], the factor on the expert's output
    counts: list[int]  # the pairs of each local expert
    key: Tensor | None  # [pairs], the token's key


@dataclass(frozen=True)
class Delivery:
    """What a dispatcher brings to this rank."""

    x: Tensor  # [delivered, d_model]
    assignments: Assignments
    combine: Callable[[Tensor], Tensor]  # from that shape back to the senders' [tokens, d_model]


def local_experts(num_experts: int, grid: Grid) -> range:
    """The global numbers of the experts that this rank holds, or holds a part of."""
    ep, etp = grid.size("ep"), grid.size("etp")
    if num_experts < 1:
        raise ValueError(f"num_experts={num_experts} must be at least 1.")
    if num_experts % ep:
        best = math.gcd(num_experts, ep * etp)
        raise ValueError(
            f"ep={ep} does not divide num_experts={num_experts}; "
            f"ep={best},etp={ep * etp // best} uses the same ranks."
        )
    count = num_experts // ep
    return range(grid.rank("ep") * count, (grid.rank("ep") + 1) * count)


def count_faults(choices: Tensor, num_experts: int) -> Tensor:
    """`[2]`: the choices that are `NOT_A_NUMBER`, and the others that name no expert."""
    broken = (choices == NOT_A_NUMBER).sum()
    return torch.stack([broken, ((choices < -1) | (choices >= num_experts)).sum() - broken])


class Dispatcher:
    """Dropless dispatch: an uneven all-to-all over ep, then an all-gather over etp.

    A token goes once to each rank that has any of its experts, and comes back as their sum. The
    host waits for the device once, to learn the sizes.
    """

    def __init__(self, num_experts: int, grid: Grid | None = None) -> None:
        self.grid = grid or Grid.alone()
        self.num_experts = num_experts
        self.mine = local_experts(num_experts, self.grid)

    def __call__(
        self,
        x: Tensor,
        choices: Tensor,
        weights: Tensor,
        key: Tensor | None = None,
        *,
        faults: Tensor | None = None,
    ) -> Delivery:
        """Deliver `[tokens, d_model]` by their `[tokens, top_k]` choices, where -1 is none.

        Args:
            weights: `[tokens, top_k]`, the factor on each chosen expert's output.
            key: `[tokens]`, which travels with the tokens.
            faults: `[2]`, how many NaN weights and unknown choices there are, if the caller has
                looked at more than these tokens. Either raises on all ranks of the exchange.
        """
        grid, ep = self.grid, self.grid.size("ep")
        if faults is None:
            marked = choices.masked_fill(weights.isnan(), NOT_A_NUMBER)
            faults = count_faults(marked, self.num_experts)
        # Column ep, like expert number num_experts, collects what goes nowhere.
        chosen = choices.where((choices >= 0) & (choices < self.num_experts), self.num_experts)
        needed = x.new_zeros(len(x), ep + 1, dtype=torch.bool)
        needed = needed.scatter_(1, chosen // len(self.mine), True)[:, :ep]
        rows, counts = self._exchange_sizes(needed, chosen, faults)
        if grid.size("experts") == 1:
            return Delivery(x, self._assign(chosen, weights, key, counts), lambda y: y)

        send = rows[grid.rank("ep"), grid.rank("etp")].tolist()
        receive = rows[:, grid.rank("etp"), grid.rank("ep")].tolist()
        gathered = rows[:, :, grid.rank("ep")].sum(0).tolist()
        sent = torch.nonzero_static(needed.T, size=sum(send))[:, 1]

        def there(values: Tensor) -> Tensor:
            values = values.index_select(0, sent)
            values = collectives.all_to_all(values, grid.group("ep"), send, receive)
            return collectives.all_gather(values, grid.group("etp"), sizes=gathered)

        def back(y: Tensor) -> Tensor:
            y = collectives.reduce_scatter(y, grid.group("etp"), sizes=gathered)
            y = collectives.all_to_all(y, grid.group("ep"), receive, send)
            return y.new_zeros(len(x), *y.shape[1:]).index_add_(0, sent, y)

        if key is None:
            chosen = there(chosen)
        else:
            both = there(torch.cat([chosen, key[:, None]], dim=1))
            chosen, key = both[:, :-1], both[:, -1]
        return Delivery(there(x), self._assign(chosen, there(weights), key, counts), back)

    def _exchange_sizes(
        self, needed: Tensor, chosen: Tensor, faults: Tensor
    ) -> tuple[Tensor, list[int]]:
        """The rows that each rank sends to each, `[ep, etp, ep]`, and each local expert's pairs.

        Faults travel with the sizes, so that no rank waits for one that has raised.
        """
        grid, ep = self.grid, self.grid.size("ep")
        pairs = chosen.new_zeros(self.num_experts + 1)
        pairs.index_add_(0, chosen.flatten(), torch.ones_like(chosen).flatten())
        mine = torch.cat([needed.sum(0), pairs[:-1], faults])
        table = collectives.gather(mine[None], grid.group("experts")).cpu()

        broken, unknown = table[:, -2:].sum(0).tolist()
        if broken:
            raise FloatingPointError(
                "The router's scores are NaN: its input or its weight is not finite."
            )
        if unknown:
            raise ValueError(
                f"A choice names no expert: it must be 0 to {self.num_experts - 1}, or -1 for none."
            )
        counts = table[:, ep + self.mine.start : ep + self.mine.stop].sum(0)
        return table[:, :ep].unflatten(0, (ep, -1)), counts.tolist()

    def _assign(
        self, chosen: Tensor, weights: Tensor, key: Tensor | None, counts: list[int]
    ) -> Assignments:
        # Counted from the first local expert, those of other ranks sort last.
        local = (chosen.flatten() - self.mine.start) % (self.num_experts + 1)
        experts, pairs = (values[: sum(counts)] for values in local.sort(stable=True))
        tokens = pairs // chosen.shape[1]
        weights = weights.flatten().index_select(0, pairs)
        return Assignments(tokens, experts, weights, counts, None if key is None else key[tokens])
