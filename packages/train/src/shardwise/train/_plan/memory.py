"""The bytes that one rank holds."""

import math
from dataclasses import dataclass

from shardwise.state import Layout, resolve_activation
from shardwise.train._plan.stages import Share, edges_of, in_flight
from shardwise.train._plan.weights import Part, Size, kind_of, shards
from shardwise.train._plan.workload import Workload

_CHUNK_LOGITS = 2**28  # how many the fused loss holds at a time on a GPU
_SCORE_ROWS = 64  # the queries in a block of explicit attention weights
_COMFORT = 2 / 3  # of memory: the estimate leaves out temporaries and fragmentation
_STEP_COUNTER = 4  # fused AdamW keeps a float32 for each tensor


@dataclass(frozen=True)
class Memory:
    """Bytes on a rank.

    Attributes:
        activations: what autograd saves for backward, at its peak.
        buffers: FSDP's full weights and gradients, the casts of other weights, the pipeline's
            receiving buffers, a chunk of logits, and the block that is being recomputed.
    """

    parameters: int
    gradients: int
    optimizer: int
    activations: int
    buffers: int

    @property
    def total(self) -> int:
        return self.parameters + self.gradients + self.optimizer + self.activations + self.buffers


def keeps_gathered(
    work: Workload, layout: Layout, sizes: dict[Part, Size], share: Share, memory: float
) -> bool:
    """Whether FSDP keeps all weights gathered for a step: in a pipeline, or with room to spare."""
    return layout.pp > 1 or memory_of(work, layout, sizes, share, True).total <= _COMFORT * memory


def memory_of(
    work: Workload, layout: Layout, sizes: dict[Part, Size], share: Share, kept: bool
) -> Memory:
    """What the rank with `share` holds at the peak of a step, if weights are `kept` gathered."""
    held = [(sizes[part], count) for part, count in share.parts.items()]
    parameters = work.stored * sum(n * (size.dense_shard + size.experts_shard) for size, n in held)
    optimizer = 2 * parameters + _STEP_COUNTER * sum(n * size.tensors for size, n in held)
    saved = sum(n * _saved(work, layout, part) for part, n in share.parts.items())
    waiting = in_flight(work.schedule, layout.pp, work.micro_batches(layout), share.rank)
    buffers = _buffers(work, layout, sizes, share, kept)
    freed = share.parts["last"] * _saved(work, layout, "last")  # before backward gets there
    activations = saved * waiting + max(_scores(work, layout) - freed, 0)
    return Memory(parameters, parameters, optimizer, round(activations), round(buffers))


def local_heads(work: Workload, layout: Layout) -> tuple[int, int]:
    """The features of a token's queries on the fullest tp rank, and of its keys."""
    config = work.config
    heads = math.ceil(config.num_heads / layout.tp)
    group = config.num_heads // (config.num_kv_heads or config.num_heads)
    return heads * config.head_width, math.ceil(heads / group) * config.head_width


def _saved(work: Workload, layout: Layout, part: Part) -> float:
    """What a part saves for one micro-batch."""
    config, stream = work.config, work.stream(layout)
    if part == "tied":
        return 0
    if part == "first":
        return stream * (config.dropout_of("embedding") > 0)
    if part == "last":
        # The fused loss takes its gradients in forward, and keeps them.
        inputs = work.tokens(layout) * config.d_model
        head = inputs * (1 + config.mtp_depth) + config.d_model * config.vocab_size / layout.tp
        depth = _saved(work, layout, kind_of(config, config.num_layers))
        depth += 3 * stream * work.stored + 2 * inputs * work.computed
        return (stream + head) * work.stored + config.mtp_depth * depth
    if work.recompute == "block":
        return stream * work.computed
    attention, rest = _block(work, layout, part)
    return rest + (stream * work.computed if work.recompute else attention)


def _scores(work: Workload, layout: Layout) -> int:
    """Under dropout or a soft cap, backward holds a block of attention weights, and its inputs."""
    config = work.config
    if not (config.dropout_of("attention") or config.attention.soft_cap):
        return 0
    queries, keys = local_heads(work, layout)
    tokens = work.tokens(layout) * layout.cp
    weights = queries // config.head_width * min(_SCORE_ROWS, work.length) * tokens
    return weights * (2 * work.stored + 1) + 2 * keys * tokens * work.stored


def _block(work: Workload, layout: Layout, part: Part) -> tuple[float, float]:
    """What a block's attention saves, and what the rest of it does."""
    config, tokens, stream = work.config, work.tokens(layout), work.stream(layout)
    width, item = config.d_model, work.computed
    gated = resolve_activation(config.activation)[1]
    hidden = 4 if gated else 2
    queries, keys = local_heads(work, layout)

    attention: float = item * tokens * (width + 3 * queries + 2 * keys * layout.cp)
    if config.attention.qk_norm:
        attention += work.stored * tokens * (queries + keys)
    norms = 2 - config.block.parallel + 2 * config.block.branch_norms
    rest: float = norms * stream * work.stored + 2 * stream * (config.dropout_of("residual") > 0)
    if d_ff := config.mlp_width if part == "dense" else config.moe.shared_d_ff:
        rest += item * tokens * (width + hidden * d_ff / layout.tp)
    if part == "moe":
        routed, d_ff = tokens / layout.tp, config.moe.d_ff or config.mlp_width
        rest += work.stored * routed * (width + 2 * config.num_experts)
        # A GPU runs bfloat16 experts by grouped products. The fused ones keep much less.
        if work.dtype == "bfloat16" or config.biases.mlp:
            rest += item * routed * config.top_k * (2 * width * layout.etp + hidden * d_ff)
        else:
            ranks = min(config.top_k, layout.ep) * layout.etp * (layout.ep * layout.etp > 1)
            rest += item * routed * (ranks * width + config.top_k * hidden / 2 * d_ff)
    return attention, rest


def _buffers(
    work: Workload, layout: Layout, sizes: dict[Part, Size], share: Share, kept: bool
) -> float:
    config, parts, total = work.config, share.parts, 0.0
    kinds = [part for part in parts if part in ("dense", "moe")]
    dense, experts = shards(layout)
    whole = {p: sizes[p].dense * (dense > 1) + sizes[p].experts * (experts > 1) for p in parts}
    both = work.computed + work.stored  # for a gathered weight and its gradient
    if kept:
        total += both * sum(whole[part] * count for part, count in parts.items())
    else:
        # One block's weights and gradients, and the next one's weights.
        total += both * sum(whole[part] for part in parts if part not in kinds)
        total += (both + work.computed) * max(whole[part] for part in kinds)
    if work.computed < work.stored:
        unsharded = (n * (sizes[p].dense + sizes[p].experts - whole[p]) for p, n in parts.items())
        total += work.computed * sum(unsharded)
    if layout.pp > 1:
        # torch's stages keep a buffer for each micro-batch, in each direction.
        edges = edges_of(work.schedule, layout.pp, share)
        carried = work.stream(layout) * (1 + config.mtp_depth) * work.computed
        total += edges * work.micro_batches(layout) * carried
    if parts["last"]:
        logits = work.tokens(layout) * (1 + config.mtp_depth) * config.vocab_size / layout.tp
        total += work.stored * min(logits, _CHUNK_LOGITS)
    if work.recompute:
        blocks = [_block(work, layout, part) for part in kinds]
        total += max(attention + rest * (work.recompute == "block") for attention, rest in blocks)
    return total
