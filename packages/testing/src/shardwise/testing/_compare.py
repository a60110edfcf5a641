"""Comparing a layout with one process."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from shardwise.state import (
    Grid,
    Layout,
    collectives,
    fully_shard,
    initialize,
    named_parameters,
    sync_gradients,
)
from shardwise.testing._pool import run

M = TypeVar("M", bound=nn.Module)
B = TypeVar("B")


def assert_same_as_one_process(
    build_model: Callable[[Grid], M],
    compute_loss: Callable[[M, B], Tensor],
    batch: B,
    layout: Layout | str,
    *,
    seed: int = 0,
    tolerance: float = 1e-9,
) -> None:
    """Check that a layout gives one process's initial weights, loss and gradients, on every rank.

    Each side builds the model, casts it to float64, calls `initialize`, computes the loss on its
    rows, and runs backward and `sync_gradients`. Under fsdp, a model that `build_model` has not
    sharded goes through `fully_shard` as one unit.

    Args:
        build_model: makes the model on a grid. One process gets `Grid.alone()`.
        compute_loss: maps the model and this rank's rows to a scalar, which is equal on ranks that
            share a row and sums over the data ranks to the loss of the whole batch.
        batch: a tensor, or a dict, tuple, list or dataclass of them. Each is cut along dimension 0
            over the data ranks, and cast to float64 if it is floating point.
        tolerance: the difference allowed, relative to a tensor's largest element if that exceeds 1.

    Raises:
        AssertionError: names each value that differs, with its rank and the difference.
    """
    layout = Layout.parse(layout) if isinstance(layout, str) else layout

    def step(grid: Grid) -> dict[str, Tensor]:
        model = build_model(grid).double()
        sharded = any(isinstance(module, FSDPModule) for module in model.modules())
        if grid.size("fsdp") > 1 and not sharded:
            fully_shard(model, grid)
        initialize(model, seed)
        loss = compute_loss(model, _rows_of(batch, grid))
        loss.backward()
        sync_gradients(model, grid)
        values = {"the loss": collectives.reduce(loss.detach(), grid.group("data"))}
        for name, parameter in named_parameters(model):
            values[f"the initial {name}"] = _whole(parameter)
            if parameter.grad is not None:
                values[f"the gradient of {name}"] = _whole(parameter.grad)
        return values

    with torch.random.fork_rng(devices=[]):
        expected = step(Grid.alone())
    results = run(lambda: step(Grid(layout, device="cpu")), layout.world_size)

    problems = [f"{name} is on no rank" for name in expected if all(name not in r for r in results)]
    reported = set()
    for rank, result in enumerate(results):
        for name, value in result.items():
            if name not in reported and (problem := _differs(value, expected.get(name), tolerance)):
                problems.append(f"{name} on rank {rank} {problem}")
                reported.add(name)
    if problems:
        raise AssertionError("\n  ".join([f"{layout} differs from one process:", *problems]))


def _rows_of(value: Any, grid: Grid) -> Any:
    if isinstance(value, Tensor):
        value = value.detach().to(torch.float64 if value.is_floating_point() else None, copy=True)
        return value.tensor_split(grid.data_size)[grid.data_rank] if value.ndim else value
    if isinstance(value, Mapping):
        return {name: _rows_of(item, grid) for name, item in value.items()}
    if isinstance(value, tuple | list):
        items = [_rows_of(item, grid) for item in value]
        return getattr(value, "_make", type(value))(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return dataclasses.replace(value, **_rows_of(fields, grid))
    return value


def _whole(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _differs(value: Tensor, expected: Tensor | None, tolerance: float) -> str | None:
    if expected is None:
        return "does not exist on one process"
    if value.shape != expected.shape:
        return f"has the shape {tuple(value.shape)}, not {tuple(expected.shape)}"
    if not (value.isfinite().all() and expected.isfinite().all()):
        return "is not finite, there or on one process"
    difference = float((value - expected).abs().max())
    if difference <= tolerance * max(1, float(expected.abs().max())):
        return None
    return f"is off by {difference:.3g}, with {value.norm() / expected.norm():.4g} times the norm"
