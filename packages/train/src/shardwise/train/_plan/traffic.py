"""The bytes that one rank sends in a step, if every collective is a ring."""

from shardwise.state import Layout
from shardwise.train._plan.memory import local_heads
from shardwise.train._plan.stages import Share, chunks_of
from shardwise.train._plan.weights import Part, Size, kind_of, shards
from shardwise.train._plan.workload import Workload


def traffic_of(
    work: Workload, layout: Layout, sizes: dict[Part, Size], share: Share
) -> dict[str, float]:
    """Bytes by the axis that they cross: tp, cp, ep, fsdp, dp and pp."""
    config, parts = work.config, share.parts
    micro_batches, tokens = work.micro_batches(layout), work.tokens(layout)
    depths = config.mtp_depth * parts["last"]
    blocks = share.layers + depths
    mixtures = parts["moe"] + depths * (kind_of(config, config.num_layers) == "moe")
    # Forward, backward, and forward again where it is recomputed.
    attention_passes, mlp_passes = 2 + bool(work.recompute), 2 + (work.recompute == "block")

    inputs = tokens * config.d_model
    sums = work.computed * (blocks * (attention_passes + mlp_passes) + 3 * depths)
    sums += work.stored * (parts["first"] + parts["last"]) * (1 + config.mtp_depth)
    keys_and_values = 2 * tokens * local_heads(work, layout)[1] * work.computed
    # A token goes once to each rank that has any of its experts.
    reached = min(config.top_k, layout.ep) * layout.etp * _others(layout.ep * layout.etp)
    edges = 2 * chunks_of(work.schedule, layout.pp) - parts["first"] - parts["last"]
    each = {
        "tp": 2 * _others(layout.tp) * inputs * sums,
        "cp": (layout.cp - 1) * keys_and_values * blocks * attention_passes,
        "ep": 2 * reached * inputs / layout.tp * work.computed * mixtures * mlp_passes,
        "pp": edges * work.stream(layout) * (1 + config.mtp_depth) * work.stored,
    }
    sent = {axis: micro_batches * amount for axis, amount in each.items()} | {"fsdp": 0, "dp": 0}

    dense, experts = shards(layout)
    dense_copies = layout.stage_size // (layout.tp * dense)
    expert_copies = layout.stage_size // (layout.ep * layout.etp * experts)
    # A pipeline gathers and reduces once a step. Without one, FSDP does so for each micro-batch.
    rounds = micro_batches if layout.pp == 1 and dense > 1 else 1
    for part, count in parts.items():
        size, scale = sizes[part], count * rounds * work.stored
        passes = 2 + (layout.pp == 1 and part in ("dense", "moe"))
        gathered = (dense - 1) * size.dense_shard + (experts - 1) * size.experts_shard
        sent["fsdp"] += scale * passes * gathered
        sent["dp"] += 2 * scale * _others(dense_copies) * size.dense_shard
        sent["dp"] += 2 * scale * _others(expert_copies) * size.experts_shard
    if parts["first"] != parts["last"]:
        sent["pp"] += sizes["tied"].dense_shard * work.stored
    return sent


def _others(ranks: int) -> float:
    return 1 - 1 / ranks
