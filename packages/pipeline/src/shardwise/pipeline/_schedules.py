"""The table of schedules, and what each one needs."""

from dataclasses import dataclass
from typing import Literal

import torch

Placement = Literal["interleaved", "v"]


@dataclass(frozen=True)
class Schedule:
    """One of torch's schedules.

    Attributes:
        training, evaluation: torch's names. The second takes any number of micro-batches.
        chunks: how many stages a rank holds; None for two or more.
        fill: the fewest micro-batches for each pipeline rank.
        rounds: micro-batches go in equal rounds of about pp.
        defers: weight gradients are taken later than those of the carried tensors.
    """

    name: str
    training: str
    evaluation: str
    chunks: int | None
    placement: Placement = "interleaved"
    fill: int = 0
    rounds: bool = False
    defers: bool = False

    def round_up(self, count: int, pp: int) -> int:
        """The fewest micro-batches that a training step takes, from `count` upwards."""
        count = max(count, self.fill * pp)
        while self.rounds and count % _rounds(count, pp):
            count += 1
        return count

    def check_stages(self, chunks: int, pp: int) -> None:
        """Raise `ValueError` unless the installed torch runs this on `chunks` stages a rank."""
        if chunks != (self.chunks or max(chunks, 2)):
            raise ValueError(
                f"The schedule {self.name!r} needs {self.chunks or '2 or more'} of the model's "
                f"stages on each of pp={pp} ranks, but got {chunks}. Build those of "
                f"grid.stages(*stage_placement({self.name!r}))."
            )
        if self.placement == "v" and torch.__version__ < "2.13":
            raise ValueError(
                f"The schedule {self.name!r} needs torch 2.13, and this is {torch.__version__}. "
                "Upgrade, or use 'interleaved'."
            )

    def check_micro_batches(self, count: int, pp: int) -> None:
        """Raise `ValueError` unless a training step takes `count` micro-batches."""
        if count < self.fill * pp:
            raise ValueError(
                f"The schedule {self.name!r} needs at least {self.fill * pp} micro-batches at "
                f"pp={pp}, but got {count}. Cut the step finer, or use 'gpipe' or 'interleaved'."
            )
        if self.rounds and count % (rounds := _rounds(count, pp)):
            raise ValueError(
                f"The schedule {self.name!r} can't cut {count} micro-batches into {rounds} equal "
                f"rounds at pp={pp}. Use a multiple of {pp}."
            )


def _rounds(count: int, pp: int) -> int:
    return max(1, count // pp)


_SCHEDULES = (
    Schedule("gpipe", "GPipe", "GPipe", 1),
    Schedule("1f1b", "1F1B", "GPipe", 1, fill=1),
    Schedule("interleaved", "Interleaved1F1B", "LoopedBFS", None, rounds=True),
    Schedule("zero-bubble", "InterleavedZeroBubble", "LoopedBFS", None, rounds=True, defers=True),
    Schedule("zbv", "ZBVZeroBubble", "ZBVZeroBubble", 2, "v", defers=True),
    Schedule("dualpipev", "DualPipeV", "ZBVZeroBubble", 2, "v", fill=2, defers=True),
)


def schedule_named(name: str) -> Schedule:
    """The rules of the schedule that `Pipeline` knows as `name`."""
    known = {schedule.name: schedule for schedule in _SCHEDULES}
    if name not in known:
        raise ValueError(f"There is no schedule {name!r}; the schedules are {', '.join(known)}.")
    return known[name]


def stage_placement(schedule: str) -> tuple[int, Placement]:
    """The fewest chunks a rank that `schedule` takes, and their placement, for `grid.stages`."""
    found = schedule_named(schedule)
    return found.chunks or 2, found.placement
