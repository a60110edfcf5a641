"""Trading time for the memory of saved activations."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardwise.layers import Attention
from shardwise.state import local_tensor

Recompute = Literal["block", "attention"] | None


def economize(block: nn.Module, recompute: Recompute, offload: bool) -> nn.Module:
    """Change how `block` saves for backward, and nothing else about it.

    It replaces `forward` on the instance, and not by a wrapper, so that names stay as they are and
    FSDP's hooks stay outside the recomputation.
    """
    if recompute not in ("block", "attention", None):
        raise ValueError(f"recompute={recompute!r} must be 'block', 'attention' or None.")
    if recompute == "attention":
        layers = [module for module in block.modules() if isinstance(module, Attention)]
        if not layers:
            raise ValueError(f"A {type(block).__name__} has no Attention to recompute.")
        for layer in layers:
            layer.forward = _Forward(layer, recompute=True, offload=False)  # type: ignore[method-assign]
    if recompute == "block" or offload:
        block.forward = _Forward(block, recompute == "block", offload)
    return block


class _Forward:
    def __init__(self, module: nn.Module, recompute: bool, offload: bool) -> None:
        self.module, self.recompute, self.offload = module, recompute, offload
        self.forward = module.forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward: Callable[..., Any] = partial(self.forward, **kwargs)
        # A second run would add the same tokens to the cache again.
        if self.recompute and torch.is_grad_enabled() and kwargs.get("cache") is None:
            forward = partial(checkpoint, forward, use_reentrant=False)
        hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack)
        with hooks if self.offload else nullcontext():
            return forward(*args)

    def _pack(self, x: Tensor) -> tuple[Tensor, torch.device]:
        # Backward saves weights too, and those stay on the device in any case.
        with torch.no_grad():
            weights = {_memory_of(local_tensor(p)) for p in self.module.parameters()}
        return x.detach() if _memory_of(x) in weights else to_host(x.detach()), x.device


def _memory_of(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def to_host(x: Tensor) -> Tensor:
    if x.is_cpu:
        return x
    return torch.empty_like(x, device="cpu", pin_memory=True).copy_(x, non_blocking=True)


def _unpack(saved: tuple[Tensor, torch.device]) -> Tensor:
    x, device = saved
    return x.to(device, non_blocking=True)
