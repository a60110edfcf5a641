"""A linear layer for each group of consecutive rows, without padding."""

from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise.state import autocast_dtype


def grouped_linear(x: Tensor, weight: Tensor, counts: list[int]) -> Tensor:
    """Apply `weight[e]` of `[experts, out, in]` to the next `counts[e]` rows of `[pairs, in]`."""
    dtype = autocast_dtype(x)
    aligned = all(size * dtype.itemsize % 16 == 0 for size in weight.shape[1:])
    if len(x) and aligned and has_grouped_kernel(x):
        ends = torch.tensor([*accumulate(counts)], dtype=torch.int32)
        ends = ends.to(x.device, non_blocking=True)
        # grouped_mm ignores autocast.
        weight = weight.to(autocast_dtype(weight))
        y: Tensor = F.grouped_mm(x.to(dtype).contiguous(), weight.mT, offs=ends)
        return y
    # Experts without rows stay in the graph, and so get a gradient of zero.
    parts = zip(x.split(counts), weight.unbind(), strict=True)
    return torch.cat([F.linear(rows, matrix) for rows, matrix in parts])


def has_grouped_kernel(x: Tensor) -> bool:
    """Whether one kernel runs all experts' products with `x`. The CPU's is only a loop."""
    on_gpu = x.is_cuda and autocast_dtype(x) == torch.bfloat16
    return on_gpu and torch.cuda.get_device_capability(x.device) >= (8, 0)
