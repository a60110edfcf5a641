"""What the rows that time whole training steps share: packed rows, and a step as a side."""

import numpy as np
import torch
from harness import take_gradients

from shardwise.packing import PackedBatch
from shardwise.state import full_tensor, param_groups


def document_lengths(tokens, median):
    """Log-normal lengths that add up to `tokens`."""
    drawn = np.random.default_rng(0).lognormal(np.log(median), 1, tokens)
    ends = np.ceil(drawn).astype(int).cumsum()
    return np.diff([0, *ends[ends < tokens], tokens]).tolist()


def packed_rows(setup, config, lengths, rows=1):
    """The keywords of a GPT's call, on `rows` rows that each hold documents of `lengths`."""
    generator = np.random.default_rng(0)
    documents = [generator.integers(config.vocab_size, size=n) for n in lengths * rows]
    batch = PackedBatch.from_documents(documents, sum(lengths)).to(setup.device)
    names = ("input_ids", "segment_ids", "position_ids", "targets")
    return {name: getattr(batch, name) for name in names}


def cut(rows, parts):
    pieces = zip(*(tensor.chunk(parts) for tensor in rows.values()), strict=True)
    return [dict(zip(rows, piece, strict=True)) for piece in pieces]


def with_optimizer(model, compute_gradients):
    """A side that takes a step of fused AdamW, and is checked by its gradients."""
    # Plain tensors and DTensors need groups of their own, whoever sharded them.
    optimizer = torch.optim.AdamW(param_groups(model, weight_decay=0.1), lr=1e-5, fused=True)

    def side():
        compute_gradients()
        optimizer.step()
        gradients = take_gradients(model)
        return lambda: {name: full_tensor(gradient) for name, gradient in gradients.items()}

    return side
