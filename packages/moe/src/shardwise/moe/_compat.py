"""All that this package asks of torch's private parts."""

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn.modules import module as modules
from torch.nn.parallel import DistributedDataParallel


def replicated_by_ddp(module: nn.Module) -> bool:
    """Whether a DDP whose forward is running takes parameters of `module` for replicas."""
    if (ddp := DistributedDataParallel._active_ddp_module) is None:
        return False
    own, named = set(module.parameters()), ddp.module.named_parameters()
    return any(x in own and name not in ddp.parameters_to_ignore for name, x in named)


def has_hooks(module: nn.Module) -> bool:
    """Whether a call of `module` does more than its class's `forward`."""
    return bool(
        "forward" in module.__dict__
        or module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or modules._global_forward_pre_hooks
        or modules._global_forward_hooks
        or modules._global_backward_pre_hooks
        or modules._global_backward_hooks
    )


def assert_on_device(condition: Tensor, message: str) -> None:
    """Raise `ValueError` unless `condition` holds. A GPU asserts it later, and nobody waits."""
    try:
        torch._assert_async(condition, message)
    except RuntimeError:
        if condition:
            raise
        raise ValueError(message) from None


def start_traced_all_to_all(
    x: Tensor, group: ProcessGroup, send: list[int], receive: list[int]
) -> Tensor:
    """The compiler can't trace `async_op=True`, but it can these two halves of a collective."""
    y: Tensor = torch.ops._c10d_functional.all_to_all_single(x, receive, send, group.group_name)
    return y


def finish_traced(x: Tensor) -> Tensor:
    """The result of `start_traced_all_to_all`, once it has arrived."""
    y: Tensor = torch.ops._c10d_functional.wait_tensor(x)
    return y
