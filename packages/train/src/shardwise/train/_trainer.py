"""One rank's model and optimizer, and a step of them."""

import math
import time
from typing import Any

import torch

from shardwise.moe import update_bias
from shardwise.packing import PackedBatch, TokenStore
from shardwise.pipeline import Pipeline
from shardwise.state import Grid, clip_grad_norm_, collectives, param_groups, sync_gradients
from shardwise.train._evaluate import autocast, held_out_loss
from shardwise.train._job import Job
from shardwise.train._learning_rate import learning_rate
from shardwise.train._stages import build_stages

BETAS = (0.9, 0.95)


class Trainer:
    """Every rank builds one and makes the same calls, which return the same on all."""

    def __init__(self, job: Job, grid: Grid) -> None:
        self._job, self._grid = job, grid
        self.stages = build_stages(job, grid)
        groups = param_groups(self.stages, weight_decay=job.settings.weight_decay)
        self.optimizer = torch.optim.AdamW(groups, betas=BETAS, fused=True)
        # A checkpoint brings its own settings back, but the command's are the ones that count.
        self._decays = [group["weight_decay"] for group in self.optimizer.param_groups]
        schedule = job.settings.schedule if job.layout.pp > 1 else "gpipe"
        self._pipeline = Pipeline(self.stages, grid, schedule)

    def step(self, step: int, batch: PackedBatch) -> dict[str, Any]:
        """Learn from this rank's rows, unless the gradient is not finite, and return metrics."""
        settings, grid, start = self._job.settings, self._grid, time.perf_counter()
        batch = batch.to(grid.device)
        micro_batches = self._job.cut.micro_batches(batch, settings.seed, step)
        with autocast(settings, grid):
            result = self._pipeline.step(micro_batches, None)
        sync_gradients(self.stages, grid)
        grad_norm = clip_grad_norm_(self.stages, settings.clip_norm or math.inf, grid).item()

        lr = learning_rate(step, settings.steps, settings.lr, settings.warmup, settings.decay)
        finite = math.isfinite(grad_norm)
        if finite:
            for group, decay in zip(self.optimizer.param_groups, self._decays, strict=True):
                group.update(lr=lr, weight_decay=decay)
            self.optimizer.step()
            if self._job.config.moe.router_bias:
                update_bias(self.stages, result.counts, settings.bias_rate)
        self.optimizer.zero_grad()

        tokens = int(collectives.reduce(batch.segment_ids.count_nonzero(), grid.group("data")))
        load = {path: counts.tolist() for path, counts in sorted(result.counts.items())}
        return {
            "step": step,
            "loss": result.loss.item(),
            **{name: float(term.sum) / max(int(term.count), 1) for name, term in result.items()},
            "grad_norm": grad_norm,
            "lr": lr,
            "tokens": tokens,
            "fill": tokens / (settings.batch_rows * settings.length),
            "tokens_per_second": tokens / (time.perf_counter() - start),
            **({"expert_load": load} if load else {}),
            **({} if finite else {"skipped": True}),
        }

    def evaluate(self, documents: TokenStore) -> float:
        """The mean cross-entropy of `documents`, without dropout."""
        for stage in self.stages:
            stage.eval()
        job = self._job
        loss = held_out_loss(self._pipeline, documents, job.settings, job.cut, self._grid)
        for stage in self.stages:
            stage.train()
        return loss
