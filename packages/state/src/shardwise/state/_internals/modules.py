"""What torch has no public way to ask or tell a module."""

from torch import Tensor, nn
from torch.nn.modules import module as every_module

# The names under which torch.compile and checkpoint_wrapper hold the module that they wrap.
WRAPPED = {"_orig_mod", "_checkpoint_wrapped_module"}


def has_hooks(module: nn.Module) -> bool:
    """Whether a call of `module` does more than its class's `forward`, so can't be fused away."""
    return bool(
        "forward" in module.__dict__
        or module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_backward_pre_hooks
        or every_module._global_backward_hooks
    )


def saved_buffers(module: nn.Module) -> list[tuple[str, Tensor]]:
    """Those of its own buffers that its state dict has."""
    unsaved = module._non_persistent_buffers_set
    return [(name, x) for name, x in module.named_buffers(recurse=False) if name not in unsaved]


def ignore_in_ddp(model: nn.Module, names: list[str]) -> None:
    """Add to the parameters and buffers that DDP will leave alone if it wraps `model`."""
    attribute = "_ddp_params_and_buffers_to_ignore"
    # In places, DDP spells the model's own parameters with a leading dot.
    dotted = [f".{name}" for name in names if "." not in name]
    # torch.compile's wrapper shows DDP this attribute too, but puts a prefix on the names.
    compiled = [f"_orig_mod.{name}" for name in names]
    setattr(model, attribute, [*getattr(model, attribute, ()), *names, *dotted, *compiled])
