"""All that this package asks of torch's private parts."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


def replicated_by_ddp(module: nn.Module) -> bool:
    """Whether a DDP whose forward is running takes parameters of `module` for replicas."""
    if (ddp := DistributedDataParallel._active_ddp_module) is None:
        return False
    own, named = set(module.parameters()), ddp.module.named_parameters()
    return any(x in own and name not in ddp.parameters_to_ignore for name, x in named)


def askable(x: Tensor) -> Tensor:
    """`x`, as an input that `wanted_gradients` can ask about: torch refuses that of a leaf."""
    return x.view_as(x)


def wanted_gradients(ctx: Any) -> list[bool]:
    """In an autograd function's backward, whether each tensor input's gradient will be used.

    Zero-bubble schedules run a node twice: for the gradients of its inputs, and later for those of
    its weights. `ctx.needs_input_grad` asks for all of them both times.
    """
    will_run = torch._C._will_engine_execute_node  # type: ignore[attr-defined, unused-ignore]
    return [node is not None and will_run(node) for node, _ in ctx.next_functions]
