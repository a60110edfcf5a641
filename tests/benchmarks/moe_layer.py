"""Forward and backward of one dropless MoE layer of SwiGLU experts, on 1 rank and at ep=2.

Routers' gradients are not summed over the ranks, and no side takes a gradient of a balance loss.
"""

from typing import NamedTuple

import torch
import torch.distributed as dist
from harness import LIMIT, OURS, bare_products, compare, on_ranks, saved_bytes
from layer_sides import Layer

from shardwise.moe import MoE
from shardwise.state import Grid, Layout, full_state_dict, initialize


class Shape(NamedTuple):
    tokens: int  # on each rank
    d_model: int
    d_ff: int
    experts: int
    top_k: int


def measure_coarse(setup):
    cpu, cuda = Shape(2048, 256, 512, 8, 2), Shape(16_384, 2048, 4096, 8, 2)
    return tables(setup, setup.pick(cpu, cuda=cuda, smoke=Shape(64, 32, 64, 4, 2)))


def measure_fine(setup):
    cpu, cuda = Shape(2048, 256, 128, 64, 8), Shape(16_384, 2048, 1024, 64, 8)
    return tables(setup, setup.pick(cpu, cuda=cuda, smoke=Shape(64, 32, 16, 8, 4)))


def tables(setup, shape):
    for ranks in (1, 2):
        yield on_ranks(table, ranks, setup, shape)


def decided_tokens(router_weight, shape):
    """Random tokens, without those so near a tie that rounding would choose their experts."""
    drawn = torch.randn(2 * shape.tokens, shape.d_model).to(router_weight)
    best = (drawn.float() @ router_weight.float().T).topk(shape.top_k + 1).values
    clearest = (best[:, -2] - best[:, -1]).topk(shape.tokens).indices
    return drawn[clearest.sort().values][None]


def table(setup, shape):
    # Only the ranks need the peers, which take long to import.
    import peer_deepspeed
    import peer_megatron
    import peer_transformers

    tokens, d_model, d_ff, experts, top_k = shape
    ranks = dist.get_world_size()
    grid = Grid(Layout(dp=ranks, ep=ranks), device=setup.device)
    ours = MoE(d_model, d_ff, experts, top_k, grid=grid, dtype=setup.dtype, device=grid.device)
    initialize(ours, seed=0)
    weights = full_state_dict(ours)
    x = decided_tokens(weights["router.weight"], shape)
    gradient = torch.randn_like(x)
    layers = {
        OURS: Layer(ours, lambda x: ours(x)[0]),
        **peer_transformers.moe_layers(weights, top_k, grid),
        **peer_megatron.moe_layers(setup, weights, top_k),
        **peer_deepspeed.moe_layers(setup, weights, top_k),
    }
    sides = {name: layer.side(setup, x, gradient) for name, layer in layers.items()}
    # Gate and up as one product, on an even load.
    rows, mine = ranks * tokens * top_k // experts, experts // ranks
    products = [(rows, d_model, 2 * d_ff, mine), (rows, d_ff, d_model, mine)]
    sides[LIMIT] = bare_products(setup, products)

    place = f"ep={ranks}" if ranks > 1 else "1 rank"
    title = f"{place}, {tokens:,} tokens a rank, d {d_model}, d_ff {d_ff}, top-{top_k} of {experts}"
    result = compare(title, sides, setup, repeats=15)
    result.figures["saved MiB"] = {
        name: saved(setup, layer, x) / 2**20 for name, layer in layers.items()
    }
    return result


def saved(setup, layer, x):
    with setup.autocast():
        return saved_bytes(lambda: layer.forward(x.detach().requires_grad_()), layer.module)
