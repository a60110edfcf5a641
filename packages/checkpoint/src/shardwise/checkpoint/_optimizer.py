"""Optimizer state and settings by parameter name, since positions differ between layouts."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import Optimizer

from shardwise.checkpoint._errors import CheckpointError, listing
from shardwise.checkpoint._manifest import Manifest, StoredTensor
from shardwise.checkpoint._values import decode

# These list a group's members or pick its kernels, so they belong to the job that loads.
_NOT_SETTINGS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}

Group = dict[str, Any]


class NamedOptimizer:
    """An optimizer under `name`, with the names of the state's tensors by their `id`."""

    def __init__(self, name: str, optimizer: Optimizer, names: Mapping[int, list[str]]) -> None:
        self._name = name
        self._optimizer = optimizer
        self._names = names
        self._loaded_state: dict[torch.Tensor, dict[str, Any]] = {}
        self._loaded_settings: dict[int, Group] = {}
        for index, group in enumerate(optimizer.param_groups):
            for parameter in group["params"]:
                if id(parameter) not in names:
                    raise CheckpointError(
                        f"group {index} of {name} has a parameter of shape {list(parameter.shape)} "
                        "that is nowhere else in the state, and so has no name; add its module"
                    )

    def entries(self) -> Iterator[tuple[str, Any]]:
        """The tensors and values to save."""
        for index, parameter, name in self._parameters():
            yield f"{self._name}.settings.{name}", _settings(self._optimizer.param_groups[index])
            for key, item in self._optimizer.state.get(parameter, {}).items():
                if not isinstance(key, str) or "." in key:
                    raise CheckpointError(
                        f"{self._name} keeps state under {key!r}; keys must be strings with no dot"
                    )
                yield f"{self._name}.state.{name}.{key}", item

    def prepare(self, manifest: Manifest) -> Iterator[tuple[str, Any]]:
        """The tensors to fill and the values to expect. The optimizer changes only in `commit`."""
        keys = defaultdict(list)
        for entry in (*manifest.tensors, *manifest.values):
            owner, _, key = entry.rpartition(".")
            keys[owner].append(key)

        first_names: dict[int, str] = {}
        for index, parameter, name in self._parameters():
            entry = f"{self._name}.settings.{name}"
            yield entry, None
            if entry not in manifest.values:
                continue  # If the load allows that, the parameter keeps its state.
            settings = decode(manifest.values[entry])
            self._set_group(index, settings, name, first_names.setdefault(index, name))

            state = self._loaded_state.setdefault(parameter, {})
            for key in keys[f"{self._name}.state.{name}"]:
                entry = f"{self._name}.state.{name}.{key}"
                if entry in manifest.values:
                    state[key] = decode(manifest.values[entry])
                elif key not in state:
                    stored = _cast_with(
                        parameter, manifest.tensors.get(name), key, manifest.tensors[entry]
                    )
                    state[key] = self._tensor_for(index, parameter, key, stored)
                yield entry, state[key]

    def commit(self) -> None:
        """Hand the optimizer what was loaded.

        Its own `load_state_dict` would cast each state tensor to its parameter's dtype.
        """
        for parameter, state in self._loaded_state.items():
            self._optimizer.state.pop(parameter, None)
            if state:
                self._optimizer.state[parameter] = state

        groups = self._optimizer.param_groups
        before = [_settings(group) for group in groups]
        for index, group in enumerate(groups):
            loaded = self._loaded_settings.get(index, {})
            settings = loaded if group["params"] else self._borrowed(index, before)
            for key, value in settings.items():
                if isinstance(group.get(key), torch.Tensor):
                    group[key].copy_(torch.tensor(value, dtype=group[key].dtype))
                else:
                    group[key] = value

    def _parameters(self) -> Iterator[tuple[int, torch.Tensor, str]]:
        """Each parameter with the index of its group, once for each of its names."""
        for index, group in enumerate(self._optimizer.param_groups):
            for parameter in group["params"]:
                for name in self._names[id(parameter)]:
                    yield index, parameter, name

    def _set_group(self, index: int, settings: Group, name: str, first_name: str) -> None:
        first = self._loaded_settings.setdefault(index, settings)
        if differences := [
            f"{key} {first.get(key)} and {settings.get(key)}"
            for key in first | settings
            if first.get(key) != settings.get(key)
        ]:
            raise CheckpointError(
                f"{first_name} and {name} share group {index} of {self._name}, but were saved with "
                f"{listing(differences)}; put them in separate groups"
            )
        built = _settings(self._optimizer.param_groups[index])
        if foreign := built.keys() & self._optimizer.defaults.keys() - settings.keys():
            raise CheckpointError(
                f"{self._name} was saved without the settings {listing(sorted(foreign))} that "
                f"{type(self._optimizer).__name__} has; build the optimizer that was saved"
            )

    def _borrowed(self, index: int, before: list[Group]) -> Group:
        """Settings for an empty group: each from a group that agreed with it before the load."""
        borrowed: Group = {}
        for other, settings in self._loaded_settings.items():
            for key, value in settings.items():
                if before[other].get(key) == before[index].get(key):
                    borrowed.setdefault(key, value)
        return borrowed

    def _tensor_for(
        self, index: int, parameter: torch.Tensor, key: str, stored: StoredTensor
    ) -> torch.Tensor:
        """Memory for one state tensor, placed as the optimizer's first step would place it."""
        held = self._optimizer.state.get(parameter, {}).get(key)
        if isinstance(held, torch.Tensor) and (held.dtype, held.shape) == stored[:2]:
            return held
        if key != "step" and stored.shape == parameter.shape:
            return torch.empty_like(parameter, dtype=stored.dtype)
        if not stored.shape:
            group = self._optimizer.param_groups[index]
            on_device = group.get("fused") or group.get("capturable")
            return torch.empty(
                (), dtype=stored.dtype, device=parameter.device if on_device else "cpu"
            )
        whole = torch.empty(stored.shape, dtype=stored.dtype, device=parameter.device)
        if isinstance(parameter, DTensor):
            mesh = parameter.device_mesh
            return DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim)
        return whole


def _cast_with(
    parameter: torch.Tensor, saved: StoredTensor | None, key: str, stored: StoredTensor
) -> StoredTensor:
    """State that had the `saved` parameter's dtype takes that of `parameter`. Counters do not."""
    counter = key == "step" or (parameter.ndim > 0 and not stored.shape)
    if counter or saved is None or stored.dtype != saved.dtype:
        return stored
    return stored._replace(dtype=parameter.dtype)


def _settings(group: Group) -> Group:
    return {
        key: value.tolist() if isinstance(value, torch.Tensor) else value
        for key, value in group.items()
        if key not in _NOT_SETTINGS
    }
