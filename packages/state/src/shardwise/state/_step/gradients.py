"""Summing gradients over the micro-batches and ranks that computed parts of them."""

from collections import defaultdict
from collections.abc import Sequence
from weakref import WeakSet

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from shardwise.state._exact.setup import check_accounts, is_exact
from shardwise.state._loss.reduction import Reduce, Reduction
from shardwise.state._parameters.copies import holders, sum_copies_
from shardwise.state._parameters.model import Model, held_parameters, stages
from shardwise.state._parameters.replicas import check_unvouched
from shardwise.state._step.buckets import Buckets
from shardwise.state._step.survey import refuse_local_loss, survey
from shardwise.state._step.usage import Usage
from shardwise.state._step.weights import Tie, Weight, trainable_weights
from shardwise.state._topology.grid import Grid
from shardwise.state._topology.together import together
from shardwise.state._wrappers.ddp import check_ddp

_begun: WeakSet[nn.Module] = WeakSet()  # the stages whose sums a GradientSum has yet to finish
_checked: WeakSet[nn.Module] = WeakSet()  # the first stages of models that have passed a step


def sync_gradients(
    model: Model, grid: Grid, reduce: Reduce | None = None, *, bucket_bytes: int = 32 * 2**20
) -> None:
    """Complete every gradient. Call it on all ranks, after a step's last backward.

    The first step's autograd graph shows which gradients are parts of a sum over tp or cp. What
    FSDP2 or DDP has done is taken into account. A parameter that no rank used keeps `grad=None`.
    Afterwards all replicas of a parameter have the same gradient, bit for bit.

    Args:
        reduce: `"sum"` if the data ranks' losses add up to the step's loss, and `"mean"` if they
            average to it, as under DDP. It can be left out for a single data rank, after
            `fully_shard` was given it, and for a loss that is made of Shardwise's own alone.
        bucket_bytes: small gradients travel together, in messages of about this size.

    Raises:
        ValueError: on all ranks, naming the parameters whose right gradient can't be known.
    """
    if any(stage in _begun for stage in stages(model)):
        raise ValueError("A GradientSum has begun to sum these gradients: call its finish instead.")
    GradientSum(model, grid, reduce, bucket_bytes=bucket_bytes).finish()


class GradientSum:
    """`sync_gradients` that knows which backward is a step's last, and so sends less, and sooner.

    Build it once, on all ranks, when the optimizer is built. In each step, call `before_backward`
    for every micro-batch, or give it to a `Pipeline`, and then `finish`. If backward has
    collectives of its own, the last one must reach the same parameters on all replicas.

    Args:
        reduce, bucket_bytes: as in `sync_gradients`.
        keep_gathered: FSDP2 keeps each unit's weights and its full gradients until the last
            backward, which costs their memory. With `reshard_after_forward=False` too, a unit is
            gathered and reduced once a step.
        all_used: every trainable parameter gets a gradient on every rank, which spares the small
            all-reduce that finds those that no rank used. One that gets none then raises.
    """

    def __init__(
        self,
        model: Model,
        grid: Grid,
        reduce: Reduce | None = None,
        *,
        keep_gathered: bool = False,
        all_used: bool = False,
        bucket_bytes: int = 32 * 2**20,
    ) -> None:
        self._reduction = Reduction(model, grid, reduce)
        self._root, self._under_ddp = stages(model)[0], check_ddp(model)
        self._held = held = held_parameters(model, grid)
        check_accounts(model, held)
        self._exact = is_exact(model)
        self._weights = trainable_weights(model, held, grid)
        self._holders = holders(held, grid)
        tied = sorted({x.name for x in self._weights if len(self._holders[x.name]) > 1})
        self._ties: list[Tie] = [
            (self._holders[name], [x for x in self._weights if x.name == name]) for name in tied
        ]
        self._grid, self._bucket_bytes = grid, bucket_bytes
        self._keep_gathered, self._all_used = keep_gathered, all_used
        self._units = {
            stage: [module for module in stage.modules() if isinstance(module, FSDPModule)]
            for stage in stages(model)
        }
        self._stage_of = _completing_stages(self._weights, list(self._units))
        self._arrange()

    def _arrange(self) -> None:
        """Put the weights whose sums are known into buckets, by the stage that completes them."""
        self._unknown: list[Weight] = []
        groups: dict[nn.Module | None, list[Weight]] = defaultdict(list)
        for weight in self._weights:
            known = self._reduction.reduce and weight.is_settled()
            (groups[self._stage_of[weight]] if known else self._unknown).append(weight)
        self._early = {stage: self._buckets(groups[stage]) for stage in self._units}
        self._late = self._buckets(groups[None])

    def _buckets(self, weights: Sequence[Weight]) -> Buckets:
        parts = [weight.plan(self._reduction.reduce) for weight in weights]
        return Buckets(parts, self._grid, self._bucket_bytes)

    def before_backward(self, last: bool, stage: nn.Module | None = None) -> None:
        """Say whether the coming backward is the step's last: of one `stage`, or else of all.

        During the last, each bucket of gradients leaves as soon as it is complete.
        """
        for module in self._early if stage is None else [self._known(stage)]:
            self._early[module].before_backward(last)
            _begun.add(module)
            for unit in self._units[module]:
                if self._keep_gathered:
                    unit.set_reshard_after_backward(last, recurse=False)
                    unit.set_requires_gradient_sync(last, recurse=False)
                # Putting off the sum over dp costs no memory, as the gradients are sharded by then.
                unit.set_requires_all_reduce(last, recurse=False)

    def after_backward(self, stage: nn.Module) -> None:
        """Send what is left of a stage that has had its last backward, while others go on."""
        self._early[self._known(stage)].send_all()
        _begun.add(stage)

    @torch.no_grad()
    def finish(self) -> None:
        """Complete every gradient, as `sync_gradients` does. No sum is taken twice."""
        if is_exact(self._root) != self._exact:
            raise ValueError("This GradientSum was built before make_exact: build it afterwards.")
        for stage, buckets in self._early.items():
            if stage in _begun and self._units[stage] and not buckets.begun:
                raise ValueError("FSDP2 reduces in the last backward, but none had last=True.")
            for unit in self._units[stage]:
                unit.reshard()  # after a forward without a backward, it shows its gathered copies
        _begun.difference_update(self._early)

        # Some ranks may have sent buckets that others have not, so those go before all else.
        filled = {weight for buckets in self._early.values() for weight in buckets.send_all()}
        missing = filled | {weight for weight in self._weights if not weight.is_used()}
        usage = Usage(self._weights, missing, self._ties, self._grid, self._all_used)
        self._check(usage)
        every = [*self._early.values(), self._late, self._buckets(self._unknown)]
        for buckets in every:
            buckets.finish()
        for ranks, copies in self._ties:
            sum_copies_([copy.running_sum() for copy in copies], ranks, self._grid)
        parts = [part for buckets in every for part in buckets.parts]
        for part in parts:
            part.complete()

        for weight in missing:
            if not usage.by_any_rank(weight):
                weight.current().grad = None
        for part in parts:
            part.weight.close(growth=part.growth * len(self._holders[part.weight.name]))
        if self._unknown:
            self._arrange()

    def _check(self, usage: Usage) -> None:
        """Learn from the step's backward passes what is still unknown, or raise.

        What costs something runs at a model's first step only. A weight that this leaves unused is
        judged in the first step that uses it.
        """
        grid, weights, first = self._grid, self._weights, self._root not in _checked
        unsettled = [weight for weight in weights if not weight.is_settled()]
        try:
            # After the first step, only this stage's ranks know that there is more to learn.
            with together(grid if first and grid.size("pp") > 1 else Grid.alone()):
                if first:
                    usage.refuse_uneven_under_fsdp()
                if unsettled and (first or any(map(usage.by_any_rank, unsettled))):
                    if self._reduction.stated != "sum":
                        refuse_local_loss(weights, grid)
                    survey(unsettled, grid, under_ddp=self._under_ddp)
            losses = [note for weight in weights for note in weight.notes.losses]
            used = any(weight.is_used() for weight in weights)
            self._reduction.check(losses, first_step=first, has_gradients=used)
            if first:
                check_unvouched(self._held, self._holders, grid)
            _checked.add(self._root)
        finally:
            traced = not all(weight.is_settled() for weight in unsettled)
            for noted in (weight.notes for weight in weights):
                noted.graphs, noted.sample, noted.traced = [], None, traced
                noted.losses.clear()

    def _known(self, stage: nn.Module) -> nn.Module:
        if stage not in self._early:
            raise ValueError(f"This GradientSum was not built on this {type(stage).__name__}.")
        return stage


def _completing_stages(
    weights: Sequence[Weight], stages: Sequence[nn.Module]
) -> dict[Weight, nn.Module | None]:
    """The stage whose backward completes each gradient, unless it takes several, or FSDP2."""
    sole: dict[nn.Parameter, nn.Module | None] = {}
    for stage in stages:
        sole |= {x: None if x in sole else stage for x in stage.parameters()}
    return {x: None if x.fsdp else sole[x.held.parameter] for x in weights}
