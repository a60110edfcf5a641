"""transformers at its best, on the rows and with the optimizer of `shardwise train`."""

import inspect
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch.nn.attention import varlen
from torch.nn.parallel import DistributedDataParallel

from shardwise.packing import PackedLoader

# On torch 2.11 the kernel takes fewer KV heads without being asked to.
GQA = dict.fromkeys({"enable_gqa"} & inspect.signature(varlen.varlen_attn).parameters.keys(), True)
LLAMA_WORDS = {
    "embedding": "embed_tokens",
    "blocks": "layers",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "attention": "self_attn",
    "router": "gate",
    **{name: f"{name[0]}_proj" for name in ("query", "key", "value", "output")},
    **{name: f"{name}_proj" for name in ("gate", "up", "down")},
}


def llama_name(name):
    """What `LlamaModel` calls our tensor of this name. Its own names stay as they are."""
    words = name.removeprefix("model.").split(".")
    return ".".join(LLAMA_WORDS.get(word, word) for word in words)


def varlen_attention(module, query, key, value, mask, *, scaling, cu_seq_lens_q, **_):
    """What `flash_attention_2` does with packed rows, by the FlashAttention that torch ships."""
    batch, _, seq, _ = query.shape
    q, k, v = (x.to(value.dtype).transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    options = {"scale": scaling, "window_size": (-1, 0), **GQA}
    out = varlen.varlen_attn(q, k, v, cu_seq_lens_q, cu_seq_lens_q, seq, seq, **options)
    return out.unflatten(0, (batch, seq)), None


transformers.AttentionInterface.register("varlen", varlen_attention)


def packed_attention(device):
    """The first choice for packed rows. On a CPU, no other has a backward."""
    return "varlen" if device == "cuda" else "sdpa"


def packed_inputs(batch, attention, device):
    """The keywords of a call. With no mask and no cache, `position_ids` shows the documents."""
    inputs = {name: getattr(batch, name) for name in ("input_ids", "position_ids", "labels")}
    if attention == "varlen":
        # A row's padding is one more document.
        starts = F.pad(batch.segment_ids.diff() != 0, (1, 0), value=True).flatten()
        inputs["cu_seq_lens_q"] = F.pad(starts, (0, 1), value=True).nonzero()[:, 0].int()
    inputs = {name: tensor.to(device, non_blocking=True) for name, tensor in inputs.items()}
    if attention == "varlen":
        torch._dynamo.maybe_mark_dynamic(inputs["cu_seq_lens_q"], 0)
    return inputs | {"use_cache": False}


def compile_parts(model):
    """The layers, which share one graph, and the loss, which then keeps no float32 logits."""
    for part in (*model.model.layers, model.model.norm):
        part.compile()
    model.loss_function = torch.compile(model.loss_function)


def train(model, documents, settings):
    """Train a float32 `model` in bfloat16 at a constant rate, and yield each step's metrics.

    Its weights become bfloat16, and the optimizer keeps float32 copies. That is faster than
    autocast, under which weights are cast in every pass and experts run in float32. Activations
    and the sums of gradients are then bfloat16 too, where ours are partly float32.
    """
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    weights = list(model.train().parameters())
    copies = [weight.detach() for weight in weights]
    for weight in weights:
        weight.data = weight.data.bfloat16()
    groups = [
        {"params": [x for x in copies if x.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [x for x in copies if x.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, settings.lr, betas=(0.9, 0.95), fused=True)
    attention, device = model.config._attn_implementation, model.device
    if settings.compile:
        compile_parts(model)
    if ranks > 1:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)

    order = {"seed": settings.seed, "epochs": None, "overflow": "split"}
    sizes = documents, settings.length, settings.batch_rows
    mine = PackedLoader(*sizes, data_rank=rank, data_size=ranks, **order)
    whole = PackedLoader(*sizes, **order)
    for step, batch, everyones in zip(range(1, settings.steps + 1), mine, whole, strict=False):
        # DDP averages over the ranks.
        targets = (everyones.loss_mask.sum() / ranks).to(device)
        start, loss = time.perf_counter(), 0
        for rows in batch.split(settings.micro_rows or len(batch)):
            part = model(**packed_inputs(rows, attention, device), num_items_in_batch=targets).loss
            part.backward()
            loss += part.detach() / ranks
        for copy, weight in zip(copies, weights, strict=True):
            copy.grad, weight.grad = weight.grad.float(), None
        norm = torch.nn.utils.clip_grad_norm_(copies, settings.clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_copy_(weights, copies)
        if ranks > 1:
            dist.all_reduce(loss)
        metrics = {"step": step, "cross_entropy": loss.item(), "grad_norm": norm.item()}
        seconds, lengths = time.perf_counter() - start, everyones.cu_seqlens.diff().tolist()
        tokens = sum(lengths)
        yield metrics | {
            "tokens": tokens,
            "tokens_per_second": tokens / seconds,
            "lengths": lengths,
        }
