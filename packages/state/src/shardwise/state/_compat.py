"""What is private in torch, or differs between the versions that we support."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils._pytree import tree_leaves, tree_map_only

# 2.13 renames these two and warns about the old names; 2.11 has only the old ones.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def ignore_in_ddp(model: nn.Module, names: list[str]) -> None:
    """Add to the parameters and buffers that DDP will leave alone if it wraps `model`."""
    attribute = "_ddp_params_and_buffers_to_ignore"
    # In places, DDP spells the model's own parameters with a leading dot.
    dotted = [f".{name}" for name in names if "." not in name]
    # torch.compile's wrapper shows DDP this attribute too, but puts a prefix on the names.
    compiled = [f"_orig_mod.{name}" for name in names]
    setattr(model, attribute, [*getattr(model, attribute, ()), *names, *dotted, *compiled])


def copy_views(unit: nn.Module, inputs: object, output: object) -> object:
    """A forward hook that replaces each view among the differentiable outputs by a copy."""

    def is_view(x: object) -> bool:
        return isinstance(x, Tensor) and x.requires_grad and x._base is not None

    return (
        tree_map_only(is_view, Tensor.clone, output)
        if any(map(is_view, tree_leaves(output)))
        else None
    )


def reduce_unused_parameters(unit: Any) -> None:
    """Make an FSDP2 unit take a missing gradient for zeros."""
    if hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
        unit.set_reduce_scatter_unused_params(True, recurse=False)
    else:
        unit.register_forward_hook(_zero_gradients_before_backward, prepend=True)


def _zero_gradients_before_backward(unit: nn.Module, inputs: object, output: object) -> None:
    # This runs before FSDP2's own hook, so the unit's parameters are still the gathered ones.
    parameters = [parameter for parameter in _own(unit) if parameter.requires_grad]

    def fill(_: Tensor) -> None:
        for parameter in parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    outputs = [x for x in tree_leaves(output) if isinstance(x, Tensor) and x.requires_grad]
    if outputs:
        torch.autograd.graph.register_multi_grad_hook(outputs, fill, mode="any")


def _own(module: nn.Module) -> list[nn.Parameter]:
    others = (child for child in module.children() if not isinstance(child, FSDPModule))
    return [*module.parameters(recurse=False), *(p for child in others for p in _own(child))]
