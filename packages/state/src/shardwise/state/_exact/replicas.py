"""Which of the holders of a shard counts it."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from shardwise.state._internals.modules import saved_buffers
from shardwise.state._parameters.model import Model, held_parameters, join, named_modules, stages
from shardwise.state._parameters.shards import local_ranges
from shardwise.state._topology.grid import Grid
from shardwise.state._topology.together import gather_objects


class Replica(NamedTuple):
    """This rank's shard of a parameter or of a persistent buffer.

    Attributes:
        first, copies: whether it is the first of all that have these elements, and how many do.
    """

    name: str
    tensor: Tensor
    first: bool
    copies: int


_Shard = tuple[str | range, ...]
_Place = tuple[bool, int]
_known: WeakKeyDictionary[nn.Module, tuple[list[_Shard], list[_Place]]] = WeakKeyDictionary()


def replicas(model: Model, grid: Grid, *, remember: bool) -> list[Replica]:
    """All ranks call this. With `remember`, they talk again only if the model's tensors change."""
    tensors: list[tuple[str, Tensor]] = [(x.name, x.parameter) for x in held_parameters(model)]
    for path, module in named_modules(model):
        tensors += [(join(path, name), buffer) for name, buffer in saved_buffers(module)]
    mine: list[_Shard] = [(name, *local_ranges(x)) for name, x in tensors]
    shards, places = _known.get(root := stages(model)[0], (None, []))
    if shards != mine:
        places = _places(mine, grid)
        if remember:
            _known[root] = mine, places
    return [Replica(*named, *place) for named, place in zip(tensors, places, strict=True)]


def _places(mine: Sequence[_Shard], grid: Grid) -> list[_Place]:
    ranks = gather_objects(mine, grid)
    copies = Counter(shard for shards in ranks for shard in shards)
    seen = {shard for shards in ranks[: grid.rank("world")] for shard in shards}
    places = []
    for shard in mine:
        places.append((shard not in seen, copies[shard]))
        seen.add(shard)
    return places
