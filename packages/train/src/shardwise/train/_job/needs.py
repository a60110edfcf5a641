"""The memory that a rank needs, from the settings alone. No size makes the answer slow."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from shardwise.gpt import Block, GPTConfig
from shardwise.state import Grid, Layout, Stage
from shardwise.train._plan.memory import COMFORT, memory_of
from shardwise.train._plan.model import Model
from shardwise.train._plan.workload import Workload
from shardwise.train._schedules import schedule_of
from shardwise.train._spec.batches import PackedBatches
from shardwise.train._spec.gpt import GPTModel
from shardwise.train._spec.optimizers import adamw
from shardwise.train._step.recipe import Recipe

# Of the activations that the layers state, the part that is sure to be held. Their figures are
# tested to within a fifth, and the compiler may recompute instead of saving.
_SURE, _SURE_COMPILED = 3 / 4, 1 / 3
_DEEP, _SAMPLE = 256, 8  # layers for each pipeline rank


class Held(NamedTuple):
    """Lower bounds on the bytes of a pipeline rank, as a mean over the ranks that share its stages.

    Attributes:
        weights: its parameters. `unsplit` is those of all these ranks, each counted once.
        activations: what autograd saves, at its peak.
    """

    unsplit: float = 0
    weights: float = 0
    activations: float = 0

    def peak(self, recipe: Recipe) -> dict[str, float]:
        """By name, the most that the rank is sure to have on its device at one time."""
        spec, batching, weights = recipe.spec, recipe.batching, self.weights
        # Somebody's own model or optimizer may leave most parameters alone, too.
        if spec.optimizer is not adamw or not spec.model.all_used or recipe.settings.freezes:
            return {"weights": weights, "activations": self.activations}
        copies = 2 if recipe.settings.optimizer == "adamw" else 1
        moments = copies * weights * (recipe.settings.last_step > 1)
        earlier_gradients = weights * (
            batching.rows > batching.micro_rows and recipe.layout.pp == 1
        )
        state = "weights, gradients and optimizer state"
        forward = {state: weights + moments + earlier_gradients, "activations": self.activations}
        peaks = [{state: 4 * weights}, forward]
        if recipe.settings.exact:
            sums = weights * (2 if recipe.settings.dtype == "float64" else 4)
            peaks.append({state: weights + moments, "exact sums": sums})
        return max(peaks, key=lambda parts: sum(parts.values()))


def least_held(recipe: Recipe) -> list[Held]:
    """For each pipeline rank. A model that can't be built holds nothing: `Recipe.of` says why."""
    for field in ("num_layers", "mtp_depth"):
        depth = recipe.config.get(field)
        if isinstance(depth, int) and depth > _DEEP * recipe.layout.pp:
            with suppress(ValueError, TypeError):  # as when the config names later layers
                return _extrapolated(recipe, field)
    with suppress(ValueError, TypeError):
        return _held(recipe)
    return [Held()]


def ample(recipe: Recipe) -> float:
    """Bytes of a device that should do for any rank, or infinity if the planner can't tell."""
    layout = recipe.layout
    if recipe.settings.exact:
        return math.inf
    if (work := workload_of(recipe)) and not work.length % layout.length_multiple:
        with suppress(ValueError, TypeError):
            if not (model := Model(work)).refusal(layout):
                kept = layout.pp > 1 or bool(recipe.settings.keep_gathered)
                ranks = model.ranks(layout)
                return max(memory_of(work, layout, x, kept).total for x in ranks) / COMFORT
    return math.inf


def _extrapolated(recipe: Recipe, field: str) -> list[Held]:
    """To build every layer could take hours, so go on as two shallow models begin."""
    sample = _SAMPLE * recipe.layout.pp
    few, more = (_held(replace(recipe, config=recipe.config | {field: n * sample})) for n in (1, 2))
    further = recipe.config[field] // sample - 1
    return [
        Held(*(x + further * (y - x) for x, y in zip(*pair, strict=True)))
        for pair in zip(few, more, strict=True)
    ]


def _held(recipe: Recipe) -> list[Held]:
    if work := workload_of(recipe):
        with suppress(TypeError):  # The block states no cost.
            return list(_planned(recipe, work))
    return list(_weighed(recipe))


def workload_of(recipe: Recipe) -> Workload | None:
    """What to ask the planner, if it knows the step. A flag or an optimizer's factory may freeze
    layers, which then save less, and somebody's own rows may be shorter than `--length`."""
    settings, spec, batching = recipe.settings, recipe.spec, recipe.batching
    kind = spec.model
    if (
        type(kind) is not GPTModel
        or settings.freezes
        or spec.optimizer is not adamw
        or spec.batches is not PackedBatches
    ):
        return None
    config = GPTConfig.from_dict(recipe.config)
    if config.positions == "learned" and settings.length > (config.max_positions or 0):
        return None  # The trainer's model refuses that.
    return Workload(
        config,
        settings.length,
        batching.rows * recipe.layout.data_size,
        batching.micro_rows,
        settings.dtype,
        settings.schedule,
        settings.recompute,
        Block if kind.block is Block else partial(kind.block, context=settings.context),
    )


def _planned(recipe: Recipe, work: Workload) -> Iterator[Held]:
    """An even share of what each stage would hold on one rank. Replicas and padding only add."""
    layout, schedule = recipe.layout, schedule_of(work.schedule, recipe.layout.pp)
    sure = _SURE_COMPILED if recipe.settings.compile else _SURE
    for share, load, dense, experts in Model(work).ranks(Layout(pp=layout.pp), every=True):
        elements = dense.gathered / (layout.stage_size // layout.dp)
        elements += experts.gathered / _most_shards(layout)
        waiting = schedule.in_flight(work.micro_batches(layout), layout.pp, share.index)
        yield Held(
            work.stored * (dense.gathered + experts.gathered),
            work.stored * elements,
            sure * waiting * load.saved / (layout.cp * layout.tp),
        )


def _weighed(recipe: Recipe) -> Iterator[Held]:
    """The parameters of any model, as if the layout split every one of them."""
    layout = recipe.layout
    build = recipe.build(Grid.preview(pipeline := Layout(pp=layout.pp)))
    holders = pipeline.stage_ranks(build.chunks, build.placement)
    sizes = [0] * layout.pp
    for index, rank in enumerate(holders):
        with torch.device("meta"):
            stage = recipe.spec.model.stage(build, Stage(index, len(holders)))
            build.adapt([stage], build.grid)
        sizes[rank] += sum(parameter.nbytes for parameter in stage.parameters())
    return (Held(size, size / _most_shards(layout)) for size in sizes)


def _most_shards(layout: Layout) -> int:
    """The most ways that a parameter is split within a stage: only an expert's is over dp."""
    return min(layout.stage_size, layout.stage_size // layout.dp * layout.ep * layout.etp)
