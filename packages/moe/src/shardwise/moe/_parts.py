"""Building the router and the experts from whatever classes a user passes."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from shardwise.state import Grid, mark_replicated, undeclared_parameters


def accepted(factory: Callable[..., nn.Module], options: dict[str, Any]) -> dict[str, Any]:
    """Those of `options` that `factory` takes, without the Nones, so that a partial's own hold."""
    if isinstance(factory, nn.Module):
        raise TypeError("router and experts take a class or a partial of one, not a module.")
    names = inspect.signature(factory).parameters
    takes_any = any(name.kind is name.VAR_KEYWORD for name in names.values())
    return {
        name: value
        for name, value in options.items()
        if value is not None and (takes_any or name in names)
    }


def declare(router: nn.Module, experts: nn.Module, grid: Grid) -> None:
    """Each tp rank shows the parts other tokens, which their plain parameters can't know."""
    if grid.size("experts") > 1 and (names := undeclared_parameters(experts)):
        raise ValueError(
            f"Under {grid.layout}, nothing says which ranks hold the experts' {', '.join(names)}. "
            "Use add_parameter(..., split={'ep': 0}) or ModuleExperts, or call "
            "mark_replicated(module, grid, partial=True) if every rank has the same."
        )
    mark_replicated(router, grid, partial=True)
    mark_replicated(experts, grid, partial=True)
