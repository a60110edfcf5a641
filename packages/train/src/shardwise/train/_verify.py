"""Training for a few steps on a layout and on one process, and comparing the two."""

import math
import os
import random
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import state, testing
from shardwise.gpt import GPT, GPTConfig
from shardwise.packing import PackedLoader
from shardwise.pipeline import Pipeline, stage_placement
from shardwise.state import Grid, Layout
from shardwise.train._errors import RunError, blame
from shardwise.train._plan.stages import accepts, chunks_of

# Adam divides by the gradient's size, so a smaller eps would blow up the rounding error of a
# gradient that is zero in theory, such as that of the keys' bias.
_EPS = 1e-5

# By name: what each step, and each copy of a tied weight, gave.
Record = dict[str, list[tuple[str, Tensor]]]


@dataclass(frozen=True, kw_only=True)
class Trial:
    """The steps that both sides take, with the meanings of the command's flags."""

    config: GPTConfig
    layout: Layout
    length: int
    batch_rows: int
    micro_rows: int
    schedule: str
    recompute: Literal["block", "attention"] | None
    steps: int
    seed: int
    dtype: str


def make_trial(
    config: GPTConfig,
    spec: str,
    *,
    length: int | None,
    batch_rows: int | None,
    micro_rows: int,
    schedule: str,
    recompute: Literal["block", "attention"] | None,
    steps: int,
    seed: int,
    dtype: str,
) -> Trial:
    """Fill in the defaults, and raise `RunError` for what the ranks would refuse."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise RunError("verify starts its own ranks: run it without torchrun")
    if not 0 <= seed < 2**63:
        raise RunError(f"--seed must be from 0 to 2**63-1, not {seed}")
    with blame(f"--layout {spec}", ValueError):
        layout = Layout.parse(spec)
        _stages(config, Grid.preview(layout), schedule, None, torch.float32)
    multiple, rows = layout.length_multiple, layout.data_size * micro_rows
    length, batch_rows = length or 32 + -32 % multiple, batch_rows or 2 * layout.pp * rows
    if length < 2 or length % multiple:
        raise RunError(f"--length {length} must be at least 2 and a multiple of {multiple}")
    if batch_rows % rows or not accepts(schedule, layout.pp, batch_rows // rows, config.num_layers):
        raise RunError(
            f"{layout} under {schedule} can't run --batch-rows {batch_rows} in micro-batches of "
            f"{micro_rows}; use a multiple of {2 * layout.pp * rows}, or another --schedule"
        )
    return Trial(
        config=config,
        layout=layout,
        length=length,
        batch_rows=batch_rows,
        micro_rows=micro_rows,
        schedule=schedule,
        recompute=recompute,
        steps=steps,
        seed=seed,
        dtype=dtype,
    )


def compare(trial: Trial, timeout: float) -> dict[str, float]:
    """The worst difference over all ranks and steps: of the loss, of the gradient norm, and of
    each parameter's gradients and final values."""
    plain = replace(trial, layout=Layout(), micro_rows=trial.batch_rows, recompute=None)
    with blame("one process failed", ValueError, FloatingPointError):
        expected = _train(plain, Grid.alone())
    try:
        ranks = testing.run(_on_rank, trial.layout.world_size, trial, timeout=timeout)
    except testing.RankError as error:
        lines = str(error).strip().splitlines()
        cause = " ".join(dict.fromkeys([lines[0], lines[-1]]))
        raise RunError(f"{trial.layout} failed: {cause}") from error
    return differences(expected, ranks)


def differences(expected: Record, ranks: list[Record]) -> dict[str, float]:
    """By name, relative to a tensor's largest element if that exceeds 1. What is missing,
    mis-shaped or not finite is infinitely far off."""
    worst = {}
    for name in dict.fromkeys(name for record in (expected, *ranks) for name in record):
        wanted = dict(expected.get(name, []))
        found = [pair for record in ranks for pair in record.get(name, [])]
        complete = wanted.keys() == dict(found).keys()
        worst[name] = max(_gap(x, wanted[when]) for when, x in found) if complete else math.inf
    return worst


def _gap(value: Tensor, expected: Tensor) -> float:
    if value.shape != expected.shape:
        return math.inf
    gap = float((value - expected).abs().max() / expected.abs().max().clamp(min=1))
    return math.inf if math.isnan(gap) else gap


def _on_rank(trial: Trial) -> Record:
    return _train(trial, Grid(trial.layout, device="cpu"))


def _train(trial: Trial, grid: Grid) -> Record:
    dtype = getattr(torch, trial.dtype)
    stages = _stages(trial.config, grid, trial.schedule, trial.recompute, dtype)
    if grid.size("fsdp") > 1:
        state.fully_shard(stages, grid, [unit for stage in stages for unit in stage.units()])
    state.initialize(stages, trial.seed, device=grid.device)
    groups = state.param_groups(stages, weight_decay=0.1)
    optimizer = torch.optim.AdamW(groups, lr=1e-3, eps=_EPS, fused=True)
    pipeline = Pipeline(stages, grid, trial.schedule if grid.size("pp") > 1 else "gpipe")
    loader = PackedLoader(
        _documents(trial),
        trial.length,
        trial.batch_rows,
        data_rank=grid.data_rank,
        data_size=grid.data_size,
        seed=trial.seed,
        epochs=None,
    )
    record: Record = defaultdict(list)
    for step, batch in zip(range(trial.steps), loader, strict=False):
        micro_batches = batch.split(trial.micro_rows)
        calls = [
            {
                "input_ids": micro.input_ids,
                "segment_ids": micro.segment_ids,
                "position_ids": micro.position_ids,
                "targets": micro.targets,
                "key": state.token_keys(trial.seed, step, micro.rows, trial.length),
            }
            for micro in micro_batches
        ]
        loss = pipeline.step(calls, stages[0].count(micro_batches)).loss
        state.sync_gradients(stages, grid)
        norm = state.clip_grad_norm_(stages, 1.0, grid)
        gradients = [(name, p.grad) for name, p in state.named_parameters(stages)]
        for name, value in [("loss", loss), ("gradient norm", norm), *gradients]:
            if value is not None:
                record[name].append((f"step {step}", _whole(value)))
        optimizer.step()
        optimizer.zero_grad()
    for name, parameter in state.named_parameters(stages):
        record[name].append(("end", _whole(parameter)))
    return dict(record)


def _stages(
    config: GPTConfig, grid: Grid, schedule: str, recompute: str | None, dtype: torch.dtype
) -> list[GPT]:
    chunks, placement = chunks_of(schedule, grid.size("pp")), stage_placement(schedule)[1]
    return GPT.stages(
        config, grid, chunks, placement, recompute=recompute, dtype=dtype, device="meta"
    )


def _documents(trial: Trial) -> list[list[int]]:
    """Random tokens at uneven lengths, so that rows hold several documents and some padding."""
    draw, config = random.Random(trial.seed), trial.config
    longest = min(2 * trial.length // 3 + 1, config.max_positions or trial.length)
    return [
        draw.choices(range(config.vocab_size), k=draw.randint(min(2, longest), longest))
        for _ in range(4 * trial.steps * trial.batch_rows)
    ]


def _whole(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).clone()
