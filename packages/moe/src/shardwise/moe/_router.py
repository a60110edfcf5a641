"""Choosing experts for tokens."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwise.state import Grid, InitRule, Uniform, add_parameter, at_least_float32


@dataclass(frozen=True)
class Route:
    """What a router decides for `[..., d_model]` tokens, in at least float32."""

    choices: Tensor  # [..., top_k], the best expert first
    weights: Tensor  # [..., top_k], the factor on each chosen expert's output
    probabilities: Tensor  # [..., experts], scores that sum to one
    logits: Tensor  # [..., experts]


class Router(nn.Module):
    """Sends each token to the `top_k` experts with the highest softmax scores, renormalised."""

    weight: nn.Parameter

    def __init__(
        self,
        d_model: int,
        num_experts: int,
        top_k: int = 2,
        *,
        init: InitRule = Uniform(),
        grid: Grid | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        if not 1 <= top_k <= num_experts:
            raise ValueError(f"top_k={top_k} must be between 1 and num_experts={num_experts}.")
        self.top_k = top_k
        shape, grid = (num_experts, d_model), grid or Grid.alone()
        add_parameter(
            self,
            "weight",
            shape,
            init,
            grid,
            partial=True,
            precise=True,
            dtype=dtype,
            device=device,
        )

    def forward(self, x: Tensor) -> Route:
        x = at_least_float32(x)
        with torch.autocast(x.device.type, enabled=False):
            logits = F.linear(x, self.weight.to(x.dtype))
        probabilities = logits.softmax(-1)
        weights, choices = probabilities.topk(self.top_k)
        if self.top_k > 1:
            weights = weights / weights.sum(-1, keepdim=True)
        return Route(choices, weights, probabilities, logits)
