"""Forward and backward of a small Llama on one packed row of 4,096 tokens."""

import numpy as np
import torch
import transformers
from harness import LIMIT, OURS, bare_products, compare

from shardwise.gpt import GPT, GPTConfig
from shardwise.packing import PackedBatch
from shardwise.state import initialize

TOKENS, VOCAB, D_MODEL, D_FF, LAYERS, HEADS = 4096, 32_000, 256, 704, 4, 4
LLAMA_NAMES = {
    "embedding": "embed_tokens",
    "blocks": "layers",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "attention": "self_attn",
    **{name: f"{name[0]}_proj" for name in ("query", "key", "value", "output")},
    **{name: f"{name}_proj" for name in ("gate", "up", "down")},
}


def documents():
    """Log-normal lengths with a median of 200; the last is cut to fill the row."""
    generator = np.random.default_rng(0)
    ends = generator.lognormal(np.log(200), 1, 100).round().astype(int).cumsum()
    return np.split(generator.integers(VOCAB, size=TOKENS), ends[ends < TOKENS])


def models():
    ours = GPT(GPTConfig(VOCAB, D_MODEL, LAYERS, HEADS, D_FF))
    initialize(ours, seed=0)
    config = transformers.LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=D_MODEL,
        intermediate_size=D_FF,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        max_position_embeddings=TOKENS,
        rms_norm_eps=ours.config.norm_eps,
        tie_word_embeddings=True,
        use_cache=False,
    )
    theirs = transformers.LlamaForCausalLM(config)
    theirs.model.load_state_dict(
        {
            ".".join(LLAMA_NAMES.get(word, word) for word in name.split(".")): tensor
            for name, tensor in ours.state_dict().items()
        }
    )
    return ours, theirs


def measure(repeats=5):
    (ours, theirs), texts = models(), documents()
    batch = PackedBatch.from_documents(texts, TOKENS)
    labels = batch.input_ids.where(batch.position_ids > 0, -100)

    def step(model, embedding, losses):
        model.zero_grad()
        total = 0
        for loss in losses:
            loss.backward()
            total += loss.detach()
        return {"loss": total, "gradient": embedding.weight.grad}

    def shardwise():
        out = ours(batch.input_ids, batch.segment_ids, batch.position_ids, batch.targets)
        return step(ours, ours.embedding, [out.loss])

    def packed():
        out = theirs(batch.input_ids, position_ids=batch.position_ids, labels=labels)
        return step(theirs, theirs.model.embed_tokens, [out.loss])

    def one_at_a_time():
        rows, count = (torch.from_numpy(text)[None] for text in texts), TOKENS - len(texts)
        losses = (theirs(row, labels=row, num_items_in_batch=count).loss for row in rows)
        return step(theirs, theirs.model.embed_tokens, losses)

    products = [
        (TOKENS, D_MODEL, D_MODEL, 4 * LAYERS),
        (TOKENS, D_MODEL, D_FF, 3 * LAYERS),
        (TOKENS // 4, D_MODEL, VOCAB, 4),
    ]
    sides = {
        OURS: shardwise,
        "transformers, packed": packed,
        "transformers, a document at a time": one_at_a_time,
        LIMIT: bare_products(products),
    }
    return compare(sides, repeats)
