"""A step of `shardwise train` on the packed step's model, with and without `--exact`."""

import tempfile
from dataclasses import replace
from itertools import count
from pathlib import Path

import packed_step
import torch
import torch.distributed as dist
from harness import OURS, compare, on_ranks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardwise.packing import TokenStore
from shardwise.state import Grid
from shardwise.train import Choice, Settings, TrainSpec
from shardwise.train._step.learner import Learner
from shardwise.train._step.recipe import Recipe


def measure(setup):
    for ranks, layout, micro_batches in [(1, "dp=1", 1), (2, "dp=2", 2), (2, "fsdp=2", 2)]:
        yield on_ranks(table, ranks, setup, layout, micro_batches)


class Traffic(TorchDispatchMode):
    """Adds up the bytes of each collective's largest operand."""

    bytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d":
            self.bytes += max((getattr(x, "nbytes", 0) for x in tree_leaves(args)), default=0)
        return op(*args, **kwargs or {})


def side(settings, config, store, grid):
    recipe = Recipe.of(settings, TrainSpec(), config)
    learner, steps = Learner(recipe, grid), count(1)
    batch = recipe.batches(store, grid).batch_at(0)

    def step():
        metrics = learner.step(next(steps), batch)
        return {name: torch.tensor(metrics[name]) for name in ("loss", "grad_norm")}

    return step


def table(setup, layout, micro_batches):
    shape = setup.pick(packed_step.CPU, cuda=packed_step.CUDA, smoke=packed_step.SMOKE)
    fields = {"vocab_size": shape.vocab, "d_model": shape.d_model, "d_ff": shape.d_ff}
    fields |= {"num_layers": shape.layers, "num_heads": shape.heads, "num_kv_heads": shape.heads}
    config = TrainSpec().model.configure(Choice("tiny", fields, None))
    rows = micro_batches * dist.get_world_size()
    dtype = "bfloat16" if setup.bfloat16 else "float32"
    settings = Settings(
        out="", layout=layout, batch_rows=rows, micro_rows=1, length=shape.tokens, dtype=dtype
    )
    recipe = Recipe.of(settings, TrainSpec(), config)
    grid, parameters = Grid(recipe.layout, device=setup.device), recipe.num_parameters()
    with tempfile.TemporaryDirectory() as scratch:
        TokenStore.write(path := Path(scratch, "tokens"), packed_step.documents(shape) * rows)
        kinds = {OURS: settings, f"{OURS} --exact": replace(settings, exact=True)}
        sides = {name: side(x, config, TokenStore(path), grid) for name, x in kinds.items()}
    title = f"{parameters:,} parameters at {layout}, {micro_batches} x {shape.tokens:,} tokens"
    result = compare(title, sides, setup, repeats=9 if micro_batches == 1 else 5)
    sent = result.figures["bytes in collectives, a parameter"] = {}
    for name, step in sides.items():
        with Traffic() as traffic:
            step()
        sent[name] = traffic.bytes / parameters
    return result
