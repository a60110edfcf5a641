"""Walking a model, or a list of its stages, under names that no layout or wrapper changes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.parametrize import is_parametrized

from shardwise.state._internals.modules import WRAPPED
from shardwise.state._parameters.declarations import Declaration, declarations
from shardwise.state._topology.grid import Grid

Model = nn.Module | Sequence[nn.Module]
Slot = tuple[nn.Module, str]  # a module, and its name for a parameter


def named_modules(model: Model) -> Iterator[tuple[str, nn.Module]]:
    """Each module once, parents first, with its path: without the prefixes of wrappers."""
    seen: set[nn.Module] = set()

    def walk(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        if module not in seen:
            seen.add(module)
            if isinstance(module, FSDPModule):
                # After a forward without a backward, it may still show its gathered copies.
                module.reshard()
            yield path, module
            for name, child in named_children(path, module):
                yield from walk(name, child)

    for stage in stages(model):
        yield from walk("", stage)


def stages(model: Model) -> Sequence[nn.Module]:
    return [model] if isinstance(model, nn.Module) else model


def named_children(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        wrapped = name in WRAPPED or isinstance(module, DistributedDataParallel)
        yield path if wrapped else join(path, name), child


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


@dataclass
class Held:
    """A parameter of this rank. Stages that each hold a copy of a tied weight share its name."""

    name: str
    parameter: nn.Parameter
    tied: bool  # whether other stages may hold copies of it
    declaration: Declaration | None = None
    slots: list[Slot] = field(default_factory=list)  # everywhere that it is held


def held_parameters(model: Model, grid: Grid | None = None) -> list[Held]:
    """Each parameter once, under the first name it has.

    Given the `grid` that the model runs on, a layer that was built without one is undeclared.
    """
    found: dict[nn.Parameter, Held] = {}
    moved: dict[nn.Module, dict[str, Declaration]] = {}
    for path, module in named_modules(model):
        declared = moved.get(module, {}) | declarations(module)
        moved |= _parametrized(module, declared)
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            tied = _is_embedding(path, module) or (name in declared and declared[name].shared)
            item = found.setdefault(parameter, Held(join(path, name), parameter, tied))
            item.declaration = item.declaration or declared.get(name)
            item.slots.append((module, name))
    return [_on(grid, item) if grid else item for item in found.values()]


def _is_embedding(path: str, module: nn.Module) -> bool:
    """Whether it is torch's or ours, and has a name that is no place in a list."""
    return hasattr(module, "padding_idx") and not any(map(str.isdigit, path.split(".")))


def _parametrized(
    module: nn.Module, declared: dict[str, Declaration]
) -> dict[nn.Module, dict[str, Declaration]]:
    """`parametrize` moves a parameter to a child, beside the modules that compute the weight."""
    lists: Any = module.parametrizations if is_parametrized(module) else {}
    moved: dict[nn.Module, dict[str, Declaration]] = {}
    for name in lists.keys() & declared.keys():
        known = declared[name]
        factor = Declaration(known.grid, partial=known.partial or known.expert)
        for child in lists[name].modules():
            own = [own for own, _ in child.named_parameters(recurse=False)]
            original = known if own == ["original"] else replace(known, init=None)
            moved[child] = dict.fromkeys(own, original if child is lists[name] else factor)
    return moved


def _on(grid: Grid, item: Held) -> Held:
    if item.declaration is None or item.declaration.grid.layout == grid.layout:
        return item
    if item.declaration.grid.size("world") == 1:
        return replace(item, declaration=None)
    raise ValueError(
        f"{item.name} was built under {item.declaration.grid.layout}, not {grid.layout}: pass the "
        "grid that the model was built on."
    )


def named_parameters(model: Model) -> list[tuple[str, nn.Parameter]]:
    """This rank's parameters, named as on one process: without the prefixes of wrappers.

    A name comes twice if two of the given stages each hold a copy of a tied weight.
    """
    return [(held.name, held.parameter) for held in held_parameters(model)]


def grid_of(model: Model) -> Grid:
    """The largest grid that a parameter was declared on, or `Grid.alone()`."""
    grids = (held.declaration.grid for held in held_parameters(model) if held.declaration)
    return max(grids, key=lambda grid: grid.size("world"), default=Grid.alone())


def one_process(held: list[Held]) -> Grid:
    """The grid of a call that was given none, unless a parameter shows that it needs one."""
    for item in held:
        spread = item.declaration is not None and item.declaration.grid.size("world") > 1
        if spread or isinstance(item.parameter, DTensor):
            raise ValueError(f"{item.name} sits on several ranks: pass the model's grid.")
    return Grid.alone()


def undeclared_parameters(model: Model) -> list[str]:
    """The names of the parameters that nothing has declared or marked."""
    return [held.name for held in held_parameters(model) if held.declaration is None]
