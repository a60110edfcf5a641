"""Initial values that are the same in every layout."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise.state._keyed import assign_sites
from shardwise.state._model import (
    Model,
    held_parameters,
    join,
    named_children,
    named_modules,
    stages,
)
from shardwise.state._parameters import fill_
from shardwise.state._random import digest
from shardwise.state._shards import copy_shard_, from_local


@torch.no_grad()
def initialize(model: Model, seed: int, *, device: torch.device | str | None = None) -> None:
    """Give a model its initial values, bit for bit the same in every layout.

    Each value follows from `seed`, the parameter's name and its global index, and a rank makes
    only its shard. Somebody else's modules are reset by their own `reset_parameters`, run whole on
    the CPU under a seed that follows from their path; those without one keep their values.
    Random layers without a site get their path. torch's generator is left as it was.

    Args:
        device: where tensors on the meta device go; by default that of the model's grid.
    """
    assign_sites(model)
    held = held_parameters(model)
    if device is None:
        grids = (item.declaration.grid for item in held if item.declaration)
        device = next((grid.device for grid in grids if grid.device.type != "meta"), None)
    device = torch.device(device or "cpu")

    done: set[Tensor] = set()
    for item in held:
        if item.declaration and item.declaration.init:
            _materialize_(item.parameter, device)
            fill_(item.parameter, item.declaration, digest(seed, item.name))
            done.add(item.parameter)
    for stage in stages(model):
        for path, module in _outermost_resettable("", stage):
            _reset_whole(path, module, seed, device, done)

    for path, module in named_modules(model):
        for name, tensor in _own_tensors(module):
            if tensor.is_meta:
                raise _unfilled(join(path, name), module)


def _outermost_resettable(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    if _reset_method(module):
        yield path, module
    else:
        for name, child in named_children(path, module):
            yield from _outermost_resettable(name, child)


def _reset_whole(
    root: str, module: nn.Module, seed: int, device: torch.device, done: set[Tensor]
) -> None:
    """Reset `module`, children first, on whole stand-ins for its tensors, and keep our shards.

    A `reset_parameters` may reach into the children, and would draw other values for a shard.
    """
    modules = [(join(root, path) if path else root, child) for path, child in named_modules(module)]
    slots = [(path, child, *own) for path, child in modules for own in _own_tensors(child)]
    stand_ins = {tensor: _stand_in(tensor, tensor in done) for *_, tensor in slots}
    try:
        for _, child, name, tensor in slots:
            setattr(child, name, stand_ins[tensor])
        for path, child in reversed(modules):
            if reset := _reset_method(child):
                with torch.random.fork_rng(devices=[]), torch.device("cpu"):
                    torch.default_generator.manual_seed(digest(seed, path))
                    reset()
        values = [getattr(child, name) for _, child, name, _ in slots]
    finally:
        for _, child, name, tensor in slots:
            setattr(child, name, tensor)

    for (path, child, name, tensor), value in zip(slots, values, strict=True):
        if tensor not in done:
            if tensor.is_meta and value.isnan().any():
                raise _unfilled(join(path, name), child)
            _materialize_(tensor, device)
            copy_shard_(tensor, value)
            done.add(tensor)


def _stand_in(tensor: Tensor, discarded: bool) -> Tensor:
    if discarded or tensor.is_meta:
        # NaN shows what reset_parameters leaves untouched.
        blank = torch.nan if tensor.is_floating_point() else 0
        device = "meta" if discarded else "cpu"
        whole = torch.full(tensor.shape, blank, dtype=tensor.dtype, device=device)
    else:
        whole = (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).to(
            "cpu", copy=True
        )
    return nn.Parameter(whole, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else whole


def _materialize_(tensor: Tensor, device: torch.device) -> None:
    """Give a meta tensor memory. Unlike `to_empty`, this keeps ties, and an optimizer's hold."""
    if not tensor.is_meta:
        return
    real: Tensor
    if isinstance(tensor, DTensor):
        local = torch.empty_like(tensor.to_local(), device=device)
        real = from_local(local, tensor.device_mesh, tensor.placements, tensor.shape)
    else:
        real = torch.empty_like(tensor, device=device)
    if isinstance(tensor, nn.Parameter):
        real = nn.Parameter(real, tensor.requires_grad)
    vars(real).update(vars(tensor))
    torch.utils.swap_tensors(tensor, real)


def _own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]


def _reset_method(module: nn.Module) -> Callable[[], object] | None:
    # Wrappers forward attributes to what they wrap, so ask the class. nn.MultiheadAttention and
    # nn.Transformer spell it with an underscore.
    names = [
        name for name in ("reset_parameters", "_reset_parameters") if hasattr(type(module), name)
    ]
    return getattr(module, names[0]) if names else None


def _unfilled(name: str, module: nn.Module) -> ValueError:
    return ValueError(
        f"{name} is on the meta device and nothing gives it a value. Give "
        f"{type(module).__name__} a reset_parameters() that fills it, or build it on a real device."
    )
