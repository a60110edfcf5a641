"""A rank's rows of a step, as the micro-batches that its schedule can run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise.pipeline import Schedule
from shardwise.state import Grid, Layout, token_keys
from shardwise.train._errors import RunError
from shardwise.train._settings import Settings
from shardwise.train._spec.batches import Batch

_PADDING = {"input_ids": 0, "segment_ids": 0, "position_ids": 0, "targets": -100}


@dataclass(frozen=True)
class MicroBatching:
    """A rank pads its rows of a step to `rows`, and runs them `micro_rows` at a time."""

    rows: int
    micro_rows: int

    @classmethod
    def of(cls, settings: Settings, layout: Layout) -> Self:
        """What the settings ask for under `layout`, or `RunError`."""
        if not settings.exact:
            return cls.choose(settings.batch_rows, settings.micro_rows, settings.schedule, layout)
        # The step's micro-batches are the same in every layout, which only adds empty ones.
        size = min(settings.micro_rows or 1, settings.batch_rows)
        count = -(-settings.batch_rows // (size * layout.data_size))
        if layout.pp > 1:
            count = Schedule.named(settings.schedule).round_up(count, layout.pp)
        return cls(count * size, size)

    @classmethod
    def choose(cls, batch_rows: int, micro_rows: int | None, schedule: str, layout: Layout) -> Self:
        """The same for a run that is not exact."""
        rows, pp = -(-batch_rows // layout.data_size), layout.pp
        if pp == 1:
            return cls(rows, min(micro_rows or rows, rows))
        # 2 pp micro-batches suit every schedule, and keep the bubble under a third of the step.
        largest = max(1, rows // (2 * pp))
        size = min(micro_rows or max(n for n in range(1, largest + 1) if rows % n == 0), rows)
        rules = Schedule.named(schedule)
        count, fewest = -(-rows // size), rules.round_up(1, pp)
        if count < fewest and size > 1:
            raise RunError(
                f"--schedule {schedule} needs {fewest} micro-batches at pp={pp}, but "
                f"--micro-rows {micro_rows} splits a rank's {rows} rows into {count}; "
                f"use --micro-rows {max(1, rows // fewest)}, or more --batch-rows"
            )
        return cls(rules.round_up(count, pp) * size, size)

    def share(self, batch: Batch, grid: Grid) -> dict[str, Tensor]:
        """This rank's rows of a whole step's: whole micro-batches, which the ranks take in turn."""
        given = tensors_of(batch)
        micro_batch = torch.arange(len(given["rows"]), device="cpu") // self.micro_rows
        return {
            name: x[micro_batch % grid.data_size == grid.data_rank] for name, x in given.items()
        }

    def split(
        self, batch: Batch, extra_fields: Mapping[str, float], seed: int, step: int
    ) -> list[dict[str, Tensor]]:
        """The keywords of each call of the model, `[micro_rows, seq]` or at pp=1 perhaps fewer.

        `extra_fields` has the padding value of each of the objective's.
        """
        given, padding = tensors_of(batch), {**_PADDING, **extra_fields}
        for name in sorted(given.keys() ^ {*padding, "rows"}):
            problem = "is not among the objective's fields" if name in given else "is missing"
            raise RunError(f"the batches' {name} {problem}")
        rows, length = given["input_ids"].shape
        if (extra := self.rows - rows) < 0:
            raise RunError(f"a batch has {rows} rows, but a rank's share is {self.rows}")
        tensors = {
            name: F.pad(given[name], (0, 0, 0, extra), value=x) for name, x in padding.items()
        }
        tensors["key"] = token_keys(seed, step, F.pad(given["rows"], (0, extra)), length)
        return [
            {name: tensor[start : start + self.micro_rows] for name, tensor in tensors.items()}
            for start in range(0, self.rows, self.micro_rows)
        ]


def tensors_of(batch: Batch) -> Mapping[str, Tensor]:
    return batch if isinstance(batch, Mapping) else vars(batch)
