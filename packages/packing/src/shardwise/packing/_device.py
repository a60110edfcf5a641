"""Copies to a device that the host does not wait for."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor


def to_device(x: Tensor, device: torch.device | str) -> Tensor:
    """`x.to(device)`, but from the host it is queued behind the device's work, not waited for."""
    device = torch.device(device)
    if not x.is_cpu or device.type in ("cpu", "meta") or x.requires_grad:
        return x.to(device)
    return (_opaque_copy if torch.compiler.is_compiling() else _copy)(x, device)


def _copy(x: Tensor, device: torch.device) -> Tensor:
    # From memory that is not pinned, CUDA may wait even if it is told not to.
    staged = x.contiguous().pin_memory() if device.type == "cuda" else x.contiguous()
    return staged.to(device, non_blocking=True)


_opaque_copy = torch.library.custom_op("shardwise::to_device", _copy, mutates_args=())
_opaque_copy.register_fake(lambda x, device: x.new_empty(x.shape, device=device))


def send(values: ArrayLike, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    return to_device(torch.as_tensor(values, dtype=dtype, device="cpu"), device)
