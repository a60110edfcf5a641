"""Which part of a tensor a rank holds."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from shardwise.state._topology.grid import Grid
from shardwise.state._trace.graph import trace_from


def shard_ranges(size: int, count: int) -> list[range]:
    """The indices in each of `count` shards, split as DTensor does: 6 over 4 is 2, 2, 2, 0."""
    step = -(-size // count)
    return [range(size)[index * step : (index + 1) * step] for index in range(count)]


def sharded_dims(tensor: Tensor) -> list[tuple[int, int]]:
    """The (mesh dimension, tensor dimension) of each split of `tensor`, the outermost first."""
    if not isinstance(tensor, DTensor):
        return []
    # A strided shard, which has a split_factor, is FSDP2's split of a shard of tp or ep.
    splits = sorted(enumerate(tensor.placements), key=lambda x: hasattr(x[1], "split_factor"))
    return [(mesh_dim, split.dim) for mesh_dim, split in splits if hasattr(split, "dim")]


def local_ranges(tensor: Tensor) -> list[range]:
    """The global indices that this rank holds of `tensor`, by dimension."""
    ranges = [range(size) for size in tensor.shape]
    if isinstance(tensor, DTensor):
        mesh = tensor.device_mesh
        for mesh_dim, dim in sharded_dims(tensor):
            shards = shard_ranges(len(ranges[dim]), mesh.size(mesh_dim))
            mine = shards[mesh.get_local_rank(mesh_dim)]
            ranges[dim] = ranges[dim][mine.start : mine.stop]
    return ranges


def local_slices(tensor: Tensor) -> tuple[slice, ...]:
    """The index that takes this rank's shard of `tensor` from its full value."""
    return tuple(slice(indices.start, indices.stop) for indices in local_ranges(tensor))


def full_tensor(tensor: Tensor) -> Tensor:
    """A detached, full copy of a parameter or a gradient. Every rank with a shard calls this."""
    tensor = tensor.detach()
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).clone()


@torch.no_grad()
def copy_shard_(tensor: Tensor, full: Tensor) -> None:
    """Fill this rank's shard of `tensor` from the `full` value."""
    if (local := local_tensor(tensor)).numel():
        local.copy_(full[local_slices(tensor)])


def from_local(
    local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]
) -> DTensor:
    """Wrap a shard. Without the global shape and stride, DTensor would assume an even split."""
    stride = torch.empty(*shape, device="meta").stride() if shape else ()
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=stride)


def placed_like(grad: Tensor, parameter: Tensor, name: str) -> Tensor:
    """A gradient of `parameter`, which is sharded as that is."""
    if grad.is_sparse:
        raise ValueError(f"{name} has a sparse gradient: build it with sparse=False.")
    if not isinstance(grad, DTensor):
        return grad
    if not isinstance(parameter, DTensor):
        # It scales a sharded weight. The ranks of that are among those that it is summed over.
        return grad.full_tensor() / grad.device_mesh.size()
    # Somebody else's DTensor code may have left a partial gradient.
    placed = grad.placements == parameter.placements
    return grad if placed else grad.redistribute(placements=parameter.placements)


def local_tensor(tensor: Tensor, grid: Grid | None = None) -> Tensor:
    """This rank's shard of a DTensor, differentiably. A plain tensor is returned as it is.

    In a `forward`, pass the layer's `grid`: a weight that FSDP has not gathered is then refused.
    """
    if not isinstance(tensor, DTensor):
        if grid and grid.size("cp") > 1:
            trace_from(tensor)
        return tensor
    if grid and not grid._splits_layers(tensor.device_mesh):
        raise ValueError(
            f"A weight sits on the mesh {tensor.device_mesh.mesh_dim_names}, which is not a tp or "
            f"expert mesh of {grid.layout}. Pass the grid that it was built on and, under FSDP, "
            "use it inside its unit's forward: a tied head belongs in its embedding's unit."
        )
    if not (torch.is_grad_enabled() and tensor.requires_grad):
        return tensor.to_local()
    return _to_local(tensor)


class _ToLocal(torch.autograd.Function):
    """On torch 2.11 the backward of `to_local` on an uneven shard can run a collective on some
    ranks only, and hang."""

    @staticmethod
    def forward(ctx: Any, tensor: DTensor) -> Tensor:
        ctx.place = (tensor.device_mesh, tensor.placements, tensor.shape)
        return tensor.to_local().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> DTensor:
        # Inside a DTensor, autograd can't see that another parameter got the same memory.
        return from_local(grad.clone(memory_format=torch.contiguous_format), *ctx.place)


_to_local: Callable[[DTensor], Tensor] = _ToLocal.apply
