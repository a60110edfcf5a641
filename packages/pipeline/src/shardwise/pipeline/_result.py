"""What a step adds up to."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.pipeline._calls import loss_of
from shardwise.state import Grid, Term, collectives


class StepResult(Mapping[str, Term]):
    """The loss's terms by name, summed over micro-batches and data ranks, and equal on all ranks.

    Attributes:
        loss: the step's loss, a detached scalar.
        counts: the sums of the last stage's `counts`, such as each expert's tokens.
    """

    def __init__(
        self, loss: Tensor, terms: Mapping[str, Term], counts: Mapping[str, Tensor]
    ) -> None:
        self.loss = loss
        self.counts = dict(counts)
        self._terms = dict(terms)

    def __getitem__(self, name: str) -> Term:
        return self._terms[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._terms)

    def __len__(self) -> int:
        return len(self._terms)

    def __repr__(self) -> str:
        return f"StepResult(loss={self.loss}, terms={self._terms}, counts={self.counts})"


class Sums:
    """The running sums of the last stage's outputs."""

    def __init__(self) -> None:
        self._values: dict[tuple[str, str], Tensor] = {}

    def add(self, output: object) -> Tensor:
        """Take in one micro-batch's output, and return its loss."""
        loss = loss_of(output)
        values = {("loss", ""): loss}
        for name, term in (getattr(output, "terms", None) or {}).items():
            values |= {("sum", name): term.sum, ("count", name): term.count}
        for name, count in (getattr(output, "counts", None) or {}).items():
            values["counts", name] = count
        for key, value in values.items():
            value = torch.as_tensor(value, device=loss.device).detach()
            wide = torch.float32 if value.is_floating_point() else torch.int64
            value = value.to(torch.promote_types(value.dtype, wide))
            self._values[key] = self._values.get(key, 0) + value
        return loss

    def result(self, grid: Grid, holder: int) -> StepResult:
        """Sum over the data ranks of pipeline rank `holder`, and tell the others. Collective."""
        values = self._values
        if values and grid.data_size > 1:
            values = _summed(values, grid)
        if grid.size("pp") > 1:
            message: list[Any] = [{key: value.cpu() for key, value in values.items()}]
            dist.broadcast_object_list(message, group=grid.group("pp"), group_src=holder)
            values = {key: value.to(grid.device) for key, value in message[0].items()}

        def named(kind: str) -> dict[str, Tensor]:
            return {name: value for (of, name), value in values.items() if of == kind}

        terms = {name: Term(total, values["count", name]) for name, total in named("sum").items()}
        return StepResult(values["loss", ""], terms, named("counts"))


def _summed(values: dict[tuple[str, str], Tensor], grid: Grid) -> dict[tuple[str, str], Tensor]:
    # One message, in which float64 keeps the counts exact.
    keys = sorted(values)
    flat = torch.cat([values[key].flatten().double() for key in keys])
    parts = collectives.reduce(flat, grid.group("data")).split([values[k].numel() for k in keys])
    totals = dict(zip(keys, parts, strict=True))
    return {key: totals[key].view_as(x).to(x.dtype, copy=True) for key, x in values.items()}
