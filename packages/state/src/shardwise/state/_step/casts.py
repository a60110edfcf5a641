"""Casting weights once a step, where autocast would cast them at every use."""

import weakref
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise.state._exact.account import account_of
from shardwise.state._internals.tensors import foreach_copy_
from shardwise.state._parameters.model import Held, Model, Slot, held_parameters
from shardwise.state._parameters.shards import local_tensor
from shardwise.state._topology.grid import Grid
from shardwise.state._trace.arrivals import watch
from shardwise.state._trace.notes import hook_once, share_notes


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
        self._held, self._dtype = held_parameters(model), dtype
        self._casts = [
            (item, _cast_like(item, dtype))
            for item in self._held
            if _is_cast(item, dtype) and not _gathered_by_fsdp(item.parameter, grid)
        ]
        self._entered = False
        for item, cast in self._casts:
            hook_once(cast, "late", partial(_refuse_late, weakref.ref(self), item.name))

    @torch.no_grad()
    def __enter__(self) -> None:
        if self._entered:
            raise ValueError("The weights are cast already: WeightCasts does not nest.")
        self._set_entered(True)
        if self._casts:
            casts = [local_tensor(cast) for _, cast in self._casts]
            foreach_copy_(casts, [local_tensor(item.parameter) for item, _ in self._casts])
        for item, cast in self._casts:
            cast.requires_grad_(item.parameter.requires_grad)
            _hand_over(item.slots, item.parameter, cast)

    def __exit__(self, *error: object) -> None:
        for item, cast in self._casts:
            _hand_over(item.slots, cast, item.parameter)
        self._set_entered(False)

    def _set_entered(self, entered: bool) -> None:
        self._entered = entered
        for account in filter(None, (account_of(item.parameter) for item in self._held)):
            account.cast = self._dtype if entered else None


def _refuse_late(reference: weakref.ref[WeightCasts], name: str, _: Tensor) -> None:
    if not ((casts := reference()) and casts._entered):
        raise ValueError(
            f"The gradient of {name} would be lost, since backward runs after WeightCasts has put "
            "its copy away. Call backward inside the `with`."
        )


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
