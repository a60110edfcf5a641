"""The nesting of a state, which its dotted names do not tell, and a state rebuilt from it."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from shardwise.checkpoint._manifest import Manifest


def rebuilt(name: str, structure: Any, held: Any, manifest: Manifest) -> Any:
    """A state to load into, nested as `structure`. It keeps the tensors of `held` that fit."""
    if isinstance(structure, dict):
        items = held if isinstance(held, Mapping) else {}
        keys = items if _is_share(items, structure) else structure
        return {k: rebuilt(f"{name}.{k}", structure[k], items.get(k), manifest) for k in keys}
    if isinstance(structure, list | tuple):
        items = dict(enumerate(held)) if isinstance(held, list | tuple) else {}
        parts = [rebuilt(f"{name}.{i}", x, items.get(i), manifest) for i, x in enumerate(structure)]
        if len(items) == len(parts) and hasattr(held, "_make"):
            return held._make(parts)
        return type(structure)(parts)
    if (stored := manifest.tensors.get(name)) is None:
        return None if name in manifest.values else held
    if isinstance(held, torch.Tensor) and held.shape == stored.shape and held.numel():
        return held
    device = held.device if isinstance(held, torch.Tensor) else "cpu"
    return torch.empty(stored.shape, dtype=stored.dtype, device=device)


def _is_share(held: Mapping[Any, Any], structure: dict[Any, Any]) -> bool:
    """Whether `held` looks like one stage's tensors, whose other names are for other ranks."""
    several = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    tensors = bool(held) and all(isinstance(item, torch.Tensor) for item in held.values())
    return several and tensors and held.keys() < structure.keys()
