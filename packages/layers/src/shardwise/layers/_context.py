"""Two ways for context ranks, which each have some of a row's tokens, to attend to all of them.

Each takes q, k and v of `[batch, seq / cp, heads, head_dim]`, and gives whole rows of k and v, with
the queries that this rank attends from.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from shardwise.layers._heads import Heads
from shardwise.layers._region import swap_cut
from shardwise.state import Grid


@dataclass(frozen=True)
class Gather:
    """A rank keeps its queries, and gathers everyone's keys and values."""

    grid: Grid
    heads: Heads

    def queries(self, length: int) -> Tensor:
        """The positions that this rank attends from."""
        return self.grid.token_indices(length, sp=False)

    def there(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if self.grid.size("cp") > 1:
            both = self.grid.gather_tokens(torch.cat([k, v], dim=2), sp=False, partial=True)
            k, v = both.chunk(2, dim=2)
        return q, k, v

    def back(self, mixed: Tensor) -> Tensor:
        return mixed


class Ulysses:
    """An all-to-all trades a rank's tokens of all heads for all tokens of some heads."""

    def __init__(self, grid: Grid, heads: Heads) -> None:
        self.grid = grid
        self._before = heads
        self._shares = heads.split(grid.size("cp"))
        self.heads = self._shares[grid.rank("cp")]

    def queries(self, length: int) -> Tensor:
        """The positions that this rank attends from."""
        return torch.arange(length, device="cpu")

    def there(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        def take(x: Tensor, heads: range, of: range) -> Tensor:
            return x.narrow(2, heads.start - of.start, len(heads))

        # A KV head goes to every rank whose queries read it.
        parts = []
        for share in self._shares:
            parts.append(take(q, share.query, self._before.query))
            parts += [take(x, share.kv, self._before.kv) for x in (k, v)]
        sizes = [len(share.query) + 2 * len(share.kv) for share in self._shares]
        x = swap_cut(torch.cat(parts, 2), self.grid.group("cp"), join=(1, None), cut=(2, sizes))
        # Each rank sent a chunk from either end of the row.
        chunks = x.tensor_split(2 * len(self._shares), dim=1)
        x = torch.cat([*chunks[0::2], *chunks[1::2][::-1]], dim=1)
        q, k, v = x.split_with_sizes([len(self.heads.query), *[len(self.heads.kv)] * 2], dim=2)
        return q, k, v

    def back(self, mixed: Tensor) -> Tensor:
        cp = len(self._shares)
        chunks = mixed.tensor_split(2 * cp, dim=1)
        mixed = torch.cat([chunks[i] for rank in range(cp) for i in (rank, -1 - rank)], dim=1)
        sizes = [len(share.query) for share in self._shares]
        return swap_cut(mixed, self.grid.group("cp"), join=(2, sizes), cut=(1, None))
