"""Where ranks and parameters sit, and what follows from it."""

from shardwise.state import autograd, collectives, costs, step
from shardwise.state._compute.activations import (
    Activation,
    ClampedSwiGLU,
    gate_with,
    resolve_activation,
)
from shardwise.state._compute.functions import first_order
from shardwise.state._compute.overlap import Overlap
from shardwise.state._compute.precision import at_least_float32, autocast_dtype
from shardwise.state._exact.fingerprint import fingerprint
from shardwise.state._exact.fixed_point import exact_sum
from shardwise.state._exact.setup import make_exact
from shardwise.state._loss.declaration import Term
from shardwise.state._parameters.declarations import (
    add_parameter,
    mark_expert,
    mark_replicated,
    mark_shared,
    shard_parameter,
)
from shardwise.state._parameters.initialize import assign_sites, initialize
from shardwise.state._parameters.low_rank import Factors, LowRank, low_rank
from shardwise.state._parameters.model import (
    grid_of,
    named_modules,
    named_parameters,
    undeclared_parameters,
)
from shardwise.state._parameters.param_groups import param_groups
from shardwise.state._parameters.replicas import ReplicaError, check_replicas
from shardwise.state._parameters.shards import full_tensor, local_ranges, local_tensor, shard_ranges
from shardwise.state._parameters.state_dict import full_state_dict, load_full_state_dict
from shardwise.state._random.draws import (
    fold_key,
    keyed_mask,
    keyed_normal,
    keyed_uniform,
    shared_seed,
    token_keys,
)
from shardwise.state._random.keyed import Keyed
from shardwise.state._random.rules import Constant, InitRule, Normal, TruncatedNormal, Uniform
from shardwise.state._step.gradients import sync_gradients
from shardwise.state._step.norm import clip_grad_norm_
from shardwise.state._topology.grid import Grid
from shardwise.state._topology.layout import Layout, Stage
from shardwise.state._topology.together import gather_results, together
from shardwise.state._wrappers.ddp import exclude_from_ddp
from shardwise.state._wrappers.fsdp import fully_shard, shard_experts

__all__ = [
    "Activation",
    "ClampedSwiGLU",
    "Constant",
    "Factors",
    "Grid",
    "InitRule",
    "Keyed",
    "Layout",
    "LowRank",
    "Normal",
    "Overlap",
    "ReplicaError",
    "Stage",
    "Term",
    "TruncatedNormal",
    "Uniform",
    "add_parameter",
    "assign_sites",
    "at_least_float32",
    "autocast_dtype",
    "autograd",
    "check_replicas",
    "clip_grad_norm_",
    "collectives",
    "costs",
    "exact_sum",
    "exclude_from_ddp",
    "fingerprint",
    "first_order",
    "fold_key",
    "full_state_dict",
    "full_tensor",
    "fully_shard",
    "gate_with",
    "gather_results",
    "grid_of",
    "initialize",
    "keyed_mask",
    "keyed_normal",
    "keyed_uniform",
    "load_full_state_dict",
    "local_ranges",
    "local_tensor",
    "low_rank",
    "make_exact",
    "mark_expert",
    "mark_replicated",
    "mark_shared",
    "named_modules",
    "named_parameters",
    "param_groups",
    "resolve_activation",
    "shard_experts",
    "shard_parameter",
    "shard_ranges",
    "shared_seed",
    "step",
    "sync_gradients",
    "together",
    "token_keys",
    "undeclared_parameters",
]

__version__ = "0.2.0"
