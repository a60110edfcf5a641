"""Summing gradients over the micro-batches and ranks that computed parts of them."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Literal
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from shardwise.state._axes import merge_axes
from shardwise.state._buckets import Buckets, Part
from shardwise.state._ddp import refuse_split_under_ddp
from shardwise.state._grid import Grid
from shardwise.state._model import (
    Held,
    Model,
    held_parameters,
    holders,
    parameter_slots,
    sharded_by_fsdp,
    stages,
)
from shardwise.state._parameters import Declaration

Reduce = Literal["sum", "mean"]

_begun: WeakSet[nn.Module] = WeakSet()  # the stages whose sums a GradientSum has yet to finish


def gradient_scale(reduce: Reduce, grid: Grid) -> float:
    if reduce not in ("sum", "mean"):
        raise ValueError(f"reduce={reduce!r} must be 'sum' or 'mean'.")
    return 1.0 if reduce == "sum" else 1 / grid.data_size


def sync_gradients(
    model: Model, grid: Grid, reduce: Reduce = "sum", *, bucket_bytes: int = 32 * 2**20
) -> None:
    """Complete every gradient. Call it on all ranks once a step, after the last backward.

    A trainable parameter that this rank did not use counts as having a gradient of zero. Sums that
    FSDP2 has taken are not repeated; a host's own FSDP2 is taken to average under `"mean"`, as it
    does by default, and to sum under `"sum"`.

    Args:
        reduce: `"sum"` if the data ranks' losses add up to the step's loss, and `"mean"` if they
            average to it, as under DDP.
        bucket_bytes: small gradients travel together, in messages of about this size.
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
    """

    def __init__(
        self,
        model: Model,
        grid: Grid,
        reduce: Reduce = "sum",
        *,
        keep_gathered: bool = False,
        bucket_bytes: int = 32 * 2**20,
    ) -> None:
        gradient_scale(reduce, grid)
        held = [item for item in held_parameters(model, grid) if item.parameter.requires_grad]
        if grid.layout.sp and grid.size("tp") > 1:
            _refuse_undeclared(held)
        refuse_split_under_ddp(model)
        self._grid, self._keep_gathered = grid, keep_gathered

        spans, slots = cache(partial(_spanned_axes, grid=grid)), parameter_slots(model)
        parts = {
            x.parameter: Part(x.name, slots[x.parameter][0], *_plan(x, grid, reduce, spans))
            for x in held
        }
        self._copies = [
            (ranks, [part for part in parts.values() if part.name == name])
            for name, ranks in sorted(holders(held, grid).items())
            if len(ranks) > 1 and grid.rank("pp") in ranks
        ]
        owned = {stage: set(stage.parameters()) for stage in stages(model)}
        # A stage's backward does not complete what FSDP2 has yet to reduce, or what stages share.
        groups: dict[nn.Module | None, list[Part]] = {stage: [] for stage in (*owned, None)}
        for parameter, part in parts.items():
            owners = [stage for stage in owned if parameter in owned[stage]]
            late = len(owners) > 1 or sharded_by_fsdp(parameter, grid)
            groups[None if late else owners[0]].append(part)
        self._late = Buckets(groups[None], grid, bucket_bytes)
        self._early = {stage: Buckets(groups[stage], grid, bucket_bytes) for stage in owned}
        self._units = {
            stage: [module for module in stage.modules() if isinstance(module, FSDPModule)]
            for stage in owned
        }

    def before_backward(self, last: bool, stage: nn.Module | None = None) -> None:
        """Say whether the coming backward is the step's last: of one `stage`, or else of all.

        During the last, each bucket of gradients leaves as soon as it is complete.
        """
        for module in self._early if stage is None else [self._known(stage)]:
            if last:
                self._early[module].watch()
            elif self._early[module].begun:
                raise ValueError("The step's last backward has run: call finish before another.")
            _begun.add(module)
            self._let_fsdp_reduce(module, last)

    def after_backward(self, stage: nn.Module) -> None:
        """Send what is left of a stage that has had its last backward, while others go on."""
        self._early[self._known(stage)].send_all()
        _begun.add(stage)

    @torch.no_grad()
    def finish(self) -> None:
        """Complete every gradient, as `sync_gradients` does. No sum is taken twice."""
        for stage, buckets in self._early.items():
            if stage in _begun and self._units[stage] and not buckets.begun:
                raise ValueError("FSDP2 reduces in the last backward, but none had last=True.")
            for unit in self._units[stage]:
                unit.reshard()  # after a forward without a backward, it shows its gathered copies
        for buckets in (*self._early.values(), self._late):
            buckets.finish()
        for ranks, parts in self._copies:
            _sum_copies_([part.gradient() for part in parts], ranks, self._grid)
        _begun.difference_update(self._early)

    def _known(self, stage: nn.Module) -> nn.Module:
        if stage not in self._early:
            raise ValueError(f"This GradientSum was not built on this {type(stage).__name__}.")
        return stage

    def _let_fsdp_reduce(self, stage: nn.Module, last: bool) -> None:
        for unit in self._units[stage]:
            if self._keep_gathered:
                unit.set_reshard_after_backward(last, recurse=False)
                unit.set_requires_gradient_sync(last, recurse=False)
            # Putting off the sum over dp costs no memory, as the gradients are sharded by then.
            unit.set_requires_all_reduce(last, recurse=False)


def _refuse_undeclared(held: Sequence[Held]) -> None:
    if names := [item.name for item in held if item.declaration is None]:
        raise ValueError(
            f"Under sp, each tp rank may see other tokens, and nothing says whether these do: "
            f"{', '.join(names)}. Call mark_replicated(module, grid) on their modules, with "
            "partial=False if every tp rank computes the whole gradient. Shardwise layers need "
            "only their grid= argument."
        )


def _plan(
    item: Held, grid: Grid, reduce: Reduce, spans: Callable[[DeviceMesh], set[str]]
) -> tuple[float, list[str]]:
    """The factor that a gradient still needs, and the axes along which it is a part of a sum."""
    known = item.declaration or Declaration(grid)
    spanned = spans(item.parameter.device_mesh) if isinstance(item.parameter, DTensor) else set()
    if item.fsdp_reduce not in (None, reduce):
        raise ValueError(
            f"{item.name} was sharded with reduce={item.fsdp_reduce!r}, but sync_gradients has "
            f"reduce={reduce!r}: give both the same."
        )
    if known.private and "ep" in spanned:
        raise ValueError(
            f"FSDP2 shards {item.name} over ranks that hold other experts: call shard_experts "
            "before the host's fully_shard."
        )
    if not known.expert:
        replicas, inner = ["dp", "fsdp", "cp"], ["tp"] if known.partial else []
    elif grid.size("experts") > 1:
        replicas, inner = ["edp", "eshard"], ["etp"] if known.partial else []
    else:
        replicas, inner = ["dp", "fsdp", "cp", "tp"], []
    # A mesh that spans replicas is FSDP2's, which has reduced over them.
    done = [axis for axis in replicas if axis in spanned]
    factor = 1.0 if item.fsdp_reduce else gradient_scale(reduce, grid)
    if reduce == "mean" and not item.fsdp_reduce:
        factor *= math.prod(grid.size(axis) for axis in done)
    if known.whole_rows:
        factor /= grid.size("cp")
    return factor, merge_axes([axis for axis in replicas + inner if axis not in done], grid.size)


def _spanned_axes(mesh: DeviceMesh, grid: Grid) -> set[str]:
    ranks = set(mesh.mesh.flatten().tolist())
    axes = ("dp", "fsdp", "cp", "tp", "edp", "eshard", "ep")
    groups = {axis: group for axis in axes if grid.size(axis) > 1 and (group := grid.group(axis))}
    return {axis for axis in groups if ranks.issuperset(dist.get_process_group_ranks(groups[axis]))}


def _sum_copies_(copies: Sequence[Tensor], ranks: Sequence[int], grid: Grid) -> None:
    """Give this rank's `copies` of a tied weight's gradient the sum over those of all `ranks`."""
    me, group = grid.rank("pp"), grid.group("pp")
    mine = torch.stack(list(copies)).sum(0)
    parts = {rank: mine if rank == me else torch.empty_like(mine) for rank in ranks}
    messages = [
        dist.P2POp(operation, tensor, group=group, group_peer=rank)
        for rank in parts
        if rank != me
        for operation, tensor in ((dist.isend, mine), (dist.irecv, parts[rank]))
    ]
    for work in dist.batch_isend_irecv(messages) if messages else ():
        work.wait()
    # Every rank adds in the same order, so the copies stay bit-identical.
    total = torch.stack(list(parts.values())).sum(0)
    for copy in copies:
        copy.copy_(total)
