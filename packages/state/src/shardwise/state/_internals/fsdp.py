"""What FSDP2 has no setting for."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.utils._pytree import tree_leaves, tree_map_only

from shardwise.state._internals.compat import fsdp_groups

_SCALE = "_shardwise_scale"


def gather_in(unit: Any, dtype: torch.dtype, spared: Collection[tuple[nn.Module, str]]) -> None:
    """Make a unit gather its parameters in `dtype`, but for those `spared`, by module and name.

    FSDP2's policy has one dtype for a unit, although one message can carry several.
    """
    for _, parameter in _parameters(unit):
        owner = parameter._module_info
        if (owner.module, owner.param_name) not in spared:
            parameter.__class__, parameter.gather_dtype = _CastParam, dtype


def _parameters(unit: Any) -> list[tuple[Any, Any]]:
    """FSDP2's record of each of a unit's parameters, with that of its group."""
    return [(group, parameter) for group in fsdp_groups(unit) for parameter in group.fsdp_params]


def sum_and_scale(unit: FSDPModule, scale: float) -> None:
    """Make a unit one of ours: it sums gradients exactly, and then multiplies them by `scale`."""
    # FSDP2 would average over its own mesh, which for experts and under cp is not the data ranks.
    # Only this pair of settings gives exact sums: other factors raise on gloo, or divide twice.
    unit.set_gradient_divide_factor(1.0)
    unit.set_force_sum_reduction_for_comms(True)
    if scale != 1:
        unit.set_all_reduce_hook(lambda gradients: gradients.mul_(scale))  # type: ignore[arg-type]
    vars(unit)[_SCALE] = scale


def instead_of_reducing(
    modules: Iterable[nn.Module], callback: Callable[[list[Tensor], bool], None]
) -> None:
    """After each backward of the units among `modules`, call back with its shards and with
    whether FSDP2 would have reduced their gradients, which it then does not."""

    def post_backward(group: Any, *_: object) -> None:
        due, group.reduce_grads = group.reduce_grads, False
        try:
            callback([x.sharded_param for x in group.fsdp_params], due)
            type(group).post_backward(group)
        finally:
            group.reduce_grads = due

    for unit in (module for module in modules if isinstance(module, FSDPModule)):
        for group in fsdp_groups(unit):
            group.post_backward = partial(post_backward, group)


class Sharded:
    """What FSDP2 does to a parameter: it sums its gradient over `mesh`, and divides that.

    Attributes:
        shape, dim, group: this rank's gathered tensor, and along what and over whom it is cut.
    """

    def __init__(self, unit: FSDPModule, group: Any, parameter: Any) -> None:
        self._parameter = parameter
        self.slot = parameter, "sharded_param"  # where FSDP2 keeps the shard
        self.ours = _SCALE in vars(unit)
        self.mesh: DeviceMesh = parameter.mesh_info.mesh
        self.shape: torch.Size = parameter._orig_size
        self.dim: int = parameter.fsdp_placement.dim
        self.group = self.mesh.get_group(self.mesh.ndim - 1)
        divisor = group.gradient_divide_factor or self.mesh.size()
        self.divisor: float = divisor / vars(unit).get(_SCALE, 1)

    def gathered(self) -> Tensor:
        """The leaf that autograd sees, once a forward has made it."""
        leaf: Tensor = getattr(self._parameter, "_unsharded_param", self._parameter.sharded_param)
        return leaf


def sharded_parameters(modules: Iterable[nn.Module]) -> dict[Tensor, Sharded]:
    """Those of the FSDP2 units among `modules`, ours or anybody's, by their shards."""
    units = (module for module in modules if isinstance(module, FSDPModule))
    return {p.sharded_param: Sharded(x, group, p) for x in units for group, p in _parameters(x)}


class _CastParam(FSDPParam):
    """Its gradient has the shard's dtype from the start, like that of a spared parameter.

    FSDP2 would widen it in a hook that runs before a zero-bubble schedule has computed it.
    """

    gather_dtype: torch.dtype

    def init_dtype_attrs(self, mp_policy: MixedPrecisionPolicy) -> None:
        super().init_dtype_attrs(mp_policy)
        if self.orig_dtype.is_floating_point and self.orig_dtype != self.gather_dtype:
            self.param_dtype = self.gather_dtype

    def init_unsharded_param(self) -> None:
        super().init_unsharded_param()  # type: ignore[no-untyped-call]
        self.unsharded_param.grad_dtype = self.orig_dtype

    @property
    def unsharded_zero_grad_data(self) -> Tensor:
        return super().unsharded_zero_grad_data.to(self.orig_dtype)


def leave_inputs(root: Any) -> None:
    """Keep a root unit from copying its inputs to the device, for which it would wait."""
    state = root._get_fsdp_state()
    prepare = state._root_pre_forward

    def without_inputs(module: nn.Module, args: object, kwargs: object) -> tuple[object, object]:
        prepare(module, (None,), {})
        return args, kwargs

    state._root_pre_forward = without_inputs


@contextmanager
def hooks_moved(inner: nn.Module, outer: nn.Module) -> Iterator[None]:
    """Run the forward hooks that `inner` gets meanwhile around the call of `outer` instead.

    Nothing of FSDP2's then runs inside `outer`, where it would break a compiled graph.
    """
    tables = inner._forward_pre_hooks, inner._forward_hooks
    known = {key for table in tables for key in table}
    yield
    before, after = ([t.pop(key) for key in list(t) if key not in known] for t in tables)

    def on_inner(hook: Callable[..., Any], _: nn.Module, *arguments: Any) -> Any:
        return hook(inner, *arguments)

    for hook in before:
        outer.register_forward_pre_hook(partial(on_inner, hook), with_kwargs=True)
    for hook in after:
        outer.register_forward_hook(partial(on_inner, hook))


def copy_views(unit: nn.Module, inputs: object, output: object) -> object:
    """A forward hook that replaces each view among the differentiable outputs by a copy."""

    def is_view(x: object) -> bool:
        return isinstance(x, Tensor) and x.requires_grad and x._base is not None

    has_views = any(map(is_view, tree_leaves(output)))
    return tree_map_only(is_view, Tensor.clone, output) if has_views else None
