"""Running steps of an exact run again, to find the first whose bits are not those it logged."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from shardwise.checkpoint import CheckpointError, TensorReader
from shardwise.data import DataError
from shardwise.state import Grid, together
from shardwise.train._errors import RunError, blame
from shardwise.train._job.device import best_device, choose_device, local_ranks
from shardwise.train._job.effects import check_flags
from shardwise.train._job.model import choose_model
from shardwise.train._job.reference import KeptReference
from shardwise.train._job.source import require_parts
from shardwise.train._ranks.launch import on_ranks, running_ranks
from shardwise.train._run.folder import RunFolder
from shardwise.train._run.record import RunRecord
from shardwise.train._run.resume import Request
from shardwise.train._run.tokens import Tokens, documents_of
from shardwise.train._saved.room import check_processes
from shardwise.train._settings import Settings, StrPath
from shardwise.train._spec.batches import Batches
from shardwise.train._spec.model import Config
from shardwise.train._spec.spec import TrainSpec, load_spec
from shardwise.train._step.learner import FINGERPRINTS, Learner
from shardwise.train._step.recipe import Recipe, parse_layout
from shardwise.train._terminal import say

_COMPARED = ("lr", "tokens", "loss", *FINGERPRINTS)  # in the order of cause and effect
_Lines = Mapping[int, Mapping[str, Any]]  # metrics, by step


class Replay(NamedTuple):
    """What `replay` has found.

    Attributes:
        steps: Those that ran again. If one differs from the run's, it is the last.
        difference: A sentence on how it does, or None.
    """

    steps: range
    difference: str | None


@blame(None, DataError, CheckpointError)
def replay(
    out: StrPath,
    first: int,
    last: int | None = None,
    *,
    layout: str | None = None,
    schedule: str | None = None,
    recompute: str | None = None,
    device: str | None = None,
    timeout: float = Settings.timeout,
    spec: TrainSpec | str | None = None,
) -> Replay:
    """Run steps `first` to `last` of a run with `exact=True` again, and compare their fingerprints.

    It starts at the last checkpoint before `first`, or else at a run's random initial weights.
    Nothing of the run changes, and it may still be training.

    Args:
        last: By default the last step that the run has logged.
        layout: With the run's tp, cp and etp; by default the run's. Its ranks are started on this
            machine, unless this process is one of them: then every rank makes the call.
        schedule, recompute, device, timeout: As in `Settings`.
        spec: A `TrainSpec`, or its `FILE.py:NAME`.
    """
    folder, request = RunFolder(out), Request.of(Settings(out=out))
    if (record := request.saved) is None:
        raise RunError(f"there is no saved run in {folder.path}")
    reference = spec if isinstance(spec, str) else None
    spec = load_spec(spec) if isinstance(spec, str) else spec or TrainSpec()
    require_parts(spec, record.at(first))
    model, saved = choose_model(request, spec), folder.manager(record).steps()
    start = max((step for step in saved if step < first), default=0)
    seeded = record.settings["lora_rank"] or not model.fine_tunes
    if not start and (not seeded or record.settings["objective"] == "dpo"):
        raise RunError(
            f"{folder.path} has no checkpoint before step {first}: give --from {saved[0] + 1} or "
            "more"
        )
    logged = _logged(folder, start, first, last)
    _check_parts(spec, record, logged)

    layout = layout or record.at(max(logged)).settings["layout"]
    given = {"layout": layout, "schedule": schedule, "recompute": recompute, "device": device}
    asked: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    asked |= {"compile": False, "timeout": timeout}
    firsts = {start + 1} | {x["last"] + 1 for x in record.earlier}
    recipes = {
        step: replace(_recipe(record.at(step), asked, spec, model.config), pretrained=model.weights)
        for step in firsts & logged.keys()
    }
    ranks, recipe = running_ranks(), recipes[start + 1]
    check_processes(local := local_ranks() if ranks else recipe.layout.world_size)
    # A rank that lacks its GPU joins all the same, so that the others hear of it.
    where = (best_device if ranks else choose_device)(recipe.settings.device, local)
    work = partial(_on_rank, _Task(folder, record, recipes, logged))
    return on_ranks(work, recipe.layout, where, timeout=timeout, spec=reference)


def _logged(folder: RunFolder, start: int, first: int, last: int | None) -> _Lines:
    """The metrics of the steps to run, which are those after `start`."""
    lines = {line["step"]: line for line in folder.read_metrics()}
    reached = max(lines, default=0)
    if not 0 < (last := reached if last is None else last) <= reached:
        raise RunError(f"there is no step {last} in {folder.metrics}, which ends at {reached}")
    if not 0 <= first <= last:
        raise RunError(f"--from {first} must be from 0 to the last step to replay, {last}")
    for step in (steps := range(start + 1, last + 1)):
        if step not in lines:
            raise RunError(f"{folder.metrics} has lost step {step}")
        if "fingerprint" not in lines[step]:
            raise RunError(f"step {step} has no fingerprint, since it ran without --exact")
    return {step: lines[step] for step in steps}


def _check_parts(spec: TrainSpec, record: RunRecord, steps: Iterable[int]) -> None:
    """A resume may have added or dropped a part of the spec, and one replay has one spec."""
    given = spec.own_parts()
    for step in steps:
        if (own := list(record.at(step).own)) != given:
            was, now = (" and ".join(parts) or "none" for parts in (own, given))
            raise RunError(
                f"the spec's own part was {was} at step {step}, and is now {now}: replay the steps "
                "of one spec at a time, with that spec"
            )


def _recipe(record: RunRecord, asked: dict[str, Any], spec: TrainSpec, config: Config) -> Recipe:
    """That of `record` with the settings that are `asked`, if they leave its bits alone."""
    settings = Settings(**record.settings | asked)
    if changes := replace(record, settings=settings.to_dict()).inexact_changes(record):
        raise RunError(f"--layout {settings.layout} has other bits: {'; '.join(changes)}")
    settings = replace(settings, layout=str(parse_layout(settings.layout, running_ranks())))
    recipe = Recipe.of(settings, spec.for_objective(settings), config)
    check_flags(recipe, asked)
    return replace(recipe, pace=record.pace, first_batch=record.first_batch)


@dataclass(frozen=True)
class _Task:
    folder: RunFolder
    record: RunRecord
    recipes: Mapping[int, Recipe]  # by the step from which each holds
    logged: _Lines


@blame(None, DataError, CheckpointError)
def _on_rank(task: _Task, grid: Grid) -> Replay:
    steps = range(min(task.logged), max(task.logged) + 1)
    start, recipe = steps.start - 1, task.recipes[steps.start]
    tell = say if grid.rank("world") == 0 else lambda line: None
    origin = f"the checkpoint of step {start}" if start else "the initial weights"
    tell(f"Replaying steps {steps[0]} to {steps[-1]} at {recipe.layout}, from {origin}.")
    learner = Learner(recipe, grid)
    with together(grid):
        batches = _batches(task, recipe, grid)
    if start:
        manager = task.folder.manager(task.record)
        state = {"model": recipe.stored(learner.stages), "optimizer": learner.optimizer}
        manager.load(state | {"loader": batches}, start)
        if recipe.settings.objective == "dpo":
            ahead = range(recipe.first_batch + start, recipe.first_batch + steps[-1])
            weights = TensorReader(manager.path(start), prefix="model")
            kept = KeptReference(task.folder, task.record, learner)
            kept.extend([(batches, ahead)], weights, keep=False)
    for step in steps:
        if step in task.recipes and step != steps.start:
            learner = _resumed(learner, task.recipes[step])
        metrics = learner.step(step, batches.batch_at(recipe.first_batch + step - 1))
        if difference := _difference(metrics, task.logged[step]):
            return Replay(range(steps.start, step + 1), difference)
        tell(f"step {step}: {metrics['fingerprint']}, as in the run")
    return Replay(steps, None)


def _resumed(before: Learner, recipe: Recipe) -> Learner:
    """What the run had when it resumed with other settings. That checkpoint may be gone."""
    learner = Learner(recipe, before.grid)
    for part, old in zip(recipe.stored(learner.stages), recipe.stored(before.stages), strict=True):
        part.load_state_dict(old.state_dict())
    learner.optimizer.load_state_dict(before.optimizer.state_dict())
    learner.reference = before.reference
    return learner


def _batches(task: _Task, recipe: Recipe, grid: Grid) -> Batches:
    record, parts = task.record, []
    weights = {name: weight for name, weight, _ in record.settings["sources"]}
    for key, name in ({f"sources/{name}": name for name in weights} or {"data": ""}).items():
        tokens = Tokens.open(task.folder.path / record.stores[key], recipe.config["vocab_size"])
        parts.append(replace(tokens, name=name, weight=weights.get(name, 1.0)))
    return recipe.batches(documents_of(parts), grid, record.overflow)


def _difference(metrics: Mapping[str, Any], logged: Mapping[str, Any]) -> str | None:
    found = {name: metrics[name] for name in _COMPARED}
    # The log has null for what is not finite.
    found["loss"] = found["loss"] if math.isfinite(found["loss"]) else None
    unequal = [name for name in _COMPARED if found[name] != logged[name]]
    return "; ".join(f"{x} was {logged[x]} and is now {found[x]}" for x in unequal) or None
