"""Casting weights once a step, where autocast would cast them at every use."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardwise.state._exact.loop import cast_dtypes
from shardwise.state._internals.tensors import foreach_copy_
from shardwise.state._parameters.model import Held, Model, Slot, held_parameters, stages
from shardwise.state._parameters.shards import local_tensor
from shardwise.state._topology.grid import Grid
from shardwise.state._trace.arrivals import watch
from shardwise.state._trace.notes import share_notes
from shardwise.state._wrappers.fsdp import callable_modules


class WeightCasts:
    """A context in which the model holds copies of its weights in `dtype`.

    Build it once, when the optimizer is built, and enter it around all of a step's forward and
    backward passes, together with autocast. Gradients add up in the weights' own dtype, and are
    the weights' afterwards. Routers and other `precise` parameters are spared, and so is what
    FSDP2 shards, which it casts as it gathers: give `fully_shard` the same `gather_dtype`.
    """

    def __init__(self, model: Model, grid: Grid, dtype: torch.dtype) -> None:
        if not dtype.is_floating_point:
            raise ValueError(f"dtype={dtype} must be a floating-point type.")
        self._casts = [
            (item, _cast_like(item, dtype))
            for item in held_parameters(model)
            if _is_cast(item, dtype) and not _gathered_by_fsdp(item.parameter, grid)
        ]
        self._dtypes = {root: dtype for stage in stages(model) for root in callable_modules(stage)}
        self._entered = False

    @torch.no_grad()
    def __enter__(self) -> None:
        if self._entered:
            raise ValueError("The weights are cast already: WeightCasts does not nest.")
        self._entered = True
        cast_dtypes.update(self._dtypes)
        if self._casts:
            casts = [local_tensor(cast) for _, cast in self._casts]
            foreach_copy_(casts, [local_tensor(item.parameter) for item, _ in self._casts])
        for item, cast in self._casts:
            cast.requires_grad_(item.parameter.requires_grad)
            _hand_over(item.slots, item.parameter, cast)

    def __exit__(self, *error: object) -> None:
        for item, cast in self._casts:
            _hand_over(item.slots, cast, item.parameter)
        for root in self._dtypes:
            cast_dtypes.pop(root, None)
        self._entered = False


def cast_frozen(model: Model, dtype: torch.dtype) -> None:
    """Keep frozen weights only in the `dtype` that `WeightCasts` would copy them to each step.

    Call it before `fully_shard`. Routers and other `precise` parameters are spared.
    """
    for item in held_parameters(model):
        if not item.parameter.requires_grad and _is_cast(item, dtype):
            cast = nn.Parameter(item.parameter.detach().to(dtype), requires_grad=False)
            _hand_over(item.slots, item.parameter, cast)


def _is_cast(item: Held, dtype: torch.dtype) -> bool:
    precise = item.declaration and item.declaration.precise
    return item.parameter.is_floating_point() and item.parameter.dtype != dtype and not precise


def _hand_over(slots: list[Slot], old: nn.Parameter, new: nn.Parameter) -> None:
    new.grad, old.grad = old.grad, None
    for module, name in slots:
        setattr(module, name, new)


def _gathered_by_fsdp(weight: nn.Parameter, grid: Grid) -> bool:
    return isinstance(weight, DTensor) and not grid._splits_layers(weight.device_mesh)


def _cast_like(item: Held, dtype: torch.dtype) -> nn.Parameter:
    cast = nn.Parameter(torch.empty_like(item.parameter.detach(), dtype=dtype))
    cast.grad_dtype = item.parameter.dtype
    share_notes(item.parameter, cast)
    watch(cast, *item.slots[0])
    return cast
