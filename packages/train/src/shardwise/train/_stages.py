"""Build one rank's part of the model."""

import math
from functools import partial
from typing import Any

import torch
from torch import nn

from shardwise.gpt import GPT, Block, load_pretrained
from shardwise.moe import MoE, Route
from shardwise.pipeline import stage_placement
from shardwise.state import Grid, fully_shard, initialize
from shardwise.train._errors import blame
from shardwise.train._job import Recipe, schedule_of
from shardwise.train._settings import parameter_dtype


def build_stages(recipe: Recipe, grid: Grid) -> list[GPT]:
    """This rank's stages, sharded, with the weights of step 0, or any for a resume to replace."""
    settings = recipe.settings
    chunks, order = stage_placement(schedule_of(settings.schedule, recipe.layout.pp).name)
    context: Any = settings.context
    options: dict[str, Any] = {
        "dtype": getattr(torch, parameter_dtype(settings.dtype)),
        "block": partial(Block, context=context),
        "recompute": settings.recompute,
    }
    if recipe.from_pretrained:
        options |= {"placement": order, "seed": settings.seed, **settings.overrides}
        with blame(f"--model {settings.model}", Exception):
            loaded = load_pretrained(settings.model, grid, chunks=chunks, **options)
        stages = loaded if isinstance(loaded, list) else [loaded]
    else:
        stages = GPT.stages(recipe.config, grid, chunks, order, device="meta", **options)
        fully_shard(stages, grid, [unit for stage in stages for unit in stage.units()])
        initialize(stages, settings.seed)

    for stage in stages:
        stage.train()
        for module in stage.modules():
            if isinstance(module, MoE):
                module.router.register_forward_hook(_without_nan)
        if settings.compile:
            for block in stage.units():
                block.compile()  # type: ignore[no-untyped-call, unused-ignore]
    return stages


def _without_nan(router: nn.Module, inputs: object, route: Route) -> Route:
    """Turn a router's NaN into infinity, which reaches the gradient's norm and so every rank.

    On NaN, an `MoE` raises on some ranks only, and the others would wait for them in mid-step.
    """
    choices, *scores, logits = route
    weights, probabilities = (x.masked_fill(x.isnan(), math.inf) for x in scores)
    return Route(choices, weights, probabilities, logits)
