"""Forward and backward of one MoE layer, on 2,048 tokens a rank."""

import torch
import torch.distributed as dist
from harness import LIMIT, OURS, bare_products, compare
from transformers import MixtralConfig
from transformers.distributed.expert_parallel import apply_expert_parallelism
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

from shardwise.moe import MoE
from shardwise.state import Grid, Layout, full_state_dict, initialize

TOKENS, D_MODEL = 2048, 256


def mixtral_block(weights, top_k, grid):
    experts, d_ff, _ = weights["experts.up"].shape
    config = MixtralConfig(
        hidden_size=D_MODEL,
        intermediate_size=d_ff,
        num_local_experts=experts,
        num_experts_per_tok=top_k,
        experts_implementation="grouped_mm",
    )
    block = MixtralSparseMoeBlock(config)
    block.load_state_dict(
        {
            "gate.weight": weights["router.weight"],
            "experts.gate_up_proj": torch.cat([weights["experts.gate"], weights["experts.up"]], 1),
            "experts.down_proj": weights["experts.down"],
        }
    )
    if grid.size("ep") > 1:
        plan = {
            "experts.gate_up_proj": "grouped_gemm",
            "experts.down_proj": "grouped_gemm",
            "experts": "ep_dispatch_experts",
        }
        apply_expert_parallelism(block, grid.mesh("ep"), grid.mesh("tp"), plan)
    return block


def measure(d_ff, experts, top_k, repeats=21):
    ranks = dist.get_world_size()
    grid = Grid(Layout(dp=ranks, ep=ranks))
    ours = MoE(D_MODEL, d_ff, experts, top_k, grid=grid)
    initialize(ours, seed=0)
    theirs = mixtral_block(full_state_dict(ours), top_k, grid)
    x, gradient = (
        torch.randn(1, TOKENS, D_MODEL, requires_grad=True),
        torch.randn(1, TOKENS, D_MODEL),
    )

    def step(layer, forward):
        layer.zero_grad()
        x.grad = None
        y = forward(x)
        y.backward(gradient)
        return {"output": y.detach(), "gradient": x.grad}

    sides = {
        OURS: lambda: step(ours, lambda x: ours(x)[0]),
        "transformers": lambda: step(theirs, theirs),
        LIMIT: bare_products([(TOKENS * top_k // experts, D_MODEL, d_ff, 3 * experts)]),
    }
    return compare(sides, repeats)
