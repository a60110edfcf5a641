"""A trainable parameter as a step sees it: where it sits, and what its gradient still needs."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardwise.state._exact.account import account_of
from shardwise.state._internals.fsdp import Sharded, sharded_parameters
from shardwise.state._internals.tensors import guard_gradient
from shardwise.state._loss.reduction import Reduce, gradient_scale
from shardwise.state._parameters.declarations import Declaration
from shardwise.state._parameters.model import Held, Model, named_modules
from shardwise.state._parameters.shards import local_tensor, placed_like, sharded_dims
from shardwise.state._topology.axes import merge_axes
from shardwise.state._topology.grid import Grid
from shardwise.state._trace.arrivals import mark_summed, reopen, was_summed, watch
from shardwise.state._trace.graph import ranks_of
from shardwise.state._trace.notes import Notes, notes

_DENSE, _EXPERT = ["dp", "fsdp", "cp", "tp"], ["edp", "eshard"]
_AxesOf = Callable[[DeviceMesh], set[str]]


class Weight:
    """Refuses a parameter that is sharded in a way for which no sum would be right.

    Attributes:
        fsdp: what FSDP2, ours or anybody's, does to it.
        reduced: the axes over which that reduces its gradient.
        split: whether the tp ranks hold shards of one DTensor.
        nbytes: the size of an average shard's sum, on which all ranks agree.
        account: where its gradient is summed, if that is exact.
    """

    def __init__(self, held: Held, grid: Grid, fsdp: Sharded | None, axes_of: _AxesOf) -> None:
        self.held, self.name, self.grid, self.fsdp = held, held.name, grid, fsdp
        self.declaration = held.declaration or Declaration(grid)
        self.account = account_of(held.parameter)
        mesh = held.parameter.device_mesh if isinstance(held.parameter, DTensor) else None
        names, spanned = (mesh.mesh_dim_names or (), axes_of(mesh)) if mesh else ((), set())
        self.expert = self.declaration.expert or "ep" in names or "etp" in names
        self.reduced = axes_of(fsdp.mesh) if fsdp else set()
        self.split = "tp" in spanned - self.reduced and not self.expert
        self._replicas = _EXPERT if self.expert and grid.size("experts") > 1 else _DENSE
        self._tensor_axis = "etp" if self._replicas is _EXPERT else "tp"
        sharded = [mesh.get_group(dim) for dim, _ in sharded_dims(held.parameter)] if mesh else []
        self._repeated = grid.size(self._tensor_axis) > 1 and all(
            len(ranks_of(group) & ranks_of(grid.group(self._tensor_axis))) == 1 for group in sharded
        )
        nbytes = 16 * held.parameter.numel() if self.account else held.parameter.nbytes
        self.nbytes = nbytes // math.prod(group.size() for group in sharded)

        if self.declaration.private and "ep" in self.reduced:
            raise ValueError(
                f"FSDP2 shards {self.name} over ranks that hold other experts: call shard_experts "
                "before your own fully_shard."
            )
        shards = math.prod(grid.size(axis) for axis in self._replicas if axis in self.reduced)
        if fsdp and shards != fsdp.mesh.size():
            raise ValueError(
                f"FSDP2 shards {self.name} over the ranks {fsdp.mesh.mesh.tolist()}, which are no "
                f"axes of {grid.layout}. Make the grid with Grid.from_mesh, on FSDP2's mesh."
            )
        if not fsdp and spanned & set(self._replicas) - {"tp"}:
            raise ValueError(
                f"{self.name} is a DTensor over ranks that see other tokens, and no FSDP2 unit of "
                "this model reduces its gradient. Pass the module that was given to fully_shard."
            )

    def current(self) -> nn.Parameter:
        """What takes the gradient at present, which may be a cast of the weight."""
        parameter: nn.Parameter = getattr(*self.held.slots[0])
        return parameter

    def _leaf(self) -> Tensor:
        """The tensor that autograd sees."""
        return self.fsdp.gathered() if self.fsdp else self.current()

    @property
    def notes(self) -> Notes:
        return notes(self._leaf())

    def is_used(self) -> bool:
        """Whether this rank has a gradient, and not just the zeros that our FSDP2 puts for none."""
        grad = self.current().grad
        if self.account and self.notes.used:
            return True
        if grad is None or not (self.fsdp and self.fsdp.ours):
            return grad is not None
        return self.notes.used or was_summed(grad)

    def is_settled(self) -> bool:
        """Whether it is known which sums it needs over the ranks that share a row."""
        alone = self.grid.size("row") == 1 or self.declaration.private
        return alone or self.notes.partial is not None

    def declared(self) -> dict[str, bool]:
        """Whether the gradient is partial over cp and over tp, if nothing shows otherwise."""
        known = self.declaration
        return {"cp": not known.whole_rows, "tp": self.expert or known.partial}

    def plan(self, reduce: Reduce | None) -> "Sum":
        """What the gradient still needs when backward, and FSDP2, have run."""
        grid, factor = self.grid, gradient_scale(reduce, self.grid)
        if self.account and reduce == "mean":
            raise ValueError(
                "A mean over the ranks depends on their number, so it can't be exact. Divide each "
                "micro-batch's sum by the step's count, and use reduce='sum'."
            )
        if self.fsdp:
            factor *= self.fsdp.divisor
        if self._replicas is _EXPERT:
            axes = [*_EXPERT, "etp"] if self.declaration.partial else _EXPERT
        else:
            partial = self.notes.partial or self.declared()
            over_tp = "tp" in self.reduced or (partial["tp"] and not self.split)
            axes = _DENSE if over_tp else _DENSE[:-1]
            # A sum over ranks that each have the complete gradient counts it that many times.
            factor /= math.prod(grid.size(x) for x in axes if not partial.get(x, True))
        # An account scatters its sum over FSDP2's shards, and leaves the replicas to this plan.
        done = self.reduced - {"dp", "edp"} if self.account else self.reduced
        axes = [x for x in axes if x not in done]
        growth = factor * math.prod(map(grid.size, axes))
        if repeated := self._repeated and self._tensor_axis not in axes:
            # Each of these ranks has the complete gradient, but a GPU's kernels may round it
            # differently on each. All take the first's: unlike a mean, adding zeros is exact.
            axes.append(self._tensor_axis)
        spare = repeated and grid.rank(self._tensor_axis) > 0
        return Sum(self, factor, merge_axes(axes, grid.size), 1 if self.account else growth, spare)

    def gradient(self) -> Tensor:
        """This rank's shard, which is zeros if the parameter went unused."""
        parameter = self.current()
        if (grad := parameter.grad) is None:
            grad = torch.zeros_like(parameter, dtype=parameter.grad_dtype)
        parameter.grad = grad = placed_like(grad, parameter, self.name)
        return local_tensor(grad)

    def running_sum(self) -> Tensor:
        """What the ranks add up in place: the gradient, or the integers of an exact one."""
        if not self.account:
            return self.gradient()
        self.notes.used = self.is_used()
        self.account.take(self.current())
        return self.account.total()

    def close(self, growth: float) -> None:
        """End the step. If the caller sums the gradient again, that multiplies it by `growth`."""
        self.notes.used = False
        if self.declaration.private and self.grid.size("ep") > 1:
            guard_gradient(self.current())
        if (grad := self.current().grad) is not None:
            mark_summed(grad, growth)
            if growth != 1:
                watch(self._leaf(), *(self.fsdp.slot if self.fsdp else self.held.slots[0]))


class Sum(NamedTuple):
    """A weight's gradient needs a `factor`, and then all-reduces along `axes`.

    Doing that to a gradient that is complete already would multiply it by `growth`. A `spare`
    rank sends zeros.
    """

    weight: Weight
    factor: float
    axes: list[str]
    growth: float
    spare: bool

    def summand(self) -> Tensor:
        """This rank's part, made in the running sum's own memory. Call it once a step."""
        if self.weight.account:
            integers = self.weight.running_sum()
            return integers.zero_() if self.spare else integers
        if (grad := self.weight.current().grad) is not None:
            # A caller may have filled it by hand since, unless it is a view of FSDP2's buffer.
            reopen(grad, if_unchanged=not self.weight.fsdp)
        gradient, factor = self.weight.gradient(), 0 if self.spare else self.factor
        return gradient if factor == 1 else gradient.mul_(factor)

    def complete(self) -> None:
        """After the all-reduces, turn an exact sum into the gradient."""
        if self.weight.account:
            self.weight.account.close(self.weight.gradient(), self.factor)


# The copies of a tied weight: the pp rank of each, and those that this rank holds.
Tie = tuple[list[int], list[Weight]]


def trainable_weights(model: Model, held: Sequence[Held], grid: Grid) -> list[Weight]:
    axes_of = cache(partial(_spanned_axes, grid=grid))
    sharded = sharded_parameters(module for _, module in named_modules(model))
    trainable = (x for x in held if x.parameter.requires_grad)
    return [Weight(x, grid, sharded.get(x.parameter), axes_of) for x in trainable]


def _spanned_axes(mesh: DeviceMesh, grid: Grid) -> set[str]:
    ranks = set(mesh.mesh.flatten().tolist())
    axes = [axis for axis in (*_DENSE, *_EXPERT, "ep") if grid.size(axis) > 1]
    return {axis for axis in axes if ranks >= ranks_of(grid.group(axis))}
