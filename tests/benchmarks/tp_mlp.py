"""Forward and backward of a SwiGLU MLP at tp=2."""

import torch
from harness import LIMIT, OURS, bare_products, compare, on_ranks
from layer_sides import Layer, SwiGLU
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from shardwise.layers import MLP
from shardwise.state import Grid, Layout, full_state_dict, initialize

RANKS = 2


def measure(setup):
    yield on_ranks(table, RANKS, setup)


def parallelized(weights, grid):
    plan = {"gate_up": ColwiseParallel(), "down": RowwiseParallel()}
    return parallelize_module(SwiGLU.for_all_ranks(weights), grid.mesh("tp"), plan).as_layer()


def table(setup):
    # Only the ranks need the peers, which take long to import.
    import peer_deepspeed
    import peer_megatron

    sizes = setup.pick((2048, 256, 512), cuda=(16_384, 4096, 14_336), smoke=(64, 32, 64))
    tokens, d_model, d_ff = sizes
    grid = Grid(Layout(tp=RANKS), device=setup.device)
    ours = MLP(d_model, d_ff, grid=grid, dtype=setup.dtype, device=grid.device)
    initialize(ours, seed=0)
    weights = full_state_dict(ours)
    same_on_all_ranks = torch.Generator().manual_seed(0)
    drawn = torch.randn(2, 1, tokens, d_model, generator=same_on_all_ranks)
    x, gradient = drawn.to(grid.device, setup.dtype)
    layers = {
        OURS: Layer(ours, ours),
        f"{OURS}, compiled": Layer(ours, torch.compile(ours)),
        **peer_megatron.mlp_layers(setup, weights),
        **peer_deepspeed.mlp_layers(setup, weights),
        "parallelize_module": parallelized(weights, grid),
    }
    sides = {name: layer.side(setup, x, gradient) for name, layer in layers.items()}
    mine = d_ff // RANKS
    sides[LIMIT] = bare_products(
        setup, [(tokens, d_model, 2 * mine, 1), (tokens, mine, d_model, 1)]
    )
    title = f"tp={RANKS}, {tokens:,} tokens, d {d_model}, d_ff {d_ff}"
    return compare(title, sides, setup, repeats=51)
