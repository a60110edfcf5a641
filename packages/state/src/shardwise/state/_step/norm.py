"""The norm of the whole model's gradient."""

import math

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise.state._exact.norm import squared_norm
from shardwise.state._exact.replicas import replicas
from shardwise.state._exact.setup import check_accounts, is_exact
from shardwise.state._internals.tensors import foreach_mul_, foreach_norm
from shardwise.state._parameters.copies import holders
from shardwise.state._parameters.model import Held, Model, held_parameters, one_process
from shardwise.state._parameters.shards import local_tensor, sharded_dims
from shardwise.state._topology.grid import Grid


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
    norm = GradientNorm(model, grid, norm_type)
    total = norm.share()
    if grid and grid.size("world") > 1:
        operation = dist.ReduceOp.MAX if norm_type == math.inf else dist.ReduceOp.SUM
        dist.all_reduce(total, operation, grid.group("world"))
    return norm.clip_(total, max_norm)


class GradientNorm:
    """`clip_grad_norm_` in two halves, so that its one number can travel with others.

    Build it once, on all ranks. Its methods don't wait for the device, and communicate only after
    `make_exact`.
    """

    def __init__(self, model: Model, grid: Grid | None = None, norm_type: float = 2.0) -> None:
        if not norm_type > 0:
            raise ValueError(f"norm_type={norm_type} must be above 0.")
        held = held_parameters(model, grid)
        grid = grid or one_process(held)
        copies = holders(held, grid)
        check_accounts(model, held)
        self._order, self._model, self._grid = norm_type, model, grid
        self._device = held[0].parameter.device if held else grid.device
        self._repeats = {x.parameter: len(copies[x.name]) * _replicas(x, grid) for x in held}
        wide = any(parameter.dtype == torch.float64 for parameter in self._repeats)
        self._dtype = torch.float64 if wide else torch.float32

    @torch.no_grad()
    def share(self) -> Tensor:
        """A float64 scalar to sum over all ranks; if `norm_type` is infinite, to maximize."""
        if self._order != math.inf and is_exact(self._model):
            return self._exact_share()
        share = torch.zeros((), dtype=torch.float64, device=self._device)
        for (dtype, repeats), gradients in self._gradients().items():
            norms = torch.stack(foreach_norm(gradients, self._order, _wide(dtype))).double()
            if self._order == math.inf:
                # A maximum over ranks may drop a NaN, but never an infinity.
                share = share.maximum(norms.max().nan_to_num(math.inf, math.inf))
            else:
                share += (norms**self._order).sum() / repeats
        return share

    @torch.no_grad()
    def clip_(self, total: Tensor, max_norm: float) -> Tensor:
        """Given the `total` of the shares, clip as `clip_grad_norm_` does, and return the norm."""
        if not max_norm > 0:
            raise ValueError(f"max_norm={max_norm} must be above 0.")
        norm = total if self._order == math.inf else total ** (1 / self._order)
        if max_norm < math.inf:
            factor = torch.where(norm.isfinite(), max_norm / (norm + 1e-6), 1).clamp(max=1)
            for (dtype, _), gradients in self._gradients().items():
                foreach_mul_(gradients, factor.to(_wide(dtype)))
        return norm.to(self._dtype)

    def _exact_share(self) -> Tensor:
        """The whole sum on the first rank, to which the others add zeros."""
        if self._order != 2:
            raise ValueError(f"An exact norm has norm_type 2 or math.inf, not {self._order}.")
        held = replicas(self._model, self._grid, remember=True)
        counted = (x.tensor.grad for x in held if x.first)
        shards = [local_tensor(grad).detach() for grad in counted if grad is not None]
        total = squared_norm(shards, self._grid, self._device)
        return total if self._grid.rank("world") == 0 else total.zero_()

    def _gradients(self) -> dict[tuple[torch.dtype, int], list[Tensor]]:
        """This rank's shards, by their dtype and by how many ranks have the same."""
        groups: dict[tuple[torch.dtype, int], list[Tensor]] = {}
        for parameter, repeats in self._repeats.items():
            # Detaching sheds the guard against torch's own norm.
            if parameter.grad is not None and (shard := local_tensor(parameter.grad)).numel():
                groups.setdefault((shard.dtype, repeats), []).append(shard.detach())
        return groups


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _replicas(item: Held, grid: Grid) -> int:
    """How many of a stage's ranks hold the same elements of a parameter."""
    shards = grid.size("ep") if item.declaration and item.declaration.private else 1
    if isinstance(item.parameter, DTensor):
        mesh = item.parameter.device_mesh
        shards *= math.prod(mesh.size(mesh_dim) for mesh_dim, _ in sharded_dims(item.parameter))
    return grid.size("stage") // shards
