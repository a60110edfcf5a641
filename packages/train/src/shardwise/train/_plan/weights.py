"""The parameters that a rank holds, read from the real modules on the meta device."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

from torch import nn

from shardwise.gpt import GPT, Block, GPTConfig
from shardwise.moe import Experts
from shardwise.state import Grid, Layout, Stage

# A model is made of these. "tied" is the embedding that both ends hold.
Part = Literal["first", "last", "tied", "dense", "moe"]

_MAX_PADDING = 1.25  # beyond which `fully_shard` cuts another dimension than the first


class _Weight(NamedTuple):
    shape: tuple[int, ...]
    expert: bool


@dataclass(frozen=True)
class Size:
    """A part's elements on its fullest rank: under tp, ep and etp, and then under FSDP too."""

    dense: int
    experts: int
    dense_shard: int
    experts_shard: int
    tensors: int


def shards(layout: Layout) -> tuple[int, int]:
    """How many ways FSDP cuts the dense weights, and the experts'."""
    if layout.fsdp * layout.cp == 1:
        return 1, 1
    replicas = layout.stage_size // (layout.ep * layout.etp)
    return layout.fsdp * layout.cp, replicas // math.gcd(layout.dp, replicas)


class Weights:
    """One model's parts in any layout. Each is built once for each tp, ep and etp."""

    def __init__(self, config: GPTConfig) -> None:
        self._config = config
        self._parts = cache(self._build)
        self._sizes = cache(self._measure)

    def sizes(self, layout: Layout) -> dict[Part, Size] | None:
        """The size of each part, or None if the model refuses the layout's tp, ep or etp."""
        return self._sizes((layout.tp, layout.ep, layout.etp), *shards(layout))

    def _measure(
        self, cuts: tuple[int, int, int], dense: int, experts: int
    ) -> dict[Part, Size] | None:
        whole, local = self._parts(1, 1, 1), self._parts(*cuts)
        if whole is None or local is None:
            return None
        sizes = {}
        for part, weights in local.items():
            before, after = [0, 0], [0, 0]
            for (shape, expert), (full, _) in zip(weights, whole[part], strict=True):
                before[expert] += math.prod(shape)
                after[expert] += _first_shard(shape, full, experts if expert else dense)
            sizes[part] = Size(before[0], before[1], after[0], after[1], len(weights))
        return sizes

    def _build(self, tp: int, ep: int, etp: int) -> dict[Part, list[_Weight]] | None:
        config, layers = self._config, self._config.num_layers
        grid = Grid.preview(Layout(dp=ep * etp, tp=tp, ep=ep, etp=etp))
        examples: dict[Part, int] = {kind_of(config, layer): layer for layer in range(layers)}
        try:
            first = _weights(GPT(config, grid, Stage(0, 2), split=[0, layers]))
            last = _weights(GPT(config, grid, Stage(1, 2), split=[layers, 0]))
            blocks = {kind: Block(config, layer, grid=grid) for kind, layer in examples.items()}
        except ValueError:
            return None
        parts: dict[Part, list[_Weight]] = {
            "first": [weight for name, weight in first.items() if name not in last],
            "last": [weight for name, weight in last.items() if name not in first],
            "tied": [weight for name, weight in first.items() if name in last],
        }
        return parts | {kind: list(_weights(block).values()) for kind, block in blocks.items()}


def kind_of(config: GPTConfig, layer: int) -> Part:
    """Which part the block at `layer` is."""
    return "moe" if config.has_experts(layer) else "dense"


def _weights(model: nn.Module) -> dict[str, _Weight]:
    experts = {p for m in model.modules() if isinstance(m, Experts) for p in m.parameters()}
    return {name: _Weight(tuple(p.shape), p in experts) for name, p in model.named_parameters()}


def _first_shard(shape: tuple[int, ...], whole: tuple[int, ...], count: int) -> int:
    rows = math.ceil(shape[0] / count)
    uncut = [size for size, full in zip(shape[1:], whole[1:], strict=True) if size == full]
    if rows * count > _MAX_PADDING * shape[0] and any(size % count == 0 for size in uncut):
        return math.prod(shape) // count
    return rows * math.prod(shape[1:])
