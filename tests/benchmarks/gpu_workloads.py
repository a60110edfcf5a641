"""The models and the documents that gpu.py races on."""

import numpy as np

from shardwise.train import Settings

# The first steps compile, and the last is profiled.
STEPS, TIMED = 12, slice(3, 11)

# Fields of `GPTConfig`. The first has the sizes of Llama 3.2 1B.
MODELS = {
    "llama": {"vocab_size": 128_256, "d_model": 2048, "num_layers": 16, "d_ff": 8192}
    | {"num_heads": 32, "num_kv_heads": 8},
    "moe": {"vocab_size": 32_000, "d_model": 1024, "num_layers": 12, "d_ff": 512}
    | {"num_heads": 16, "num_kv_heads": 4, "num_experts": 64, "top_k": 8}
    # The peer has no balance loss. Ours is computed as usual, but too light to part the gradients.
    | {"moe.balance_weight": 1e-6},
}
TOY = {"vocab_size": 264, "d_model": 32, "num_layers": 2, "d_ff": 16}
TOY |= {"num_heads": 4, "num_kv_heads": 2, "num_experts": 4, "top_k": 2}


def settings_of(name, folder, *, toy, micro_rows, compile, peak_tflops):
    """What both sides train with. They are ended after `STEPS`, which spares ours a save."""
    return Settings(
        out=folder / "run",
        data=[folder / "documents.jsonl"],
        overrides={key: TOY.get(key, x) if toy else x for key, x in MODELS[name].items()},
        steps=10**6,
        batch_rows=4 * micro_rows,
        micro_rows=micro_rows,
        length=32 if toy else 4096,
        lr=1e-5,
        warmup=0,
        decay="constant",
        dtype="bfloat16",
        device="cpu" if toy else "cuda",
        compile=compile,
        peak_tflops=peak_tflops,
        profile=STEPS,
    )


def documents(settings):
    """Random tokens for all steps. Lengths are log-normal, with a median of a fifth of a row."""
    generator, length = np.random.default_rng(0), settings.length
    rows = (STEPS + 1) * settings.batch_rows
    lengths = generator.lognormal(np.log(length / 5), 1, 8 * rows).clip(2, length).astype(int)
    lengths = lengths[lengths.cumsum() <= rows * length]
    return [generator.integers(settings.overrides["vocab_size"], size=n).tolist() for n in lengths]
