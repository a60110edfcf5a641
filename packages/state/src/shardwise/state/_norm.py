"""The norm of the whole model's gradient."""

import math

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise.state._grid import Grid
from shardwise.state._model import Held, Model, held_parameters, holders
from shardwise.state._shards import local_tensor, sharded_dims


@torch.no_grad()
def clip_grad_norm_(
    model: Model, max_norm: float, grid: Grid | None = None, norm_type: float = 2.0
) -> Tensor:
    """Scale the gradients down to a global norm of `max_norm`, and return the norm they had.

    Call it on all ranks, after `sync_gradients`. Every element counts once, however it is sharded,
    replicated or tied, and all ranks get the same result. If that is not finite, the gradients are
    left as they are.

    Args:
        max_norm: the largest norm allowed; `math.inf` only measures.
        norm_type: the p of the p-norm, such as 2 or `math.inf`.
    """
    if not (max_norm > 0 and norm_type > 0):
        raise ValueError(f"max_norm={max_norm} and norm_type={norm_type} must be above 0.")
    held = held_parameters(model, grid)
    grid = grid or _one_process(held)
    copies = holders(held, grid)
    device = held[0].parameter.device if held else grid.device

    gradients, norms, repeats = [], [torch.zeros((), dtype=torch.float64, device=device)], [1]
    for item in held:
        if item.parameter.grad is not None and (grad := local_tensor(item.parameter.grad)).numel():
            dtype = torch.promote_types(grad.dtype, torch.float32)
            gradients.append(grad)
            norms.append(torch.linalg.vector_norm(grad, norm_type, dtype=dtype))
            repeats.append(len(copies[item.name]) * _replicas(item, grid))
    local = torch.stack(norms)

    if norm_type == math.inf:
        # A maximum over ranks may drop a NaN, but never an infinity.
        total = local.max().nan_to_num(math.inf, math.inf)
        _all_reduce_(total, dist.ReduceOp.MAX, grid)
    else:
        total = (local**norm_type / local.new_tensor(repeats)).sum()
        _all_reduce_(total, dist.ReduceOp.SUM, grid)
        total **= 1 / norm_type

    if max_norm < math.inf:
        factor = torch.where(total.isfinite(), max_norm / (total + 1e-6), 1).clamp(max=1)
        for grad in gradients:
            grad.mul_(factor)
    return total if any(item.parameter.dtype == torch.float64 for item in held) else total.float()


def _one_process(held: list[Held]) -> Grid:
    for item in held:
        spread = item.declaration is not None and item.declaration.grid.size("world") > 1
        if spread or isinstance(item.parameter, DTensor):
            raise ValueError(f"{item.name} sits on several ranks: pass the model's grid.")
    return Grid.alone()


def _replicas(item: Held, grid: Grid) -> int:
    """How many of a stage's ranks hold the same elements of a parameter."""
    shards = grid.size("ep") if item.declaration and item.declaration.private else 1
    if isinstance(item.parameter, DTensor):
        mesh = item.parameter.device_mesh
        shards *= math.prod(mesh.size(mesh_dim) for mesh_dim, _ in sharded_dims(item.parameter))
    return grid.size("stage") // shards


def _all_reduce_(value: Tensor, op: dist.ReduceOp.RedOpType, grid: Grid) -> None:
    if grid.size("world") > 1:
        dist.all_reduce(value, op, grid.group("world"))
