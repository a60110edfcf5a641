"""One rank's model and optimizer, and a step of them."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.moe import MoE, update_bias
from shardwise.optim import check_sharded
from shardwise.packing import Documents, TokenStore, to_device
from shardwise.pipeline import Pipeline
from shardwise.state import (
    Grid,
    collectives,
    fingerprint,
    gather_results,
    make_exact,
    named_modules,
)
from shardwise.state.step import GradientNorm, GradientSum, WeightCasts, declare_reduce
from shardwise.train._errors import RunError, blame
from shardwise.train._plan.memory import COMFORT
from shardwise.train._schedules import schedule_of
from shardwise.train._spec.batches import Batch, Batches, Rule
from shardwise.train._spec.frozen import freeze
from shardwise.train._spec.optimizers import OPTIMIZERS, adamw
from shardwise.train._spec.start import initial_stages
from shardwise.train._step.held_out import HeldOutLoss, Terms
from shardwise.train._step.learning_rate import LearningRate
from shardwise.train._step.precision import mixed_precision, repeatable_kernels
from shardwise.train._step.recipe import Recipe
from shardwise.train._step.reference import FIELD, Reference, token_losses_of
from shardwise.train._step.totals import Totals, named, read, sum_over_ranks
from shardwise.train._step.usage import free_memory

# What a rank wants of all, such as to stop. It is asked late, and travels with the step's numbers.
Wishes = Callable[[], Mapping[str, bool]]
Rows = Mapping[str, Tensor]
FINGERPRINTS = ("grad_fingerprint", "fingerprint")  # in the order in which a step takes them
_METRICS = {"step", "loss", "grad_norm", "lr", "tokens", "fill", "tokens_per_second", "tflops"}
_METRICS |= {"mfu", "peak_memory", "expert_load", "eval_loss", "skipped", "no_targets"}
_METRICS |= {"source_tokens", "source_epochs", "source_eval_loss", *FINGERPRINTS}


class Forward:
    """Runs batches through this rank's stages. Every rank makes the same calls."""

    def __init__(self, stages: Sequence[nn.Module], recipe: Recipe, grid: Grid) -> None:
        self.stages, self.grid, self._recipe = list(stages), grid, recipe
        self.reference = Reference()
        schedule = schedule_of(recipe.settings.schedule, grid.layout.pp)
        self._pipeline = Pipeline(self.stages, grid, schedule.name)
        self._precision: Callable[[], AbstractContextManager[None]] = nullcontext
        if recipe.settings.dtype == "bfloat16":
            casts = WeightCasts(self.stages, grid, torch.bfloat16)
            self._precision = partial(mixed_precision, casts, grid.device.type)
        self._kernels: Callable[[], AbstractContextManager[None]] = nullcontext
        if recipe.settings.exact:
            self._kernels = partial(repeatable_kernels, grid.device.type)

    def _split(self, batch: Rows, step: int) -> tuple[list[dict[str, Tensor]], Totals | None]:
        """The micro-batches, and each term's count over the step, unless the model counts."""
        recipe, objective = self._recipe, self._recipe.spec.objective
        if recipe.settings.objective == "dpo" and FIELD not in batch:
            batch = {**batch, FIELD: self.reference.field(batch)}
        micro_batches = recipe.batching.split(batch, objective.fields, recipe.settings.seed, step)
        if callable(getattr(self.stages[0], "count", None)):
            return micro_batches, None
        counts = [objective.count(rows) for rows in micro_batches]
        mine = torch.tensor([sum(int(each[name]) for each in counts) for name in counts[0]])
        totals = collectives.reduce(to_device(mine, self.grid.device), self.grid.group("data"))
        return micro_batches, dict(zip(counts[0], totals, strict=True))

    def evaluate(self, parts: Mapping[str, TokenStore], rule: Rule | None) -> HeldOutLoss:
        """The mean of the objective's first term over one epoch of `parts`, without dropout."""
        with self._evaluating():
            sums = {name: self._terms(*self.held_out(store, rule)) for name, store in parts.items()}
        return HeldOutLoss.of(sums)

    def held_out(self, store: TokenStore, rule: Rule | None) -> tuple[Batches, range]:
        """The batches that an evaluation of `store` reads, and their steps."""
        batches = self._recipe.batches(store, self.grid, rule, shuffle=False)
        return batches, range(batches.steps_per_epoch)

    def score(self, batch: Batch) -> None:
        """Add what `reference` lacks of a step's documents, by these weights without dropout."""
        given = self._recipe.share(batch, self.grid)
        if not any(gather_results(lambda: self.reference.lacks(given), self.grid)):
            return
        micro_batches, totals = self._split({**given, FIELD: 0.0 * given["targets"]}, step=0)
        with self._evaluating(), token_losses_of(self.stages) as losses:
            terms = self._pipeline.evaluate(micro_batches, totals)
        if "dpo" not in terms:
            raise RunError("--objective dpo needs a model whose last stage calls build.objective")
        # A pipeline that meets new shapes first tries one micro-batch.
        self.reference.add(given, losses[-len(micro_batches) :], self.grid)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        for stage in self.stages:
            stage.eval()
        with self._kernels(), self._precision():
            yield
        for stage in self.stages:
            stage.train()

    def _terms(self, batches: Batches, steps: range) -> Terms:
        sums: Terms = {}
        for index in steps:
            rows = self._recipe.share(batches.batch_at(index), self.grid)
            result = self._pipeline.evaluate(*self._split(rows, step=0))
            for name, term in result.items():
                total, count = sums.get(name, (0.0, 0.0))
                sums[name] = total + float(term.sum), count + float(term.count)
        return sums


class Learner(Forward):
    """The host runs ahead of the device for a whole step, and waits once, for the metrics."""

    def __init__(self, recipe: Recipe, grid: Grid) -> None:
        settings, model = recipe.settings, recipe.spec.model
        self.keeps_gathered = keep_gathered = _keeps_gathered(recipe, grid)
        stages = [
            stage.train() for stage in initial_stages(model, recipe.build(grid, keep_gathered))
        ]
        freeze(stages, settings.freeze)
        super().__init__(stages, recipe, grid)
        built_in = recipe.spec.optimizer is adamw
        make = OPTIMIZERS[settings.optimizer] if built_in else recipe.spec.optimizer
        self.optimizer = make(stages, grid, settings.lr, settings.weight_decay)
        if not built_in:
            with blame("the spec's optimizer", ValueError):
                check_sharded(self.optimizer, stages, grid)
        adam = {"betas": tuple(settings.betas), "eps": settings.eps} if built_in else {}
        self.learning_rate = LearningRate.of(settings, recipe.pace)
        # A checkpoint brings its own settings back, but the command's are the ones that count.
        self._groups: list[dict[str, Any]] = [
            {name: group[name] for name in ("lr", "weight_decay") if name in group} | adam
            for group in self.optimizer.param_groups
        ]
        if settings.exact:
            with self._kernels(), blame("--exact", ValueError):
                make_exact(stages, grid, self.optimizer)
        declare_reduce(stages, "sum")
        self._sum = GradientSum(stages, grid, keep_gathered=keep_gathered, all_used=model.all_used)
        self._norm = GradientNorm(stages, grid)
        self._biased = any(map(has_router_bias, stages))
        self._frozen_routers = {
            path
            for path, module in named_modules(stages)
            if isinstance(module, MoE)
            and not any(each.requires_grad for each in module.router.parameters())
        }
        self.wishes: set[str] = set()

    def gradients(self, step: int, batch: Batch, wishes: Wishes = dict) -> Totals:
        """Leave the clipped gradients on the parameters. Return the step's numbers, unread."""
        rows = self._recipe.share(batch, self.grid)
        with self._kernels(), self._precision():
            micro_batches = self._split(rows, self._recipe.first_batch + step)
            share = self._pipeline.accumulate(*micro_batches, gradients=self._sum)
        if not share:  # A bare loss may be a mean, which would count once for each micro-batch.
            raise RunError("the last stage must return its objective's Loss, and not a bare tensor")
        if taken := share.keys() & _METRICS:
            raise RunError(f"the term {taken.pop()!r} has the name of a metric: give it another")
        self._sum.finish()
        shares: dict[str, Tensor | int] = {
            "loss": share.loss,
            **{f"sum/{name}": term.sum for name, term in share.items()},
            **{f"count/{name}": term.count for name, term in share.items()},
            **{f"load/{path}": counts for path, counts in share.counts.items()},
            "squared_norm": self._norm.share(),
            **self._work(rows["segment_ids"]),
            **{f"wish/{name}": wished for name, wished in wishes().items()},
        }
        totals = sum_over_ranks(shares, self.grid)
        max_norm = self._recipe.settings.clip_norm or math.inf
        return totals | {"grad_norm": self._norm.clip_(totals.pop("squared_norm"), max_norm)}

    def _work(self, segment_ids: Tensor) -> dict[str, int]:
        """This rank's share of the step's tokens and FLOPs."""
        lengths = Documents(segment_ids).lengths if self.grid.rank("row") == 0 else []
        return {
            "tokens": sum(lengths) if self.grid.rank("pp") == 0 else 0,
            "flops": sum(self._recipe.flops(stage, lengths) for stage in self.stages),
        }

    def update(self, step: int, totals: Totals) -> float:
        """Apply the gradients, unless the step is skipped, and clear them. Return its `lr`."""
        settings, factor = self._recipe.settings, self.learning_rate.factor(step)
        for group, asked in zip(self.optimizer.param_groups, self._groups, strict=True):
            group.update(asked, lr=asked["lr"] * factor)
        finite = totals["grad_norm"].isfinite() & (not settings.skips(step))
        if self.optimizer.defaults.get("fused") and not settings.exact:
            # As under a GradScaler, the kernel itself skips the update, and the host need not wait.
            self.optimizer.found_inf = (~finite).float()  # type: ignore[attr-defined]
            self.optimizer.step()
        elif finite:
            with self._kernels():
                self.optimizer.step()
        if self._biased:
            # Counts of zero move no bias.
            counts = {
                path: load.long() * finite * (path not in self._frozen_routers)
                for path, load in named(totals, "load").items()
            }
            update_bias(self.stages, counts, settings.bias_rate, summed=True)
        self.optimizer.zero_grad()
        return settings.lr * factor

    def step(self, step: int, batch: Batch, wishes: Wishes = dict) -> dict[str, Any]:
        """Learn from this rank's rows, unless the gradient is not finite, and return metrics.

        `batch` is on the host. Afterwards `self.wishes` has the `wishes` that any rank had.
        """
        settings, start = self._recipe.settings, time.perf_counter()
        totals = self.gradients(step, batch, wishes)
        prints: dict[str, str | None] = {}
        if settings.exact:
            # How far a NaN spreads depends on the shards.
            finite = totals["grad_norm"].isfinite()
            found = fingerprint(self.stages, self.grid, gradients=True) if finite else None
            prints["grad_fingerprint"] = found
        lr = self.update(step, totals)
        if settings.exact:
            prints["fingerprint"] = fingerprint(self.stages, self.grid)
        values = read(totals)
        seconds = time.perf_counter() - start

        self.wishes = {name for name, ranks in named(values, "wish").items() if ranks}
        tokens = int(values["tokens"])
        learned = math.isfinite(values["grad_norm"]) and not settings.skips(step)
        load = {path: list(map(int, each)) for path, each in named(values, "load").items()}
        losses, first = _losses(totals, values), next(iter(named(totals, "sum")))
        if not values[f"count/{first}"]:  # A mean over nothing is not 0.
            losses |= {"loss": math.nan, first: math.nan, "no_targets": True}
        return {
            "step": step,
            **losses,
            "lr": lr,
            "tokens": tokens,
            "fill": tokens / (settings.batch_rows * settings.length),
            "tokens_per_second": tokens / seconds,
            "tflops": values["flops"] / seconds / self.grid.size("world") / 1e12,
            **({"expert_load": load} if load else {}),
            **prints,
            **({} if learned else {"skipped": True}),
        }

    def rehearse(self, step: int, batch: Batch) -> dict[str, float]:
        """The losses and the gradient's norm that `step` would report. Nothing is learned."""
        modules = [module for stage in self.stages for module in stage.modules()]
        buffers = [(m, n, x, x.clone()) for m in modules for n, x in m.named_buffers(recurse=False)]
        totals = self.gradients(step, batch)
        self.optimizer.zero_grad()
        for module, name, buffer, before in buffers:
            setattr(module, name, buffer.copy_(before))
        return _losses(totals, read(totals))


def has_router_bias(model: nn.Module) -> bool:
    routers = (module.router for module in model.modules() if isinstance(module, MoE))
    return any(isinstance(getattr(router, "bias", None), Tensor) for router in routers)


def _keeps_gathered(recipe: Recipe, grid: Grid) -> bool:
    """As set, or by the model's estimate for the rank with the least memory. All call this."""
    if grid.size("shard") == 1 or grid.size("pp") > 1:  # a pipeline's schedule decides for itself
        return False
    if recipe.settings.keep_gathered is not None:
        return recipe.settings.keep_gathered
    memory, batching = min(gather_results(lambda: free_memory(grid), grid)), recipe.batching
    if recipe.settings.exact:  # 16 bytes a parameter, gathered and again in a shard of up to half
        memory -= 24 * recipe.num_parameters() / COMFORT
    build = recipe.build(grid)
    return recipe.spec.model.fits_gathered(build, batching.rows, batching.micro_rows, memory)


def _losses(totals: Totals, values: dict[str, Any]) -> dict[str, float]:
    counts = named(values, "count")
    terms = {name: values[f"sum/{name}"] / (counts[name] or 1) for name in named(totals, "sum")}
    return {"loss": values["loss"], **terms, "grad_norm": values["grad_norm"]}
