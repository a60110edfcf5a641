"""`F.rms_norm` with half the passes and half the memory, as torch fuses none on the CPU."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * weight`, over the last dimension."""
    if x.is_cpu and x.shape[-1:] == weight.shape and not torch.compiler.is_compiling():
        return _normalize(x, eps)[0] * weight
    return F.rms_norm(x, weight.shape, weight, eps)


class _Normalize(torch.autograd.Function):
    """`y = x * r`, and `r`. The gradient is `r * (d_y - y * mean(d_y * y))`, which needs no `x`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        r = (norm.square() / x.shape[-1] + eps).rsqrt()
        return x * r, r

    @staticmethod
    def setup_context(ctx: Any, inputs: object, output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*output)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor, d_r: Tensor) -> tuple[Tensor, None]:
        y, r = ctx.saved_tensors
        # d_r is zero, except in a second derivative.
        along = ((d_y * y).sum(-1, keepdim=True) + d_r * r) / y.shape[-1]
        return torch.addcmul(d_y, y, along, value=-1).mul_(r), None


_normalize: Callable[[Tensor, float], tuple[Tensor, Tensor]] = _Normalize.apply
