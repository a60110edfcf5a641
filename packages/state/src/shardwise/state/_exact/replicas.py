"""Which of the holders of a shard counts it."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from shardwise.state._parameters.model import Held
from shardwise.state._parameters.shards import local_ranges
from shardwise.state._topology.grid import Grid
from shardwise.state._topology.together import gather_objects


class Replica(NamedTuple):
    """Whether a shard is the first of all that have the same elements, and how many do."""

    first: bool
    copies: int


def find_replicas(held: Sequence[Held], grid: Grid) -> list[Replica]:
    """For each of this rank's parameters, over all ranks and stages. All ranks call this."""
    mine = [(item.name, *local_ranges(item.parameter)) for item in held]
    ranks = gather_objects(mine, grid)
    copies = Counter(shard for shards in ranks for shard in shards)
    seen = {shard for shards in ranks[: grid.rank("world")] for shard in shards}
    replicas = []
    for shard in mine:
        replicas.append(Replica(shard not in seen, copies[shard]))
        seen.add(shard)
    return replicas
