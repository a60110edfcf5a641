"""transformers' Mixtral layer, which needs no patch to run on a CPU."""

import torch
from layer_sides import EXPERT_INPUTS, Layer, gate_and_up
from transformers import MixtralConfig
from transformers.distributed.expert_parallel import apply_expert_parallelism
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock


def mixtral_block(weights, top_k):
    experts, d_ff, d_model = weights["experts.up"].shape
    config = MixtralConfig(
        hidden_size=d_model,
        intermediate_size=d_ff,
        num_local_experts=experts,
        num_experts_per_tok=top_k,
        num_hidden_layers=1,
        experts_implementation="grouped_mm",
    )
    block = MixtralSparseMoeBlock(config).to(weights["experts.up"])
    block.load_state_dict(
        {
            "gate.weight": weights["router.weight"],
            "experts.gate_up_proj": torch.cat([weights[name] for name in EXPERT_INPUTS], 1),
            "experts.down_proj": weights["experts.down"],
        }
    )
    return block, config


def moe_layers(weights, top_k, grid):
    block, _ = mixtral_block(weights, top_k)
    if grid.size("ep") > 1:
        plan = {
            "experts.gate_up_proj": "grouped_gemm",
            "experts.down_proj": "grouped_gemm",
            "experts": "ep_dispatch_experts",
        }
        apply_expert_parallelism(block, grid.mesh("ep"), grid.mesh("tp"), plan)

    def rename(gradients):
        return {
            "router.weight": gradients["gate.weight"],
            **gate_and_up(gradients["experts.gate_up_proj"], 1, EXPERT_INPUTS),
            "experts.down": gradients["experts.down_proj"],
        }

    return {"transformers": Layer(block, block, rename)}
