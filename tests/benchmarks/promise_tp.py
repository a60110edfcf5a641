"""A training step at tp=2, beside `parallelize_module`.

That takes only `nn.Linear`, so both sides run a plain transformer, which differs in its
projections alone. The embedding and the head are whole on both.
"""

from functools import partial

import torch
import torch.nn.functional as F
from harness import OURS, compare
from promise_steps import RANKS, REPEATS, ROWS, sizes
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from training_steps import packed_rows, with_optimizer

from shardwise.layers import ColumnParallelLinear, RowParallelLinear, SharedInput
from shardwise.state import Grid, Layout, load_full_state_dict, sync_gradients

COLUMNS, ROW_CUTS = ("query", "key", "value", "gate", "up"), ("output", "down")


class Block(nn.Module):
    """`share` makes one input for several columns, so that its gradient is summed once."""

    def __init__(self, config, column, row, share):
        super().__init__()
        width, d_ff = config.d_model, config.mlp_width
        self.head_dim, self.share = config.head_width, share
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.query, self.key, self.value = (column(width, width, False) for _ in range(3))
        self.gate, self.up = (column(width, d_ff, False) for _ in range(2))
        self.output, self.down = row(width, width, False), row(d_ff, width, False)

    def forward(self, x):
        shared = self.share(self.attention_norm(x))
        heads = (
            projection(shared).unflatten(2, (-1, self.head_dim)).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        shared = self.share(self.mlp_norm(x))
        return x + self.down(F.silu(self.gate(shared)) * self.up(shared))


def transformer(setup, config, *parts):
    with torch.device(setup.device):
        return nn.Sequential(
            nn.Embedding(config.vocab_size, config.d_model),
            *(Block(config, *parts) for _ in range(config.num_layers)),
            nn.RMSNorm(config.d_model),
            nn.Linear(config.d_model, config.vocab_size, bias=False),
        )


def tp(setup):
    config, length = sizes(setup)
    rows = packed_rows(setup, config, [length], ROWS)
    grid, mesh = (
        Grid(Layout(tp=RANKS), device=setup.device),
        init_device_mesh(setup.device, (RANKS,)),
    )

    parts = (ColumnParallelLinear, RowParallelLinear, SharedInput)
    ours = transformer(setup, config, *(partial(part, grid=grid) for part in parts))
    torch.manual_seed(0)
    # What `PrepareModuleInput` does.
    replicated = partial(
        DTensor.from_local, device_mesh=mesh, placements=[Replicate()], run_check=False
    )
    theirs = transformer(setup, config, nn.Linear, nn.Linear, replicated)
    load_full_state_dict(ours, theirs.state_dict())
    plan = {name: ColwiseParallel() for name in COLUMNS}
    plan |= {name: RowwiseParallel() for name in ROW_CUTS}
    for block in theirs[1:-2]:
        parallelize_module(block, mesh, plan)

    def backward(model):
        with setup.autocast():
            logits = model(rows["input_ids"])
            loss = F.cross_entropy(logits.flatten(0, 1), rows["targets"].flatten())
        loss.backward()

    def our_gradients():
        backward(ours)
        sync_gradients(ours, grid)

    sides = {
        OURS: with_optimizer(ours, our_gradients),
        "parallelize_module": with_optimizer(theirs, partial(backward, theirs)),
    }
    title = f"a step at tp=2: {ROWS} rows of {length:,} tokens, d_model {config.d_model}"
    return compare(title, sides, setup, REPEATS)
