"""Sharding parameters with FSDP2, around the ways in which it goes silently wrong."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from shardwise.state._internals import fsdp as internals
from shardwise.state._internals.compat import reduce_unused_parameters
from shardwise.state._loss.reduction import Reduce, gradient_scale, record_reduce
from shardwise.state._parameters.guards import guard_state_dict
from shardwise.state._parameters.model import Model, Slot, held_parameters, stages
from shardwise.state._parameters.shards import sharded_dims
from shardwise.state._topology.grid import Grid
from shardwise.state._trace.arrivals import watch

_MAX_PADDING = 1.25  # of a parameter's size, before another dimension is sharded instead

# What `fully_shard` was given for each module, even in a layout with nothing to shard.
gather_dtypes: WeakKeyDictionary[nn.Module, torch.dtype | None] = WeakKeyDictionary()


def fully_shard(
    model: Model,
    grid: Grid,
    units: Iterable[nn.Module] = (),
    reduce: Reduce | None = None,
    *,
    reshard_after_forward: bool | None = None,
    gather_dtype: torch.dtype | None = None,
    move_inputs: bool = True,
) -> None:
    """Shard a model's parameters in place over fsdp and cp, and its experts over their replicas.

    Call it on all ranks, before making the optimizer. `sync_gradients` is still needed, for what
    FSDP2 can't know. If fsdp and cp are both 1 there is nothing to shard, and nothing changes.

    Args:
        units: modules, usually the blocks, whose parameters are gathered together and only while
            they run. The rest, tied weights included, is gathered for the model's whole call.
            Every rank must call the same units in the same order.
        reduce: as in `sync_gradients`, which then needs none.
        reshard_after_forward: free a unit's weights between forward and backward. By default yes,
            but not in a pipeline, where that gives wrong gradients under the V schedules.
        gather_dtype: gather weights in this dtype, to save traffic under autocast. Routers and
            other `precise` parameters are spared, inputs are not cast, and gradients are still
            summed in the parameters' dtype.
        move_inputs: copy the model's inputs to its device, as FSDP2 does. The host waits for that
            copy, so say False for a model that takes tensors on the host, as a GPT does.
    """
    scale = gradient_scale(reduce, grid)
    roots = [root for stage in stages(model) for root in callable_modules(stage)]
    units = units.values() if isinstance(units, nn.ModuleDict) else units
    chosen = {module for unit in units for module in callable_modules(unit)}
    _check(roots, chosen)
    record_reduce(roots, reduce)
    gather_dtypes.update({module: gather_dtype for root in roots for module in root.modules()})
    if grid.size("shard") == 1:
        return
    if reshard_after_forward is None:
        reshard_after_forward = grid.size("pp") == 1 and len(stages(model)) == 1
    dense_mesh = grid.mesh("dp", "shard") if grid.size("dp") > 1 else grid.mesh("shard")

    for root in roots:
        held, experts = held_parameters(root), _experts(root, grid)
        spared = {slot for x in held if x.declaration and x.declaration.precise for slot in x.slots}
        shard = partial(_shard, scale=scale, dtype=gather_dtype, spared=spared)

        # Children first, as FSDP2 needs.
        dense = [x for x in reversed(list(root.modules())) if x in chosen and x != root]
        ignored = experts | {x.parameter for x in held if x.parameter.ndim == 0}
        lent = {x.parameter for x in held if x.declaration and x.declaration.shared}
        tied = lent | _tied(root, dense)
        # Without a second replica, experts are best left as they are: FSDP would only copy them.
        for module in _made_of(root, experts) if grid.size("eshard") > 1 else ():
            around = [unit for unit in dense if unit != module and module in unit.modules()]
            inside = module not in chosen and len(around) == 1
            with internals.hooks_moved(module, around[0]) if inside else nullcontext():
                shard(module, _expert_mesh(grid), ignored - experts, reshard_after_forward)
        for module in dense:
            shard(module, dense_mesh, ignored | tied, reshard_after_forward)
        # Backward begins where forward ended, so freeing the root's weights would gain nothing.
        shard(root, dense_mesh, ignored, False)
        if not move_inputs:
            internals.leave_inputs(root)


def shard_experts(model: Model, grid: Grid, reduce: Reduce | None = None) -> None:
    """Make the experts FSDP2 units of their own, before your own `fully_shard` takes the rest.

    torch's would refuse them, or average them over ranks that hold other experts. `reduce` is as
    in `fully_shard`.
    """
    scale = gradient_scale(reduce, grid)
    record_reduce(stages(model), reduce)
    experts = _experts(model, grid)
    scalars = {parameter for parameter in experts if parameter.ndim == 0}
    for stage in stages(model) if grid.group("world") else ():
        for module in list(_made_of(stage, experts)):
            _shard(module, _expert_mesh(grid), scalars, grid.size("pp") == 1, scale)


def _shard(
    module: nn.Module,
    mesh: DeviceMesh,
    ignored: set[nn.Parameter],
    reshard_after_forward: bool,
    scale: float,
    dtype: torch.dtype | None = None,
    spared: Collection[Slot] = (),
) -> None:
    if isinstance(module, fsdp.FSDPModule):
        return
    unit = fsdp.fully_shard(
        module,
        mesh=mesh,
        reshard_after_forward=reshard_after_forward,
        shard_placement_fn=partial(_placement, shards=mesh.size(-1)),
        ignored_params=ignored,
    )
    if dtype is not None:
        internals.gather_in(unit, dtype, spared)
    internals.sum_and_scale(unit, scale)
    # If a gradient exists on some ranks only, FSDP2 silently adds up different parameters'.
    reduce_unused_parameters(unit)
    # An in-place operation on a view would drop the hook that gathers the weights for backward.
    module.register_forward_hook(internals.copy_views, prepend=True)
    if not reshard_after_forward:
        module.register_forward_hook(_reshard_unless_backward_follows)
    module.register_forward_pre_hook(_watch_gradients, with_kwargs=True)
    guard_state_dict(module)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _watch_gradients(unit: nn.Module, args: object, kwargs: object) -> None:
    # Backward would reach a cast that an earlier call has left only after the unit's reduction.
    torch.clear_autocast_cache()
    for parameter in internals.sharded_parameters([unit]).values():
        watch(parameter.gathered(), *parameter.slot)


def _reshard_unless_backward_follows(unit: Any, inputs: object, output: object) -> None:
    # Gathered weights that outlive an evaluation would miss the optimizer's next step.
    if not torch.is_grad_enabled():
        unit.reshard()


def _experts(model: Model, grid: Grid) -> set[nn.Parameter]:
    held = held_parameters(model, grid)
    return {item.parameter for item in held if item.declaration and item.declaration.expert}


def _expert_mesh(grid: Grid) -> DeviceMesh:
    return grid.mesh("edp", "eshard") if grid.size("edp") > 1 else grid.mesh("eshard")


def fsdp_dim(shape: Sequence[int], split: Sequence[bool], shards: int) -> int:
    """The dimension that `fully_shard` shards: 0, unless it is so short, as with few local
    experts, that much would be padding.

    Args:
        shape: the parameter's on the fullest rank, before FSDP.
        split: for each dimension, whether tensor or expert parallelism has sharded it.
    """
    if math.ceil(shape[0] / shards) * shards > _MAX_PADDING * shape[0]:
        for dim in range(1, len(shape)):
            if not split[dim] and shape[dim] % shards == 0:
                return dim
    return 0


def _placement(parameter: nn.Parameter, shards: int) -> Shard:
    splits = [1] * parameter.ndim
    if isinstance(parameter, DTensor):
        for mesh_dim, dim in sharded_dims(parameter):
            splits[dim] *= parameter.device_mesh.size(mesh_dim)
    # From the global shape, so that ranks with uneven shards choose alike.
    shape = [math.ceil(size / n) for size, n in zip(parameter.shape, splits, strict=True)]
    return Shard(fsdp_dim(shape, [n > 1 for n in splits], shards))


def _check(roots: list[nn.Module], units: set[nn.Module]) -> None:
    modules = {module for root in roots for module in root.modules()}
    if strangers := units - modules:
        raise ValueError(f"The unit {type(strangers.pop()).__name__} is not part of the model.")
    if any(isinstance(root, fsdp.FSDPModule) for root in roots):
        raise ValueError("This model is sharded already: call fully_shard once.")
    owners: dict[nn.Parameter, nn.Module] = {}
    for root in roots:
        for name, parameter in root.named_parameters():
            if owners.setdefault(parameter, root) is not root:
                raise ValueError(
                    f"Two stages share the parameter {name}, for which FSDP2 would compute a wrong "
                    "gradient. Give each its own copy, under the same name."
                )


def _tied(root: nn.Module, units: list[nn.Module]) -> set[nn.Parameter]:
    """The parameters that more than one unit reads. FSDP2 raises on them, or unties them."""
    readers: dict[nn.Parameter, set[nn.Module]] = {}

    def walk(module: nn.Module, unit: nn.Module) -> None:
        unit = module if module in units else unit
        for parameter in module.parameters(recurse=False):
            readers.setdefault(parameter, set()).add(unit)
        for child in module.children():
            walk(child, unit)

    walk(root, root)
    return {parameter for parameter, units in readers.items() if len(units) > 1}


def callable_modules(
    module: nn.Module, wanted: Callable[[nn.Module], bool] = lambda _: True
) -> Iterator[nn.Module]:
    # FSDP2 gathers weights in a hook on the call, and nobody calls a container.
    if type(module).forward is not nn.Module.forward and wanted(module):
        yield module
    else:
        for child in module.children():
            yield from callable_modules(child, wanted)


def _made_of(root: nn.Module, parameters: set[nn.Parameter]) -> Iterator[nn.Module]:
    """The largest modules that have some of `parameters` and no others."""
    return callable_modules(root, lambda module: set() < set(module.parameters()) <= parameters)
