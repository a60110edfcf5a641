"""What a step adds up to."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.state import Grid, Term, collectives, exact_sum

T = TypeVar("T")
_Key = tuple[str, str]  # the kind of a value, and its name
Form = dict[_Key, tuple[torch.Size, torch.dtype]]


class StageOutput(Protocol):
    """What the last stage returns, if more than a scalar loss. It may lack `terms` and `counts`.

    All are equal on the ranks that share a row, and add up over data ranks and micro-batches.
    """

    @property
    def loss(self) -> Tensor:
        """A scalar that has been divided by the step's `totals`."""

    @property
    def terms(self) -> Mapping[str, Term] | None:
        """The sums and counts to report, by name."""

    @property
    def counts(self) -> Mapping[str, Tensor] | None:
        """Integer tensors by name, such as each expert's tokens."""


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
        self._values: dict[_Key, Tensor] = {}
        self._terms: dict[_Key, list[Tensor]] = defaultdict(list)  # of those that are rounded

    def add(self, output: Tensor | StageOutput) -> Tensor:
        """Take in one micro-batch's output, and return its loss."""
        loss = output if isinstance(output, Tensor) else getattr(output, "loss", None)
        if not isinstance(loss, Tensor) or loss.ndim:
            found = f"the shape {list(loss.shape)}" if isinstance(loss, Tensor) else "no loss"
            raise ValueError(
                "The last stage must return a scalar loss, or an object with one as .loss, but its "
                f"{type(output).__name__} has {found}."
            )
        values = {("loss", ""): loss}
        for name, term in (getattr(output, "terms", None) or {}).items():
            values |= {("sum", name): term.sum, ("count", name): term.count}
        for name, count in (getattr(output, "counts", None) or {}).items():
            values["counts", name] = count
        for key, value in values.items():
            # A count may come from the host, which must not wait for its copy.
            value = torch.as_tensor(value, device=getattr(value, "device", "cpu")).detach()
            value = value.to(loss.device, non_blocking=not loss.is_cpu)
            wide = torch.float32 if value.is_floating_point() else torch.int64
            value = value.to(torch.promote_types(value.dtype, wide))
            self._values[key] = self._values.get(key, 0) + value
            if value.is_floating_point():
                self._terms[key].append(value)
        return loss

    def settle(self, grid: Grid) -> None:
        """Give the first data rank the exact sums over all, and the others zeros. Collective."""
        for key, terms in sorted(self._terms.items()):
            total = exact_sum(terms, grid).to(self._values[key].dtype)
            self._values[key] = total if grid.data_rank == 0 else total.zero_()

    def result(self, grid: Grid, holder: int) -> StepResult:
        """Sum over the data ranks of pipeline rank `holder`, and tell the others. Collective."""
        values = self._values
        if values and grid.data_size > 1:
            values = _summed(values, grid)
        if grid.size("pp") > 1:
            values = broadcast({key: value.cpu() for key, value in values.items()}, grid, holder)
            values = {key: value.to(grid.device) for key, value in values.items()}
        return _as_result(values)

    def form(self) -> Form:
        return {key: (value.shape, value.dtype) for key, value in self._values.items()}

    def broadcast_form(self, grid: Grid, holder: int) -> Form:
        """The `form` on pipeline rank `holder`. Collective over pp."""
        return broadcast(self.form(), grid, holder)

    def share(self, grid: Grid, form: Form) -> StepResult:
        """The sums on one of the ranks that have the same, and zeros on all others."""
        if self._values and self.form() != form:
            raise ValueError(
                f"The last stage returned {self.form()}, but {form} before. Under accumulate, its "
                "terms and counts may depend on a micro-batch's shapes, not on its values."
            )
        if self._values and grid.rank("row") == 0:
            return _as_result(self._values)
        zeros = partial(torch.zeros, device=grid.device)
        return _as_result({key: zeros(shape, dtype=dtype) for key, (shape, dtype) in form.items()})


def broadcast(value: T, grid: Grid, holder: int) -> T:
    """Pipeline rank `holder`'s `value`, on every pipeline rank."""
    message = [value]
    dist.broadcast_object_list(message, group=grid.group("pp"), group_src=holder)
    return message[0]


def _as_result(values: dict[_Key, Tensor]) -> StepResult:
    def named(kind: str) -> dict[str, Tensor]:
        return {name: value for (of, name), value in values.items() if of == kind}

    terms = {name: Term(total, values["count", name]) for name, total in named("sum").items()}
    return StepResult(values["loss", ""], terms, named("counts"))


def _summed(values: dict[_Key, Tensor], grid: Grid) -> dict[_Key, Tensor]:
    # One message, in which float64 keeps the counts exact.
    keys = sorted(values)
    flat = torch.cat([values[key].flatten().double() for key in keys])
    parts = collectives.reduce(flat, grid.group("data")).split([values[k].numel() for k in keys])
    totals = dict(zip(keys, parts, strict=True))
    return {key: totals[key].view_as(x).to(x.dtype, copy=True) for key, x in values.items()}
