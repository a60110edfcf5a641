"""One rank's model and optimizer, and a step of them."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch

from shardwise.moe import update_bias
from shardwise.packing import Documents, PackedBatch, TokenStore
from shardwise.pipeline import Pipeline, StepResult
from shardwise.state import Grid, clip_grad_norm_, collectives, param_groups, sync_gradients
from shardwise.train._evaluate import autocast, held_out_loss
from shardwise.train._job import Recipe, schedule_of
from shardwise.train._learning_rate import learning_rate
from shardwise.train._stages import build_stages

BETAS = (0.9, 0.95)


class Trainer:
    """Every rank builds one and makes the same calls, which return the same on all."""

    def __init__(self, recipe: Recipe, grid: Grid) -> None:
        self._recipe, self._grid = recipe, grid
        self.stages = build_stages(recipe, grid)
        groups = param_groups(self.stages, weight_decay=recipe.settings.weight_decay)
        self.optimizer = torch.optim.AdamW(groups, betas=BETAS, fused=True)
        # A checkpoint brings its own settings back, but the command's are the ones that count.
        self._decays = [group["weight_decay"] for group in self.optimizer.param_groups]
        schedule = schedule_of(recipe.settings.schedule, recipe.layout.pp)
        self._pipeline = Pipeline(self.stages, grid, schedule.name)
        self.stopping = False

    def gradients(self, step: int, batch: PackedBatch) -> tuple[StepResult, float]:
        """Leave the clipped gradients on the parameters. Return the loss and the norm before."""
        settings, grid = self._recipe.settings, self._grid
        micro_batches = self._recipe.cut.micro_batches(batch.to(grid.device), settings.seed, step)
        with autocast(settings, grid):
            result = self._pipeline.step(micro_batches)
        sync_gradients(self.stages, grid)
        return result, clip_grad_norm_(self.stages, settings.clip_norm or math.inf, grid).item()

    def update(self, step: int, result: StepResult, grad_norm: float) -> float:
        """Apply the gradients unless they are not finite, and clear them. Return the rate."""
        settings = self._recipe.settings
        lr = learning_rate(step, settings.steps, settings.lr, settings.warmup, settings.decay)
        if math.isfinite(grad_norm):
            for group, decay in zip(self.optimizer.param_groups, self._decays, strict=True):
                group.update(lr=lr, weight_decay=decay)
            self.optimizer.step()
            if self._recipe.config.moe.router_bias:
                update_bias(self.stages, result.counts, settings.bias_rate)
        self.optimizer.zero_grad()
        return lr

    def step(
        self, step: int, batch: PackedBatch, stop: Callable[[], bool] = lambda: False
    ) -> dict[str, Any]:
        """Learn from this rank's rows, unless the gradient is not finite, and return metrics.

        `batch` is on the host. Afterwards `stopping` says whether `stop()` was true on any rank.
        """
        settings, grid, start = self._recipe.settings, self._grid, time.perf_counter()
        result, grad_norm = self.gradients(step, batch)
        lr = self.update(step, result, grad_norm)

        lengths = Documents(batch.segment_ids).lengths
        mine = [0, 0]
        if grid.rank("row") == 0:
            mine = [
                sum(lengths) * (grid.rank("pp") == 0),
                sum(lengths) * sum(s.flops_per_token(settings.length) for s in self.stages),
            ]
        sums = torch.tensor([*mine, stop()], dtype=torch.float64, device=grid.device)
        tokens, flops, stops = map(int, collectives.reduce(sums, grid.group("world")).tolist())
        self.stopping = stops > 0
        seconds = time.perf_counter() - start
        load = {path: counts.tolist() for path, counts in sorted(result.counts.items())}
        return {
            "step": step,
            "loss": result.loss.item(),
            **{name: float(term.sum) / max(int(term.count), 1) for name, term in result.items()},
            "grad_norm": grad_norm,
            "lr": lr,
            "tokens": tokens,
            "fill": tokens / (settings.batch_rows * settings.length),
            "tokens_per_second": tokens / seconds,
            "tflops": flops / seconds / grid.size("world") / 1e12,
            **({"expert_load": load} if load else {}),
            **({} if math.isfinite(grad_norm) else {"skipped": True}),
        }

    def evaluate(self, documents: TokenStore) -> float:
        """The mean cross-entropy of `documents`, without dropout."""
        for stage in self.stages:
            stage.eval()
        recipe = self._recipe
        loss = held_out_loss(self._pipeline, documents, recipe.settings, recipe.cut, self._grid)
        for stage in self.stages:
            stage.train()
        return loss
