"""`F.rms_norm` with half the passes and half the memory, as torch fuses none on the CPU."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * weight`, over the last dimension."""
    if x.is_cpu and x.shape[-1:] == weight.shape and not torch.compiler.is_compiling():
        return _normalize(x, eps) * weight
    return F.rms_norm(x, weight.shape, weight, eps)


class _Normalize(torch.autograd.Function):
    """With `y = x * r`, the gradient is `r * (g - y * mean(g * y))`, which needs no `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> Tensor:
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        r = norm.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(y := x * r, r)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None]:
        y, r = ctx.saved_tensors
        product = g * y
        return torch.addcmul(g, y, product.mean(-1, True), value=-1, out=product).mul_(r), None


_normalize: Callable[[Tensor, float], Tensor] = _Normalize.apply
