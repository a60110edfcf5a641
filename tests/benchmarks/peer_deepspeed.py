"""DeepSpeed's two MoE layers and its tensor-parallel linears, and their patches for a CPU.

It chooses its accelerator on import, so it is imported only once the device is known.
"""

import logging
import os

import torch.distributed as dist
from layer_sides import EXPERT_INPUTS, Layer, SwiGLU, my_share, stacked_experts
from peer_transformers import mixtral_block
from torch import nn


def _start(setup):
    os.environ["DS_ACCELERATOR"] = setup.device
    # It takes a rank's GPU from here.
    os.environ["LOCAL_RANK"] = str(dist.get_rank())
    import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    # Otherwise it compiles a shared-memory all-reduce for minutes.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)


def moe_layers(setup, weights, top_k):
    _start(setup)
    # AutoEP makes the process groups without printing.
    return {"DeepSpeed, AutoEP": _auto_ep(weights, top_k), "DeepSpeed, MoE": _moe(weights, top_k)}


def _moe(weights, top_k):
    """The classic layer, which pads every expert to the load of the fullest."""
    from deepspeed.moe.layer import MoE

    count, _, d_model = weights["experts.up"].shape
    mine = (my_share(weights[name]) for name in (*EXPERT_INPUTS, "experts.down"))
    experts = [SwiGLU(*matrices) for matrices in zip(*mine, strict=True)]
    layer = MoE(
        d_model,
        experts[0],
        count,
        ep_size=dist.get_world_size(),
        k=top_k,
        drop_tokens=False,
        use_rts=False,
        top2_2nd_expert_sampling=False,
    ).to(weights["experts.up"])
    layer.set_deepspeed_parallelism()
    layer.deepspeed_moe.experts.deepspeed_experts = nn.ModuleList(experts)
    layer.deepspeed_moe.gate.wg.weight.detach().copy_(weights["router.weight"])

    def rename(gradients):
        stacked = stacked_experts(gradients, "gate_up.weight", "down.weight")
        return stacked | {"router.weight": gradients["deepspeed_moe.gate.wg.weight"]}

    return Layer(layer, lambda x: layer(x)[0], rename)


def _auto_ep(weights, top_k):
    """The layer, with grouped products, that it puts in place of a transformers model's."""
    from deepspeed.module_inject.auto_ep import AutoEP
    from deepspeed.module_inject.auto_ep_config import parse_autoep_config

    block, config = mixtral_block(weights, top_k)
    layers = nn.ModuleList([nn.ModuleDict({"mlp": block})])
    model = nn.ModuleDict({"model": nn.ModuleDict({"layers": layers})})
    model.config, ranks = config, dist.get_world_size()
    options = {"enabled": True, "autoep_size": ranks, "preset_model": "mixtral"}
    converter = AutoEP(model, parse_autoep_config(options))
    (found,) = converter.ep_parser()
    converter.replace_moe_layer(found, ranks, dist.get_rank())
    layer = layers[0]["mlp"].to(weights["experts.up"])
    layer.set_deepspeed_parallelism()
    names = {
        "router.gate.weight": "router.weight",
        "experts.w1": "experts.gate",
        "experts.w3": "experts.up",
        "experts.w2": "experts.down",
    }
    return Layer(layer, layer, lambda found: {names[name]: found[name] for name in names})


def mlp_layers(setup, weights):
    _start(setup)
    from deepspeed.module_inject import layers

    layers.set_autotp_mode(training=True)
    # The all-reduce of the input's gradient then runs beside the product for the weight's.
    layers.TensorParallel_Layer.tp_overlap_comm = True
    mlp = SwiGLU.for_all_ranks(weights)
    mlp.gate_up = layers.LinearLayer(mlp.gate_up, dist.group.WORLD)
    mlp.down = layers.LinearAllreduce(mlp.down, dist.group.WORLD)
    return {"DeepSpeed": mlp.as_layer()}
