"""Training for a few steps on a layout and on one process, and comparing the two."""

import random
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from torch import Tensor

from shardwise import state, testing
from shardwise.packing import TokenStore
from shardwise.state import Grid
from shardwise.train._errors import RunError, blame
from shardwise.train._job.fit import baseline
from shardwise.train._step.learner import Learner
from shardwise.train._step.recipe import Recipe

# By kind, such as a step's gradients: names and tensors. A tied weight may come twice.
Record = dict[str, list[tuple[str, Tensor]]]

# With its usual 1e-8, AdamW turns a gradient that is only rounding into a step of full size.
_ADAM_EPS = 1e-4


def compare(recipe: Recipe, tolerance: float, timeout: float) -> dict[str, float]:
    """The worst difference over all ranks and steps: of the loss, of the gradient norm, and of
    each parameter's gradients and final values."""
    plain = Recipe.of(baseline(recipe.settings), recipe.spec, recipe.config)
    with TemporaryDirectory(prefix="shardwise-") as scratch:
        TokenStore.write(store := Path(scratch, "tokens"), _documents(recipe))
        if plain.layout.world_size > 1:
            expected, *_ = _on_ranks(plain, store, timeout)
        else:
            with blame("one process failed", ValueError, FloatingPointError):
                expected = _train(plain, store, Grid.alone())
        ranks = _on_ranks(recipe, store, timeout)
    return differences(expected, ranks, tolerance)


def _on_ranks(recipe: Recipe, store: Path, timeout: float) -> list[Record]:
    try:
        return testing.run(_train, recipe.layout.world_size, recipe, store, timeout=timeout)
    except testing.RankError as error:
        lines = str(error).strip().splitlines()
        cause = " ".join(dict.fromkeys([lines[0], lines[-1]]))
        raise RunError(f"{recipe.layout} failed: {cause}") from error


def differences(expected: Record, ranks: list[Record], tolerance: float) -> dict[str, float]:
    """By name, the worst over all kinds and ranks, each tensor judged against its own size."""
    worst: dict[str, float] = {}
    for kind, wanted in expected.items():
        found = (pair for record in ranks for pair in record[kind])
        for name, gap in testing.differences(found, dict(wanted), tolerance).items():
            worst[name] = max(gap, worst.get(name, 0.0))
    return worst


def _train(recipe: Recipe, store: Path, grid: Grid | None = None) -> Record:
    settings, grid = recipe.settings, grid or Grid(recipe.layout, device="cpu")
    learner = Learner(replace(recipe, settings=replace(settings, eps=_ADAM_EPS)), grid)
    testing.perturb_(learner.stages, settings.seed)
    for group in learner.optimizer.param_groups:  # for a spec's own
        if isinstance(group.get("eps"), float):
            group["eps"] = _ADAM_EPS
    pairs = settings.objective == "dpo"
    batches = recipe.batches(TokenStore(store), grid, "truncate" if pairs else None)
    for step in range(settings.steps) if pairs else ():
        learner.score(batches.batch_at(step))
    record: Record = {}
    for step in range(1, settings.steps + 1):
        totals = learner.gradients(step, batches.batch_at(step - 1))
        parameters = state.named_parameters(learner.stages)
        record[f"loss {step}"] = [("loss", totals["loss"])]
        record[f"norm {step}"] = [("gradient norm", totals["grad_norm"])]
        record[f"gradients {step}"] = _full(
            (n, p.grad) for n, p in parameters if p.grad is not None
        )
        learner.update(step, totals)
    record["weights"] = _full(x for stage in learner.stages for x in stage.named_parameters())
    # A router's bias is learned too.
    record["buffers"] = _full(x for stage in learner.stages for x in stage.named_buffers())
    return record


def _full(tensors: Iterable[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
    return [(name, state.full_tensor(tensor)) for name, tensor in tensors]


def _documents(recipe: Recipe) -> list[list[int]]:
    """Random tokens at uneven lengths, so that rows hold several documents and some padding."""
    settings, draw = recipe.settings, random.Random(recipe.settings.seed)
    longest = 2 * settings.length // 3 + 1
    return [
        draw.choices(range(recipe.config["vocab_size"]), k=draw.randint(2, longest))
        for _ in range(4 * settings.steps * settings.batch_rows)
    ]
