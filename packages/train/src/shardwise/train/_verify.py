"""Training for a few steps on a layout and on one process, and comparing the two."""

import math
import random
from collections import defaultdict
from dataclasses import replace

from torch import Tensor

from shardwise import state, testing
from shardwise.gpt import GPTConfig
from shardwise.packing import PackedLoader
from shardwise.state import Grid
from shardwise.train._batches import Cut
from shardwise.train._errors import RunError, blame
from shardwise.train._job import Recipe, check_model, parse_layout
from shardwise.train._settings import Settings
from shardwise.train._trainer import Trainer

# By name: what each step, and each copy of a tied weight, gave.
Record = dict[str, list[tuple[str, Tensor]]]


def recipe_of(settings: Settings, config: GPTConfig) -> Recipe:
    """What `train` would run from seeded weights, or the `RunError` that it would raise."""
    layout = parse_layout(settings, None)
    cut = Cut.choose(settings, layout)
    check_model(settings, config, layout)
    return Recipe(settings, config, layout, cut, from_pretrained=False)


def compare(recipe: Recipe, timeout: float) -> dict[str, float]:
    """The worst difference over all ranks and steps: of the loss, of the gradient norm, and of
    each parameter's gradients and final values."""
    plain = replace(
        recipe.settings, layout="dp=1", micro_rows=None, context="gather", recompute=None
    )
    with blame("one process failed", ValueError, FloatingPointError):
        expected = _train(recipe_of(plain, recipe.config), Grid.alone())
    try:
        ranks = testing.run(_train, recipe.layout.world_size, recipe, timeout=timeout)
    except testing.RankError as error:
        lines = str(error).strip().splitlines()
        cause = " ".join(dict.fromkeys([lines[0], lines[-1]]))
        raise RunError(f"{recipe.layout} failed: {cause}") from error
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


def _train(recipe: Recipe, grid: Grid | None = None) -> Record:
    settings, grid = recipe.settings, grid or Grid(recipe.layout, device="cpu")
    trainer = Trainer(recipe, grid)
    loader = PackedLoader(
        _documents(settings, recipe.config),
        settings.length,
        settings.batch_rows,
        data_rank=grid.data_rank,
        data_size=grid.data_size,
        seed=settings.seed,
        epochs=None,
    )
    record: Record = defaultdict(list)
    for step in range(1, settings.steps + 1):
        totals = trainer.gradients(step, next(loader))
        values = [("loss", totals["loss"]), ("gradient norm", totals["grad_norm"])]
        for name, value in values + [
            (n, p.grad) for n, p in state.named_parameters(trainer.stages) if p.grad is not None
        ]:
            record[name].append((f"step {step}", state.full_tensor(value)))
        trainer.update(step, totals)
    for stage in trainer.stages:
        # With the buffers, as a router's bias is learned too.
        for name, value in (*stage.named_parameters(), *stage.named_buffers()):
            record[name].append(("end", state.full_tensor(value)))
    return dict(record)


def _documents(settings: Settings, config: GPTConfig) -> list[list[int]]:
    """Random tokens at uneven lengths, so that rows hold several documents and some padding."""
    draw = random.Random(settings.seed)
    longest = 2 * settings.length // 3 + 1
    return [
        draw.choices(range(config.vocab_size), k=draw.randint(2, longest))
        for _ in range(4 * settings.steps * settings.batch_rows)
    ]
