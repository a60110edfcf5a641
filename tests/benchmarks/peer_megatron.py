"""Megatron Core's MoE layer and MLP, without Transformer Engine, and their patches for a CPU.

Which dispatcher is faster, and whether its compiled SwiGLU pays, depends on the machine and the
shape, so these are sides of their own. Compiling on a CPU takes a C++ compiler.
"""

import warnings

import torch
import torch.distributed as dist
import torch.nn.functional as F
from layer_sides import EXPERT_INPUTS, MLP_INPUTS, Layer, gate_and_up, my_share, stacked_experts

# It warns of each optional library that it lacks.
with warnings.catch_warnings(action="ignore"):
    from megatron.core import parallel_state
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
    from megatron.core.transformer import ModuleSpec, TransformerConfig
    from megatron.core.transformer.mlp import MLP, MLPSubmodules
    from megatron.core.transformer.moe import moe_utils
    from megatron.core.transformer.moe.experts import SequentialMLP
    from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
    from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher

LINEARS = MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)


def _start(setup, **sizes):
    warnings.filterwarnings("ignore", module="megatron")
    warnings.filterwarnings("ignore", message=".*(all_gather_into|reduce_scatter)_tensor")
    # The router reads this name, which is left undefined without Transformer Engine.
    moe_utils.te_general_gemm = getattr(moe_utils, "te_general_gemm", None)
    if setup.device == "cpu":
        torch.cuda.current_device = lambda: "cpu"
        MoEAlltoAllTokenDispatcher.cuda_dtoh_stream = "no stream"
        MoEAlltoAllTokenDispatcher._maybe_dtoh_and_synchronize = _splits_as_ints
    parallel_state.initialize_model_parallel(**sizes)


def _splits_as_ints(dispatcher, point, tokens_per_expert=None):
    """In place of copying the split sizes to the host on a CUDA stream."""
    if point == dispatcher.cuda_dtoh_point:
        for name in ("input_splits", "output_splits", "output_splits_tp"):
            if torch.is_tensor(splits := getattr(dispatcher, name)):
                setattr(dispatcher, name, splits.tolist())
    return tokens_per_expert


def _config(setup, d_model, d_ff, compiled, **fields):
    return TransformerConfig(
        num_layers=1,
        hidden_size=d_model,
        ffn_hidden_size=d_ff,
        num_attention_heads=2,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        bias_activation_fusion=compiled,
        use_cpu_initialization=True,
        params_dtype=setup.dtype,
        bf16=setup.dtype == torch.bfloat16,
        **fields,
    )


@torch.no_grad()
def _fill(mlp, gate, up, down):
    mlp.linear_fc1.weight.copy_(torch.cat([gate, up]))
    mlp.linear_fc2.weight.copy_(down)


def _tokens_first(module):
    """Megatron takes `[seq, batch, d_model]`, which for one row is a view."""
    return lambda x: module(x.view(x.shape[1], 1, -1))[0].view_as(x)


def moe_layers(setup, weights, top_k):
    _start(setup, expert_model_parallel_size=dist.get_world_size())
    return {
        "megatron-core, all-to-all": _moe(setup, weights, top_k, "alltoall", False),
        "megatron-core, all-to-all, compiled": _moe(setup, weights, top_k, "alltoall", True),
        "megatron-core, all-gather, compiled": _moe(setup, weights, top_k, "allgather", True),
    }


def _moe(setup, weights, top_k, dispatcher, compiled):
    experts, d_ff, d_model = weights["experts.up"].shape
    config = _config(
        setup,
        d_model,
        d_ff,
        compiled,
        num_moe_experts=experts,
        moe_ffn_hidden_size=d_ff,
        moe_router_topk=top_k,
        moe_router_load_balancing_type="none",
        moe_token_dispatcher_type=dispatcher,
        expert_model_parallel_size=dist.get_world_size(),
    )
    parts = MoESubmodules(experts=ModuleSpec(SequentialMLP, submodules=LINEARS))
    layer = MoELayer(config, parts, layer_number=1).to(setup.device)
    layer.router.weight.detach().copy_(weights["router.weight"])
    mine = (my_share(weights[name]) for name in (*EXPERT_INPUTS, "experts.down"))
    for expert, *matrices in zip(layer.experts.local_experts, *mine, strict=True):
        _fill(expert, *matrices)

    def rename(gradients):
        stacked = stacked_experts(gradients, "linear_fc1.weight", "linear_fc2.weight")
        return stacked | {"router.weight": gradients["router.weight"]}

    return Layer(layer, _tokens_first(layer), rename)


def mlp_layers(setup, weights):
    _start(setup, tensor_model_parallel_size=dist.get_world_size())
    return {
        "megatron-core": _mlp(setup, weights, False),
        "megatron-core, compiled": _mlp(setup, weights, True),
    }


def _mlp(setup, weights, compiled):
    d_ff, d_model = weights["up.weight"].shape
    ranks = dist.get_world_size()
    config = _config(setup, d_model, d_ff, compiled, tensor_model_parallel_size=ranks)
    mlp = MLP(config, LINEARS, ffn_hidden_size=d_ff).to(setup.device)
    inputs = (my_share(weights[name]) for name in MLP_INPUTS)
    _fill(mlp, *inputs, my_share(weights["down.weight"], 1))

    def rename(gradients):
        inputs = gate_and_up(gradients["linear_fc1.weight"], 0, MLP_INPUTS)
        return inputs | {"down.weight": gradients["linear_fc2.weight"]}

    return Layer(mlp, _tokens_first(mlp), rename)
