"""One layer's forward and backward, in terms that let any library's layer be compared with ours.

A peer's layer is built from our whole weights. On a GPU every side holds them in bfloat16, since
autocast doesn't reach the peers' grouped products.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import take_gradients
from torch import nn

from shardwise.state import local_tensor


@dataclass
class Layer:
    """`forward` keeps the shape `[1, tokens, d_model]`. `rename` puts this rank's gradients, by
    the names of `module`, into the names and shapes of ours."""

    module: nn.Module
    forward: Callable
    rename: Callable = dict

    def side(self, setup, x, gradient):
        def call():
            leaf = x.detach().requires_grad_()
            with setup.autocast():
                y = _arrived(self.forward(leaf))
            y.backward(gradient)
            result = {"output": y.detach(), "input's gradient": _arrived(leaf.grad)}
            gradients = take_gradients(self.module)
            return lambda: result | self.rename({n: local_tensor(g) for n, g in gradients.items()})

        return call


def _arrived(tensor):
    """torch's functional collectives return before their result has come."""
    if hasattr(tensor, "trigger_wait"):
        tensor.trigger_wait()
    return tensor


def my_share(tensor, dim=0):
    return tensor.chunk(dist.get_world_size(), dim)[dist.get_rank()]


def gate_and_up(fused, dim, names):
    return dict(zip(names, fused.chunk(2, dim), strict=True))


MLP_INPUTS, EXPERT_INPUTS = ("gate.weight", "up.weight"), ("experts.gate", "experts.up")


class SwiGLU(nn.Module):
    """A plain MLP for peers to split. One product for gate and up spares them an all-reduce."""

    def __init__(self, gate, up, down, ranks=1):
        super().__init__()
        # Cut by rows, this gives each rank its part of the gate and then its part of up.
        pairs = zip(gate.chunk(ranks), up.chunk(ranks), strict=True)
        self.gate_up = _linear(torch.cat([part for pair in pairs for part in pair]))
        self.down = _linear(down.clone())

    @classmethod
    def for_all_ranks(cls, weights):
        gate, up, down = (weights[f"{name}.weight"] for name in ("gate", "up", "down"))
        return cls(gate, up, down, dist.get_world_size())

    def forward(self, x):
        gate, up = self.gate_up(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)

    def as_layer(self):
        def rename(gradients):
            inputs = gate_and_up(gradients["gate_up.weight"], 0, MLP_INPUTS)
            return inputs | {"down.weight": gradients["down.weight"]}

        return Layer(self, self, rename)


def _linear(weight):
    linear = nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    linear.weight = nn.Parameter(weight)
    return linear


def stacked_experts(gradients, gate_up, down):
    """Our experts' gradients from those of a module for each, whose names end as given."""

    def stack(ending):
        return torch.stack([value for name, value in gradients.items() if name.endswith(ending)])

    return gate_and_up(stack(gate_up), 1, EXPERT_INPUTS) | {"experts.down": stack(down)}
