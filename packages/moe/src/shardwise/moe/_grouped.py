"""A linear layer for each group of consecutive rows, without padding."""

import torch
import torch.nn.functional as F
from torch import Tensor


def grouped_linear(x: Tensor, weight: Tensor, counts: list[int]) -> Tensor:
    """Apply `weight[e]` of `[experts, out, in]` to the next `counts[e]` rows of `[pairs, in]`."""
    # Experts without rows stay in the graph, and so get a gradient of zero.
    parts = zip(x.split(counts), weight.unbind(), strict=True)
    return torch.cat([F.linear(rows, matrix) for rows, matrix in parts])
