"""Forward and backward of a small Llama on one packed row of 4,096 tokens."""

from typing import NamedTuple

import llama_sides
import numpy as np
import transformers
from harness import LIMIT, OURS, compare, on_ranks

from shardwise.gpt import GPT, GPTConfig
from shardwise.state import initialize


class Shape(NamedTuple):
    tokens: int
    median_length: int
    vocab: int
    d_model: int
    d_ff: int
    layers: int
    heads: int


CPU = Shape(4096, 200, 32_000, 256, 704, 4, 4)
CUDA = Shape(16_384, 800, 32_000, 2048, 5632, 8, 16)
SMOKE = Shape(128, 20, 500, 32, 64, 2, 2)


def documents(shape):
    """Log-normal lengths with a sigma of 1; the last is cut to fill the row."""
    generator = np.random.default_rng(0)
    ends = generator.lognormal(np.log(shape.median_length), 1, 100).round().astype(int).cumsum()
    return np.split(generator.integers(shape.vocab, size=shape.tokens), ends[ends < shape.tokens])


def models(shape, device):
    ours = GPT(
        GPTConfig(shape.vocab, shape.d_model, shape.layers, shape.heads, shape.d_ff), device=device
    )
    initialize(ours, seed=0)
    config = transformers.LlamaConfig(
        vocab_size=shape.vocab,
        hidden_size=shape.d_model,
        intermediate_size=shape.d_ff,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        max_position_embeddings=shape.tokens,
        rms_norm_eps=ours.config.norm_eps,
        tie_word_embeddings=True,
    )
    theirs = transformers.LlamaForCausalLM(config).to(device)
    weights = {llama_sides.llama_name(name): value for name, value in ours.state_dict().items()}
    theirs.model.load_state_dict(weights)
    return ours, theirs


def measure(setup):
    yield on_ranks(table, 1, setup)


def table(setup):
    shape = setup.pick(CPU, cuda=CUDA, smoke=SMOKE)
    (ours, theirs), texts = models(shape, setup.device), documents(shape)
    alone = [[text] for text in texts]
    sides = {
        OURS: llama_sides.shardwise(setup, ours, texts),
        "transformers, packed": llama_sides.packed(setup, theirs, texts),
        "transformers, a document at a time": llama_sides.padded(setup, theirs, alone),
        LIMIT: llama_sides.limit(setup, theirs.config, shape.tokens),
    }
    title = (
        f"{shape.tokens:,} tokens in {len(texts)} documents, {shape.layers} layers, "
        f"d {shape.d_model}, vocabulary {shape.vocab:,}"
    )
    return compare(title, sides, setup, repeats=5, warm_up=setup.device == "cuda")
