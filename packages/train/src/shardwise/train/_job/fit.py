"""Refusing a job that can't fit, before anything is allocated or launched.

Only a lower bound refuses a job, and only against all the memory there is, free or not. The way
out is held to the opposite standard: the planner's full estimate, with room to spare.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from statistics import fmean
from typing import Any, NamedTuple

from shardwise.state import Layout
from shardwise.train._errors import RunError
from shardwise.train._job.device import Device, best_device
from shardwise.train._job.needs import ample, least_held, workload_of
from shardwise.train._plan.sizes import size_text
from shardwise.train._settings import Settings, flag
from shardwise.train._spec.batches import PackedBatches
from shardwise.train._spec.custom import CustomModel
from shardwise.train._spec.model import Config
from shardwise.train._spec.spec import TrainSpec
from shardwise.train._step.micro_batches import MicroBatching
from shardwise.train._step.recipe import Recipe, parse_layout
from shardwise.train._step.usage import gpu_memory, host_memory

# Bytes of the host's. A rank shares the code of torch with the others, but not its objects, unless
# it was forked as those of `verify` are. A token has four int64 fields in a batch, and a key.
PROCESS_BYTES, _FORKED, _TOKEN = 128 * 2**20, 8 * 2**20, 5 * 8
_AMPLE_PROCESS, _AMPLE_TOKEN = 512 * 2**20, 32 * 8

_PROCESSES, _BATCHES = "the ranks' processes", "batches"
_SEEDED, _RECORDS = "the full model that a rank seeds its weights from", "the tensors to compare"
# By the largest part, if no flags are known to be enough.
_ADVICE = {
    _PROCESSES: "Use a --layout with fewer ranks, or more machines",
    _BATCHES: "Use less of --batch-rows or --length",
    _SEEDED: "Use CustomModel(..., meta=True), which needs none",
    _RECORDS: "Use fewer --steps, or a smaller model",
    "activations": "Use less of --batch-rows or --length, or a smaller model",
}
_SMALLER = "Use a smaller model, or shard it over more machines: `shardwise plan` tells how many"
# `plan` takes every weight to train, and would ask for far more.
_SMALLER_FROZEN = "Use a smaller model, or shard it over more devices, as with --layout fsdp=N"
_SHALLOWER = "Use a smaller model, as with --set num_layers=2"

Changes = dict[str, Any]  # of the settings
Parts = dict[str, float]  # bytes, by what they are for


class Demand(NamedTuple):
    """What must be in the host's memory, or in one GPU's, at one time."""

    parts: Parts
    on_gpu: bool = False

    @property
    def needed(self) -> float:
        return sum(self.parts.values())

    @property
    def capacity(self) -> float:
        return gpu_memory() if self.on_gpu else host_memory()

    def __str__(self) -> str:
        notable = {name: size for name, size in self.parts.items() if size >= self.needed / 20}
        parts = [f"{size_text(size)} for {name}" for name, size in notable.items()]
        uses = f" ({'; '.join(parts)})" if len(parts) > 1 else f" for {''.join(notable)}"
        memory, owner = ("a GPU's memory", "each") if self.on_gpu else ("memory", "this machine")
        needed, capacity = size_text(self.needed), size_text(self.capacity)
        return f"needs at least {needed} of {memory}{uses}, but {owner} has {capacity}"


def check_fit(
    settings: Settings, spec: TrainSpec, config: Config, device: Device, local_ranks: int
) -> None:
    """Raise `RunError` if this machine can't hold its `local_ranks` of the job.

    Call it before `Recipe.of`, which builds the model, however long that takes.
    """
    recipe = _draft(settings, spec, config)
    if not (short := _unmet(_train_demands(recipe, device, local_ranks))):
        return
    ranks = recipe.layout.world_size

    def should_fit(other: Recipe) -> bool:
        local = other.layout.world_size if local_ranks == ranks else local_ranks
        where = best_device(settings.device, local) if local != local_ranks else device
        if where.type != device.type and settings.device != "auto":
            return False
        return not _unmet(_train_demands(other, where, local)) and _is_ample(other, where, local)

    layouts = [recipe.layout, Layout(fsdp=ranks)]
    if local_ranks == ranks:
        more = (Layout(fsdp=2**n) for n in range(4, 0, -1) if 2**n > ranks)
        on_gpus = [x for x in more if best_device(settings.device, x.fsdp).type == "cuda"]
        layouts += [Layout(), *on_gpus[::-1]]
    steps: list[Changes] = [{}, {"micro_rows": 1}, {"micro_rows": 1, "recompute": "block"}]
    same_curve = [{"layout": str(layout)} | step for layout, step in product(layouts, steps)]
    smaller = _SMALLER_FROZEN if settings.freezes else _SMALLER
    way_out = _way_out(recipe, should_fit, same_curve) or _advice(short, smaller)
    where = f"on {device}, " if device.shortage else ""
    raise RunError(f"{where}this job {short}. {way_out}")


def check_verify_fit(settings: Settings, spec: TrainSpec, config: Config) -> None:
    """`check_fit` for `verify`, which trains on one process and then on the layout, on the CPU."""
    recipe = _draft(settings, spec, config)
    if not (short := _unmet(_verify_demands(recipe))):
        return

    def should_fit(other: Recipe) -> bool:
        if _unmet(_verify_demands(other)):
            return False
        # The records are sent to this process, by way of a pickle.
        ranks, full = other.layout.world_size, sum(held.unsplit for held in least_held(other))
        records = (3 * ranks + 1) * (other.settings.steps + 1) * full
        steps = ample(_alone(other)) + ranks * ample(other)
        return records + steps + (ranks + 1) * _AMPLE_PROCESS <= host_memory()

    way_out = _way_out(recipe, should_fit, [{}]) or _advice(short, _SHALLOWER)
    raise RunError(f"verify {short}. {way_out}")


def baseline(settings: Settings) -> Settings:
    """The run that `verify` compares with: on one process, but for what exact bits depend on."""
    if settings.exact:
        given = parse_layout(settings.layout)
        dp = given.etp // math.gcd(given.etp, given.cp * given.tp)
        least = Layout(dp=dp, cp=given.cp, tp=given.tp, sp=given.sp, etp=given.etp)
        return replace(settings, layout=str(least), recompute=None)
    return replace(settings, layout="dp=1", micro_rows=None, context="gather", recompute=None)


def _draft(settings: Settings, spec: TrainSpec, config: Config) -> Recipe:
    """A recipe whose model has not been checked against its layout."""
    layout = parse_layout(settings.layout)
    rows = MicroBatching.of(settings, layout)
    return Recipe(settings, spec.for_config(config), config, layout, rows)


def _alone(recipe: Recipe) -> Recipe:
    return _draft(baseline(recipe.settings), recipe.spec, recipe.config)


def _unmet(demands: Iterator[Demand]) -> Demand | None:
    return next((demand for demand in demands if demand.needed > demand.capacity), None)


def _train_demands(recipe: Recipe, device: Device, ranks: int) -> Iterator[Demand]:
    # First, as a layout with that many stages would be slow to work out.
    yield Demand(processes := {_PROCESSES: float(ranks * PROCESS_BYTES)})
    stages = least_held(recipe)
    peaks = sorted((held.peak(recipe) for held in stages), key=lambda parts: sum(parts.values()))
    # Among several machines, this one may have the lightest stages.
    peaks = peaks if ranks == recipe.layout.world_size else peaks[:1]
    if device.type == "cuda":
        yield Demand(peaks[-1], on_gpu=True)
    on_host = _times(ranks, peaks) if device.type == "cpu" else {}
    yield Demand(on_host | _batches(recipe, ranks) | processes)
    if type(model := recipe.spec.model) is CustomModel and not model.meta:
        # The stages' sum would count a tied weight twice.
        yield Demand(on_host | {_SEEDED: max(held.unsplit for held in stages)} | processes)


def _verify_demands(recipe: Recipe) -> Iterator[Demand]:
    ranks, steps = recipe.layout.world_size, recipe.settings.steps
    yield Demand(processes := {_PROCESSES: float(PROCESS_BYTES + ranks * _FORKED)})
    plain = _alone(recipe)
    [alone], stages = least_held(plain), least_held(recipe)
    # A record has each step's full gradients and the last weights, of which the model may still
    # own one set each. The first record stays while the ranks run.
    trained = recipe.spec.model.all_used and "optimizer" not in recipe.spec.own_parts()
    trained = trained and not recipe.settings.lora_rank
    earlier = (steps - 1) * trained
    first = {_RECORDS: earlier * alone.unsplit, _PROCESSES: PROCESS_BYTES}
    yield Demand(alone.peak(plain) | _batches(plain, 1) | first)
    records = (steps * trained + 1) * alone.unsplit
    records += earlier * ranks * fmean(held.unsplit for held in stages)
    peaks = _times(ranks, [held.peak(recipe) for held in stages])
    yield Demand(peaks | _batches(recipe, ranks) | {_RECORDS: records} | processes)


def _times(ranks: int, peaks: Sequence[Parts]) -> Parts:
    """The sum over `ranks` ranks, of which equally many have each of `peaks`."""
    names = dict.fromkeys(name for parts in peaks for name in parts)
    return {name: ranks * fmean(parts.get(name, 0) for parts in peaks) for name in names}


def _batches(recipe: Recipe, ranks: int) -> Parts:
    """Nothing for somebody's own, whose rows may be shorter."""
    tokens = ranks * recipe.batching.rows * recipe.settings.length
    return {_BATCHES: _TOKEN * tokens} if recipe.spec.batches is PackedBatches else {}


def _is_ample(recipe: Recipe, device: Device, ranks: int) -> bool:
    tokens, held = recipe.batching.rows * recipe.settings.length, ample(recipe)
    # A save copies the weights and AdamW's two moments to the host, each shard once.
    saved = 3 * sum(stage.unsplit for stage in least_held(recipe)) / recipe.layout.world_size
    each = _AMPLE_PROCESS + _AMPLE_TOKEN * tokens + saved + (held if device.type == "cpu" else 0)
    on_device = device.type == "cpu" or held < gpu_memory()
    return on_device and ranks * each + _AMPLE_PROCESS <= host_memory()


def _way_out(
    recipe: Recipe, should_fit: Callable[[Recipe], bool], same_curve: Sequence[Changes]
) -> str | None:
    """The first flags that should fit: one of `same_curve` alone, or else with a smaller batch."""
    settings = recipe.settings

    def fits(changes: Changes) -> bool:
        try:
            other = _draft(replace(settings, **changes), recipe.spec, recipe.config)
        except RunError:  # too few rows for the schedule
            return False
        return workload_of(other) is not None and should_fit(other)

    def candidates() -> Iterator[Changes]:
        yield from same_curve
        # The size that is further out of the ordinary gives way first.
        excess = {x: getattr(settings, x) / getattr(Settings, x) for x in ("batch_rows", "length")}
        for changes, name in product(same_curve, sorted(excess, key=lambda x: -excess[x])):
            size = getattr(Settings, name)
            if size < getattr(settings, name) and fits(changes | {name: size}):
                while fits(changes | {name: 2 * size}):
                    size *= 2
                yield changes | {name: size}

    if (found := next(filter(fits, candidates()), None)) is None:
        return None
    current = vars(settings) | {"layout": str(recipe.layout)}
    flags = (f"{flag(name)} {value}" for name, value in found.items() if value != current[name])
    return f"It should fit with {' '.join(flags)}"


def _advice(short: Demand, for_weights: str) -> str:
    weights = sum(size for name, size in short.parts.items() if name not in _ADVICE)
    largest = max(short.parts, key=short.parts.__getitem__)
    return for_weights if weights > short.capacity else _ADVICE.get(largest, for_weights)
