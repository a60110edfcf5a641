"""What the first step shows of each gradient: whether the ranks that share a row have parts of it.

The autograd graph says so where it can. Where it is hidden, as in compiled code, a declaration
or the default stands, unless the ranks' numbers contradict it.
"""

from collections import defaultdict
from collections.abc import Sequence
from enum import Enum, auto

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise.state._step.weights import Weight
from shardwise.state._topology.grid import Grid
from shardwise.state._topology.together import gather_objects
from shardwise.state._trace.arrivals import sample
from shardwise.state._trace.graph import Kind, ranks_of

_ROUNDING = 1e-3  # kernels that add in any order leave the ranks' gradients this close

_MARK = (
    "Call mark_replicated(module, grid) on their modules: with partial=True if each tp rank runs "
    "one on other tokens or features, and with whole_rows=True if it runs on gathered tokens."
)
_PROBLEMS = {
    "broken": "The gradient of {names} lacks a collective over {axis}, or passes one too many. "
    "A value that all ranks share reaches work that differs by rank through collectives.copy "
    "or all_gather, as in gather_tokens(partial=True), and only once.",
    "mixed": "{names}: used both where each {axis} rank has its own part, and where all compute "
    "the same, so no one sum is right. Count a term that all ranks compute, such as a penalty on "
    "the weights, as collectives.reduce(term / grid.size('{axis}'), grid.group('{axis}')).",
    "differs": "The {axis} ranks have different gradients for {names}, and nothing shows that they "
    "are parts of a sum. Ranks that share a row need the same rows, masks and loss. " + _MARK,
    "alike": "The {axis} ranks have the same gradients for {names}, which a sum would multiply. "
    + _MARK,
    "unmarked": "Under sp, each tp rank may see other tokens, and nothing says whether these do: "
    "{names}. " + _MARK + " Shardwise layers need only their grid= argument.",
}


class _Numbers(Enum):
    """What a comparison of the ranks' gradients says."""

    DIFFER = auto()
    ALIKE = auto()
    NOTHING = auto()  # the weight was used, but its numbers can't tell


_Evidence = set[Kind | _Numbers]
_SHOWN = {Kind.SAME, Kind.LOCAL}  # what the graph can say for sure


def survey(weights: Sequence[Weight], grid: Grid, *, under_ddp: bool) -> None:
    """Settle what can be settled of `weights`, or raise on all ranks of the stage."""
    axes = [axis for axis in ("cp", "tp") if grid.size(axis) > 1]
    mine = {axis: _evidence(weights, axis, grid, under_ddp) for axis in axes}
    everyone = gather_objects(mine, grid, "stage")

    problems: dict[tuple[str, str], list[str]] = defaultdict(list)
    verdicts = []
    for index, weight in enumerate(weights):
        partial, sure = weight.declared(), True
        for axis in axes:
            found = set().union(*(theirs[axis][index] for theirs in everyone))
            if found & _SHOWN and not (axis == "tp" and weight.split):
                partial[axis] = Kind.LOCAL in found
            elif not found:
                sure = False
            if problem := _problem(weight, axis, found, partial[axis]):
                problems[problem, axis].append(weight.name)
        verdicts.append(partial if sure else None)
    for (problem, axis), names in problems.items():
        raise ValueError(_PROBLEMS[problem].format(names=", ".join(names), axis=axis))
    for weight, verdict in zip(weights, verdicts, strict=True):
        weight.notes.partial = verdict


def refuse_local_loss(weights: Sequence[Weight], grid: Grid) -> None:
    """Raise on all ranks of the stage if those that share a row each have a loss of their own."""
    graphs = {graph for weight in weights for graph, _ in weight.notes.graphs}
    kinds = {
        axis: set().union(*(graph.loss_kinds(ranks_of(grid.group(axis))) for graph in graphs))
        for axis in ("cp", "tp")
        if grid.size(axis) > 1
    }
    local = {axis for axis in kinds if Kind.LOCAL in kinds[axis]}
    # Plain modules leave a graph only if their loss has passed a collective.
    plain = not graphs and grid.size("pp") == 1 and not any(x.held.declaration for x in weights)
    on_own_tokens = any(weight.is_used() and weight.declared()["cp"] for weight in weights)
    if "cp" in kinds and on_own_tokens and (plain or Kind.FREE in kinds["cp"]):
        local.add("cp")
    for axis in sorted(set().union(*gather_objects(local, grid, "stage"))):
        raise ValueError(
            f"Each {axis} rank has a loss of its own, on its tokens or features, and nothing shows "
            f"how those combine: a mean would count {grid.size(axis)} times. Compute the loss on "
            "grid.gather_tokens(x), sum it with collectives.reduce, or pass "
            "reduce='sum' if the losses of all ranks add up."
        )


def _problem(weight: Weight, axis: str, found: _Evidence, partial: bool) -> str | None:
    guessed = weight.held.declaration is None and not found & _SHOWN
    if Kind.BROKEN in found:
        return "broken"
    if axis == "tp" and weight.split:
        return None
    # Deeper in a model, a layer that lacks its `copy` would show as broken.
    early = Kind.EARLY in found and axis == "tp" and not weight.grid.layout.sp
    if early and not weight.declared()[axis]:
        return "broken"
    if Kind.SAME in found and (Kind.LOCAL in found or weight.expert):
        return "mixed"
    if guessed and axis == "tp" and weight.grid.layout.sp and not weight.expert:
        return "unmarked"
    if _Numbers.DIFFER in found:
        return None if partial else "differs"
    return "alike" if partial and guessed and _Numbers.ALIKE in found else None


def _evidence(weights: Sequence[Weight], axis: str, grid: Grid, under_ddp: bool) -> list[_Evidence]:
    """For each weight: its kinds in this rank's graphs, and how the ranks' gradients compare."""
    evidence = [_kinds(weight, axis) for weight in weights]
    samples = {}
    for index, (weight, found) in enumerate(zip(weights, evidence, strict=True)):
        partial = weight.held.declaration and weight.declared()[axis] and Kind.SAME not in found
        # An exact sum under FSDP2 leaves no gradient behind until it is complete.
        summed = axis in weight.reduced or bool(weight.account and weight.fsdp)
        unsampled = summed and not (weight.fsdp and weight.fsdp.ours)
        if partial or unsampled or (axis == "tp" and weight.split):
            found.update([_Numbers.NOTHING] if weight.is_used() else [])
        elif (grad := weight.notes.sample if summed else weight.current().grad) is not None:
            samples[index] = (grad if summed else sample(grad)).tolist()
    everyone = gather_objects(samples, grid, axis)
    for index in set().union(*everyone):
        by_rank = [theirs[index] for theirs in everyone if index in theirs]
        values = torch.tensor(by_rank, dtype=torch.float64, device="cpu")
        if values.any() and values.isfinite().all():
            if len(by_rank) < len(everyone) or not _alike(values):
                evidence[index].add(_Numbers.DIFFER)
            else:  # DDP has made them alike, whatever they were
                evidence[index].add(_Numbers.NOTHING if under_ddp else _Numbers.ALIKE)
    return evidence


def _kinds(weight: Weight, axis: str) -> _Evidence:
    ranks, parameter = ranks_of(weight.grid.group(axis)), weight.current()
    kinds = {kind for graph, place in weight.notes.graphs for kind in graph.kinds(place, ranks)}
    # Such a parameter scales a sharded weight: see `Weight.gradient`.
    if axis == "tp" and isinstance(parameter.grad, DTensor) and not isinstance(parameter, DTensor):
        return {Kind.LOCAL, *kinds & {Kind.BROKEN}}
    return kinds


def _alike(samples: Tensor) -> bool:
    """Whether all ranks' rows agree, in their norms and in their values."""
    parts = samples[:, :1], samples[:, 1:]
    return all((x - x[0]).abs().max() <= _ROUNDING * x.abs().max() for x in parts)
