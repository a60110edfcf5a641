"""Dispatch whose bits are the same at any ep.

`Dispatcher` sums a token's outputs where they are computed, and runs an expert on all ranks' tokens
at once. Both depend on ep. Here each pair of a token and an expert travels alone, each expert runs
once for each rank's pairs, and a token's own rank sums them in the order of its choices.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from shardwise.moe._dispatch.exchange import Hop
from shardwise.moe._dispatch.message import Message
from shardwise.moe._dispatch.pairs import Assignments
from shardwise.moe._dispatch.sizes import checked, unknown_choices
from shardwise.state import Grid, collectives


@dataclass(frozen=True)
class BySource(Assignments):
    """One pair for each delivered row. They are sorted by source, and only then by expert."""

    sources: list[list[int]]  # each one's `counts`


def by_source(message: Message, experts: nn.Module, num_experts: int, grid: Grid) -> Tensor:
    """The weighted sums for `message.x`. All ranks of the exchange call this, and wait once."""
    x, weights, choices, key = message
    tokens, top_k = choices.shape
    pairs = Message(
        x[:, None].expand(-1, top_k, -1).flatten(0, 1),
        weights.reshape(-1, 1),
        choices.reshape(-1, 1).int(),
        None if key is None else key[:, None].expand(-1, top_k).flatten(),
    )
    hop, counts = _plan(choices.flatten(), num_experts, grid)
    came = pairs.unpack(hop.there(pairs.pack())())
    rows, local = torch.arange(len(came.x), device=x.device), came.choices[:, 0] % counts.shape[1]
    totals, sources = counts.sum(0).tolist(), counts.tolist()
    assignments = BySource(rows, local.long(), came.weights[:, 0], totals, came.key, sources)
    returned = hop.back(experts(came.x, assignments))()
    return returned.view(tokens, top_k, x.shape[1]).sum(1, dtype=x.dtype)


def _plan(choices: Tensor, num_experts: int, grid: Grid) -> tuple[Hop, Tensor]:
    """The hop of `[pairs]`, and on the host `[sources, experts]`, the pairs that come here."""
    ep, etp, group = grid.size("ep"), grid.size("etp"), grid.group("experts")
    unknown = unknown_choices(choices, num_experts)
    experts, order = choices.where(choices >= 0, num_experts).sort(stable=True)
    starts = torch.searchsorted(experts, torch.arange(num_experts + 1, device=choices.device))
    table = collectives.gather(torch.cat([starts.diff(), unknown[None]])[None], group).cpu()
    counts = checked(table[:, :-1], table[:, -1].sum(), num_experts).unflatten(1, (ep, -1))

    sizes = counts[grid.rank("experts")].sum(1).tolist()
    # Each of an expert's etp ranks gets the pair.
    runs = [run for run in order[: sum(sizes)].split(sizes) for _ in range(etp)]
    mine = counts[:, grid.rank("ep")]
    hop = Hop(group, torch.cat(runs), len(choices), [*map(len, runs)], mine.sum(1).tolist())
    return hop, mine
