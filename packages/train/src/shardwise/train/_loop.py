"""The training loop, as one rank runs it."""

import math
import time
from contextlib import ExitStack
from typing import Any

import torch

from shardwise import checkpoint
from shardwise.gpt import GPT
from shardwise.packing import PackedBatch, PackedLoader
from shardwise.state import (
    Grid,
    clip_grad_norm_,
    collectives,
    initialize,
    param_groups,
    sync_gradients,
    token_keys,
)
from shardwise.train._errors import RunError, blame
from shardwise.train._job import Job
from shardwise.train._learning_rate import learning_rate
from shardwise.train._progress import progress, say
from shardwise.train._settings import Settings, parameter_dtype

BETAS = (0.9, 0.95)
WEIGHT_DECAY = 0.1
MAX_GRAD_NORM = 1.0


def run(job: Job) -> None:
    """Train from the last checkpoint, or from the start, up to `settings.last_step`."""
    settings, folder = job.settings, job.folder
    grid = Grid(job.layout)
    leader = grid.rank("world") == 0

    dtype = getattr(torch, parameter_dtype(settings.dtype))
    model = GPT(job.config, grid, dtype=dtype, device="meta")
    initialize(model, settings.seed)
    groups = param_groups(model, weight_decay=WEIGHT_DECAY)
    optimizer = torch.optim.AdamW(groups, betas=BETAS, fused=True)
    loader = PackedLoader(
        job.documents,
        settings.length,
        settings.batch_rows,
        data_rank=grid.data_rank,
        data_size=grid.data_size,
        seed=settings.seed,
        epochs=None,
        overflow="split",
    )
    state: dict[str, Any] = {"model": model, "optimizer": optimizer, "loader": loader, "step": 0}
    if job.saved:
        with blame(f"cannot resume {folder.path}", checkpoint.CheckpointError):
            checkpoint.load(folder.checkpoint, state)
    done, last = state["step"], settings.last_step
    if done >= last:
        if leader:
            say(f"Nothing to do: {folder.path} is already at step {done}.")
        return

    with ExitStack() as stack:
        if leader:
            folder.begin(job.record, done)
            _announce(job, model, done)
            show = stack.enter_context(progress(done, last))
        for step, batch in zip(range(done + 1, last + 1), loader, strict=False):
            with blame(f"step {step} diverged", FloatingPointError):
                metrics = _take_step(model, optimizer, batch, step, settings, grid)
            if leader:
                folder.log(metrics)
                show(metrics)
            if step == last or (settings.save_every and step % settings.save_every == 0):
                with blame(f"cannot save step {step}", checkpoint.CheckpointError):
                    checkpoint.save(folder.checkpoint, state | {"step": step})
    if leader:
        say(f"Saved step {last} in {folder.path}.")


def _take_step(
    model: GPT,
    optimizer: torch.optim.Optimizer,
    batch: PackedBatch,
    step: int,
    settings: Settings,
    grid: Grid,
) -> dict[str, float]:
    """Take one optimizer step on this rank's rows, and return the whole step's metrics."""
    start = time.perf_counter()
    batch = batch.to(grid.device)
    micro_batches = batch.split(settings.micro_rows or settings.batch_rows)
    totals = model.count(micro_batches)

    # The loss, the real tokens, and each term's sum, over this rank's rows.
    sums = torch.zeros(2 + len(totals), dtype=torch.float64, device=grid.device)
    for micro in micro_batches:
        with torch.autocast(grid.device.type, torch.bfloat16, enabled=settings.dtype == "bfloat16"):
            out = model(
                micro.input_ids,
                segment_ids=micro.segment_ids,
                position_ids=micro.position_ids,
                targets=micro.targets,
                key=token_keys(settings.seed, step, micro.rows, settings.length),
                totals=totals,
            )
        out.loss.backward()
        parts = [out.loss, micro.segment_ids.count_nonzero(), *(out.terms[n].sum for n in totals)]
        sums += torch.stack([part.detach().double() for part in parts])
    loss, tokens, *terms = collectives.reduce(sums, grid.group("data")).tolist()

    sync_gradients(model, grid)
    grad_norm = clip_grad_norm_(model, MAX_GRAD_NORM, grid).item()
    if not math.isfinite(grad_norm):
        raise RunError(f"step {step} diverged (loss {loss}, gradient norm {grad_norm}); lower --lr")
    lr = learning_rate(step, settings.steps, settings.lr)
    for group in optimizer.param_groups:
        group["lr"] = lr
    optimizer.step()
    optimizer.zero_grad()

    return {
        "step": step,
        "loss": loss,
        **{
            name: term / max(int(totals[name]), 1) for name, term in zip(totals, terms, strict=True)
        },
        "grad_norm": grad_norm,
        "lr": lr,
        "tokens": int(tokens),
        "tokens_per_second": tokens / (time.perf_counter() - start),
    }


def _announce(job: Job, model: GPT, done: int) -> None:
    parameters = sum(parameter.numel() for parameter in model.parameters())
    ranks = job.layout.world_size
    where = f"{ranks} ranks at {job.layout}" if ranks > 1 else "one process"
    say(f"Data: {job.source}; {job.record.corpus}.")
    say(
        f"Model: {job.settings.model}, {parameters:,} parameters, {job.settings.dtype}, on {where}."
    )
    if job.saved:
        say("; ".join([f"Resuming after step {done}", *job.record.adjustments(job.saved)]) + ".")
