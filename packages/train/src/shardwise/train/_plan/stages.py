"""What a pipeline schedule accepts, and what it asks of each rank."""

from collections import Counter
from dataclasses import dataclass

import torch

from shardwise.gpt import GPTConfig
from shardwise.pipeline import stage_placement
from shardwise.train._plan.weights import Part, kind_of

_DEFERRING = ("zero-bubble", "zbv", "dualpipev")


@dataclass(frozen=True)
class Share:
    """The parts in all stages of one pipeline rank."""

    rank: int
    parts: Counter[Part]

    @property
    def layers(self) -> int:
        return self.parts["dense"] + self.parts["moe"]


def chunks_of(schedule: str, pp: int) -> int:
    """The stages on a rank."""
    return stage_placement(schedule)[0] if pp > 1 else 1


def accepts(schedule: str, pp: int, micro_batches: int, layers: int) -> bool:
    """Whether `Pipeline` would run this step."""
    if pp == 1:
        return True
    chunks, placement = stage_placement(schedule)
    if layers < pp * chunks or (placement == "v" and torch.__version__ < "2.13"):
        return False
    if schedule in ("interleaved", "zero-bubble"):
        return micro_batches % max(1, micro_batches // pp) == 0
    return micro_batches >= pp * {"1f1b": 1, "dualpipev": 2}.get(schedule, 0)


def shares(config: GPTConfig, schedule: str, pp: int) -> list[Share]:
    """Each different share, on the earliest rank that has it, which keeps most micro-batches."""
    count = pp * chunks_of(schedule, pp)
    turns = stage_placement(schedule)[1] == "v"
    size, extra = divmod(config.num_layers, count)
    held: list[Counter[Part]] = [Counter() for _ in range(pp)]
    for stage in range(count):
        parts = held[count - 1 - stage if turns and stage >= pp else stage % pp]
        start = stage * size + min(stage, extra)
        parts.update(kind_of(config, start + i) for i in range(size + (stage < extra)))
        parts["first"] += stage == 0
        parts["last"] += stage == count - 1
        parts["tied"] += stage in (0, count - 1)
    return [Share(rank, +parts) for rank, parts in enumerate(held) if parts not in held[:rank]]


def in_flight(schedule: str, pp: int, micro_batches: int, rank: int) -> float:
    """The most micro-batches that await backward on a rank, as an average over its stages."""
    if pp == 1:
        return 1
    later, in_round = pp - 1 - rank, micro_batches // max(1, micro_batches // pp)
    forwards = {
        "gpipe": micro_batches,
        "1f1b": later + 1,
        "interleaved": in_round + 2 * later + 1,
        "zero-bubble": in_round + pp,
        "zbv": 2 * pp,
        "dualpipev": 2 * pp + 1,
    }[schedule]
    return min(forwards / chunks_of(schedule, pp), micro_batches)


def bubble(schedule: str, pp: int, micro_batches: int) -> float:
    """The part of a step for which a rank idles, if all stages take equally long."""
    chunks, defers = chunks_of(schedule, pp), schedule in _DEFERRING
    # In units of one stage's forward and backward, of which the weights' gradients are a third.
    work = chunks * micro_batches
    filled = work + (pp - 1) * (1 / 3 if defers else 1)
    round_trip = chunks * pp * (2 / 3 if defers else 1) + micro_batches - 1
    return 1 - work / max(filled, round_trip)
