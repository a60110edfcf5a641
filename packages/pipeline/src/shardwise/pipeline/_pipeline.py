"""A step of a pipelined model."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from shardwise.pipeline._calls import Chunk, Keywords, Shapes, Step, describe, keywords_of
from shardwise.pipeline._engine import Engine, probe
from shardwise.pipeline._internals.deferral import check_deferral
from shardwise.pipeline._result import Form, StepResult, Sums
from shardwise.pipeline._schedules import Schedule
from shardwise.state import Grid, autocast_dtype, collectives, gather_results
from shardwise.state.step import GradientSum, declare_reduce, is_exact


class _Plan(NamedTuple):
    """What a rank is about to run."""

    data_rank: int
    micro_batches: int
    shapes: str
    probed: bool


class Pipeline:
    """Runs this rank's stages of a model. Every rank builds it, and makes the same calls.

    A stage maps `(*carried, **row_tensors)` to a tuple of carried `[batch, ...]` tensors, and the
    first gets no carried ones. The last also gets `totals=`, and returns a scalar loss or a
    `StageOutput`.

    Args:
        stages: this rank's module or modules, in the order of `grid.stages(chunks, placement)`.
        grid: without one, or at pp=1, micro-batches go through the stages one after another.
        schedule: `"gpipe"` or `"1f1b"` for one stage a rank; `"interleaved"` or `"zero-bubble"`
            for several; `"zbv"` or `"dualpipev"` for two, placed in a `"v"`.
    """

    def __init__(
        self,
        stages: nn.Module | Sequence[nn.Module],
        grid: Grid | None = None,
        schedule: str = "1f1b",
    ) -> None:
        self._grid = grid or Grid.alone()
        self._schedule = Schedule.named(schedule)
        listed = isinstance(stages, nn.ModuleList) or not isinstance(stages, nn.Module)
        modules: list[nn.Module] = list(stages) if listed else [stages]  # type: ignore[arg-type, list-item]
        places = self._grid.stages(max(len(modules), 1), self._schedule.placement)
        self._chunks = list(map(Chunk, modules, places))
        choices = gather_results(self._check_stages, self._grid)
        if len(set(choices)) > 1:
            raise ValueError(f"All ranks need one schedule and number of stages, not {choices}.")
        # NCCL makes a group's communicator in its first call, which waits for all of its ranks.
        # torch would leave that to a batch of sends and receives in the middle of the schedule.
        collectives.reduce(torch.zeros(1, device=self._grid.device), self._grid.group("pp"))
        self._holders = self._grid.layout.stage_ranks(len(modules), self._schedule.placement)
        self._shapes: dict[str, Shapes] = {}
        self._forms: dict[str, Form] = {}
        self._engine: tuple[object, Engine] | None = None

    def step(
        self, micro_batches: Iterable[Any], totals: Mapping[str, Any] | None = None
    ) -> StepResult:
        """Run forward and backward, adding to the gradients. Call `sync_gradients` afterwards.

        Args:
            micro_batches: this data rank's, each a mapping of keywords or a dataclass. Every
                stage gets them all, except that `rows` goes only to one whose attribute
                `takes_rows` is true. Under pp they must have equal shapes, which may change from
                step to step.
            totals: each term's count over the whole step. With None they come from the stages'
                `count(micro_batches)` if they have one, as a GPT's do, or else are not passed.
        """
        return self._run(micro_batches, totals, backward=True)

    @torch.no_grad()
    def evaluate(
        self, micro_batches: Iterable[Any], totals: Mapping[str, Any] | None = None
    ) -> StepResult:
        """`step` without backward, on any number of micro-batches. It does not call `eval()`."""
        return self._run(micro_batches, totals, backward=False)

    def accumulate(
        self,
        micro_batches: Iterable[Any],
        totals: Mapping[str, Any] | None = None,
        *,
        gradients: GradientSum | None = None,
    ) -> StepResult:
        """`step`, with no check across ranks and no sum of results, and so with no waiting.

        The caller sees to it that all ranks have equally many micro-batches and, under pp, that
        they meet new shapes in the same step.

        Args:
            gradients: it is told of each backward, so that its sums overlap the last. Call its
                `finish` afterwards, in place of `sync_gradients`.

        Returns:
            This rank's share: the sum over all ranks is what `step` returns.
        """
        batches = [keywords_of(micro_batch) for micro_batch in micro_batches]
        plan = self._plan(batches, backward=True)
        sums = Sums()
        self._execute(Step(batches, totals, sums, backward=True, gradients=gradients), plan.probed)
        if self._grid.size("pp") == 1:
            return sums.share(self._grid, sums.form())
        if (key := self._key(batches[0])) not in self._forms:
            self._forms[key] = sums.broadcast_form(self._grid, self._holders[-1])
        return sums.share(self._grid, self._forms[key])

    def _run(self, micro_batches: Iterable[Any], totals: object, backward: bool) -> StepResult:
        batches: list[Keywords] = []
        sums = Sums()

        def plan() -> _Plan:
            batches.extend(map(keywords_of, micro_batches))
            return self._plan(batches, backward)

        plans = gather_results(plan, self._grid)
        _check_plans(plans)
        # A probe has collectives, so if one rank meets new shapes, all take part.
        self._execute(Step(batches, totals, sums, backward), all(plan.probed for plan in plans))
        return sums.result(self._grid, self._holders[-1])

    def _execute(self, step: Step, probed: bool) -> None:
        count = getattr(self._chunks[0].module, "count", None)
        if step.totals is None and callable(count):
            step = step._replace(totals=count(step.batches))
        if step.totals is not None and step.backward:
            declare_reduce([chunk.module for chunk in self._chunks], "sum")
        if self._grid.size("pp") == 1:
            self._in_turn(step)
        else:
            self._engine_for(step, probed).run(step)
        for chunk in self._chunks:
            for module in chunk.module.modules():
                # Without a backward, gathered weights would stay, and miss the next update.
                if isinstance(module, FSDPModule):
                    module.reshard()
        if is_exact(self._chunks[0].module):
            # Some ranks may have sent gradients that others have not, so those go first.
            if step.gradients:
                for chunk in self._chunks:
                    step.gradients.after_backward(chunk.module)
            step.sums.settle(self._grid)

    def _in_turn(self, step: Step) -> None:
        for index in range(len(step.batches)):
            carried: tuple[Tensor, ...] = ()
            for chunk in self._chunks:
                carried = step.forward(chunk, index, carried)
            (loss,) = carried
            if step.gradients:
                step.gradients.before_backward(last=index == len(step.batches) - 1)
            if step.backward:
                # In backward, autocast would round what forward kept precise.
                with torch.autocast(loss.device.type, enabled=False):
                    loss.backward()

    def _engine_for(self, step: Step, probed: bool) -> Engine:
        key = self._key(step.batches[0])
        if not probed:
            self._shapes[key] = probe(self._chunks, self._holders, self._grid, step)
        # torch freezes shapes at the first step. Only one engine is kept, as it holds buffers.
        frozen = key, len(step.batches), step.backward
        if self._engine is None or self._engine[0] != frozen:
            engine = Engine(self._chunks, self._grid, self._schedule, self._shapes[key], step)
            self._engine = frozen, engine
        return self._engine[1]

    def _key(self, keywords: Keywords) -> str:
        """All that the shapes and dtypes of the carried tensors may depend on."""
        modules = [chunk.module for chunk in self._chunks]
        dtypes = sorted({str(p.dtype) for module in modules for p in module.parameters()})
        modes = [module.training for module in modules]
        autocast = autocast_dtype(torch.empty(0, device=self._grid.device))
        return f"{describe(keywords)} {dtypes} {modes} {autocast}"

    def _check_stages(self) -> tuple[str, int]:
        schedule, pp, count = self._schedule, self._grid.size("pp"), len(self._chunks)
        if not count:
            raise ValueError("A pipeline needs at least one stage on every rank.")
        if pp > 1:
            schedule.check_stages(count, pp)
        for module, place in self._chunks:
            built = getattr(module, "stage", None)
            if isinstance(built, type(place)) and built != place:
                raise ValueError(
                    f"A module was built as {built}, but {schedule.name!r} runs it as {place}. "
                    f"Build those of grid.stages({count}, {schedule.placement!r})."
                )
            if pp > 1 and isinstance(module, DistributedDataParallel):
                raise ValueError("Give stages without DDP: sync_gradients sums over data ranks.")
            if pp > 1 and schedule.defers:
                check_deferral(module, schedule.name)
        return schedule.name, count

    def _plan(self, batches: Sequence[Keywords], backward: bool) -> _Plan:
        grid = self._grid
        if not batches:
            raise ValueError("A step needs at least 1 micro-batch, but got 0.")
        if backward and not torch.is_grad_enabled():
            raise ValueError("step needs gradients, which are disabled here: call evaluate.")
        if grid.size("pp") == 1:
            return _Plan(grid.data_rank, len(batches), "", True)
        if backward:
            self._schedule.check_micro_batches(len(batches), grid.size("pp"))
        shapes = [describe(keywords) for keywords in batches]
        for index, found in enumerate(shapes):
            if found != shapes[0]:
                raise ValueError(
                    f"Under pp, a step's micro-batches must have equal shapes, but number 0 has "
                    f"({shapes[0]}) and number {index} ({found}). Pad them."
                )
        return _Plan(grid.data_rank, len(batches), shapes[0], self._key(batches[0]) in self._shapes)


def _check_plans(plans: Sequence[_Plan]) -> None:
    counts = [plan.micro_batches for plan in plans]
    if len(set(counts)) > 1:
        raise ValueError(
            f"All ranks need equally many micro-batches, but by rank they have {counts}. Fill up "
            "with rows of padding."
        )
    shapes: dict[int, str] = {}
    for plan in plans:
        if (other := shapes.setdefault(plan.data_rank, plan.shapes)) != plan.shapes:
            raise ValueError(
                f"All stages of data rank {plan.data_rank} need the same micro-batches, but one "
                f"has ({other}) and another ({plan.shapes})."
            )
