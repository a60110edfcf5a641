"""Replace the MoE blocks of a transformers Mixtral by ours, with two experts on each rank.

Run it with `torchrun --standalone --nproc-per-node 2 docs/examples/mixtral_experts.py`.

The loss has no balance term, because transformers' differs from ours on purpose.
"""

from copy import deepcopy
from unittest.mock import patch

import torch
from torch import nn
from transformers import MixtralConfig, MixtralForCausalLM

from shardwise import moe, state


def our_names(tensors):
    """Mixtral's weights, or gradients, of one block as `MoE` names and shapes them."""
    gate, up = tensors["experts.gate_up_proj"].chunk(2, dim=1)
    return {
        "router.weight": tensors["gate.weight"],
        "experts.gate": gate,
        "experts.up": up,
        "experts.down": tensors["experts.down_proj"],
    }


class ParallelBlock(nn.Module):
    def __init__(self, block, grid):
        super().__init__()
        experts, d_model, d_ff = block.experts.down_proj.shape
        dtype = block.gate.weight.dtype
        self.moe = moe.MoE(d_model, d_ff, experts, block.top_k, grid=grid, dtype=dtype)
        state.load_full_state_dict(self.moe, our_names(block.state_dict()))

    def forward(self, x):
        y, self.routing = self.moe(x)  # routing.balance is there to add to the loss
        return y


def backward(model, rows):
    # transformers rounds its router and its loss to float32, also in a float64 model. That moves
    # gradients by 1e-8 and more, so this check turns it off. Training has no need to.
    with patch.object(torch.Tensor, "float", torch.Tensor.double):
        loss = model(rows, labels=rows).loss
    loss.backward()
    return loss.detach()


def gradients(module):
    return {name: state.full_tensor(p.grad) for name, p in module.named_parameters()}


torch.manual_seed(0)
config = MixtralConfig(
    vocab_size=256,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_local_experts=4,
    initializer_range=0.2,
    experts_implementation="eager",  # the default has no float64
)
mixtral = MixtralForCausalLM(config).double()
batch = torch.randint(256, (4, 12))

grid = state.Grid(state.Layout(dp=2, ep=2), device="cpu")
model = deepcopy(mixtral)
for layer in model.model.layers:
    layer.mlp = ParallelBlock(layer.mlp, grid)
loss = backward(model, batch.tensor_split(grid.data_size)[grid.data_rank])
state.sync_gradients(model, grid, reduce="mean")

# The check: the whole batch through the Mixtral with its own blocks.
loss = state.collectives.reduce(loss, grid.group("data")) / grid.data_size
found = {"loss": loss} | gradients(model)
expected = {"loss": backward(mixtral, batch)} | gradients(mixtral)
for index, layer in enumerate(mixtral.model.layers):
    prefix = f"model.layers.{index}.mlp."
    block = {name: expected.pop(prefix + name) for name, _ in layer.mlp.named_parameters()}
    expected |= {f"{prefix}moe.{name}": value for name, value in our_names(block).items()}

torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)
difference = max((found[name] - expected[name]).abs().max() for name in expected)
print(f"loss: {found['loss']:.6f}, difference from one process: {difference:.1e}")
