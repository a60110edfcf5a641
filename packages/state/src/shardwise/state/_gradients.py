"""Summing gradients over the ranks that computed parts of them."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardwise.state._axes import merge_axes
from shardwise.state._ddp import refuse_split_under_ddp
from shardwise.state._grid import Grid
from shardwise.state._model import Held, Model, held_parameters, holders
from shardwise.state._parameters import Declaration
from shardwise.state._shards import local_tensor

Reduce = Literal["sum", "mean"]


def gradient_scale(reduce: Reduce, grid: Grid) -> float:
    if reduce not in ("sum", "mean"):
        raise ValueError(f"reduce={reduce!r} must be 'sum' or 'mean'.")
    return 1.0 if reduce == "sum" else 1 / grid.data_size


@torch.no_grad()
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
    gradient_scale(reduce, grid)
    held = [item for item in held_parameters(model, grid) if item.parameter.requires_grad]
    if grid.layout.sp and grid.size("tp") > 1:
        _refuse_undeclared(held)
    refuse_split_under_ddp(model)

    pending: dict[str, list[Tensor]] = {}
    spans = cache(partial(_spanned_axes, grid=grid))
    plans = [_plan(item, grid, reduce, spans) for item in held]
    for item, (factor, axes) in zip(held, plans, strict=True):
        gradient = _local_gradient(item)
        if factor != 1:
            gradient.mul_(factor)
        for axis in axes:
            pending.setdefault(axis, []).append(gradient)
    for axis in sorted(pending):
        _sum_(pending[axis], grid.group(axis), bucket_bytes)
    _sum_copies_(held, grid)


def _refuse_undeclared(held: Sequence[Held]) -> None:
    if names := [item.name for item in held if item.declaration is None]:
        raise ValueError(
            f"Under sp, each tp rank may see other tokens, and nothing says whether these do: "
            f"{', '.join(names)}. Call mark_replicated(module, grid) on their modules, with "
            "partial=False if every tp rank computes the whole gradient. Shardwise layers need "
            "only their grid= argument."
        )


def _local_gradient(item: Held) -> Tensor:
    parameter = item.parameter
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    if isinstance(parameter.grad, DTensor) and isinstance(parameter, DTensor):
        # Somebody else's DTensor code may have left a partial gradient.
        if parameter.grad.placements != parameter.placements:
            parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
    elif parameter.grad.is_sparse:
        raise ValueError(f"{item.name} has a sparse gradient: build it with sparse=False.")
    return local_tensor(parameter.grad)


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


def _sum_(tensors: Sequence[Tensor], group: ProcessGroup | None, bucket_bytes: int) -> None:
    """All-reduce `tensors` in place, packing each bucket while the one before it travels."""

    def finish(bucket: list[Tensor], flat: Tensor, work: dist.Work) -> None:
        work.wait()
        if flat is not bucket[0]:
            for tensor, total in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
                tensor.copy_(total.view_as(tensor))

    previous = None
    for bucket in _buckets(tensors, bucket_bytes):
        in_place = len(bucket) == 1 and bucket[0].is_contiguous()
        flat = bucket[0] if in_place else torch.cat([tensor.flatten() for tensor in bucket])
        work = dist.all_reduce(flat, group=group, async_op=True)
        if previous:
            finish(*previous)
        previous = (bucket, flat, work)
    if previous:
        finish(*previous)


def _buckets(tensors: Sequence[Tensor], bucket_bytes: int) -> Iterator[list[Tensor]]:
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        bucket: list[Tensor] = []
        size = 0
        for tensor in (tensor for tensor in tensors if tensor.dtype == dtype):
            if bucket and size + tensor.nbytes > bucket_bytes:
                yield bucket
                bucket, size = [], 0
            bucket.append(tensor)
            size += tensor.nbytes
        yield bucket


def _sum_copies_(held: Sequence[Held], grid: Grid) -> None:
    """Give every copy of a tied weight the sum of their gradients."""
    me, group = grid.rank("pp"), grid.group("pp")
    for name, ranks in sorted(holders(held, grid).items()):
        if len(ranks) == 1 or me not in ranks:
            continue
        copies = [_local_gradient(item) for item in held if item.name == name]
        mine = torch.stack(copies).sum(0)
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
