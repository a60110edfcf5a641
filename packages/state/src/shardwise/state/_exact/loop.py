"""Hooks on an exact model's calls and its optimizer's steps, which refuse an inexact loop."""

from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.optim import Optimizer

from shardwise.state._exact.account import Account
from shardwise.state._exact.arrivals import watch_graph
from shardwise.state._internals import autograd
from shardwise.state._parameters.model import Slot
from shardwise.state._wrappers.fsdp import gather_dtypes


def check_kernels(device: torch.device) -> None:
    if device.type != "cpu":
        if not torch.are_deterministic_algorithms_enabled():
            raise ValueError(
                "Some of a GPU's kernels add in any order. An exact model needs "
                "torch.use_deterministic_algorithms(True)."
            )
    elif torch.get_num_threads() > 1:
        raise ValueError(
            "A CPU's sums depend on the number of threads. An exact model needs "
            "torch.set_num_threads(1)."
        )


def watch_calls(root: nn.Module, accounts: Mapping[Slot, Account], device: torch.device) -> None:
    before, calls = torch.empty(0), _Calls(type(root).__name__)
    for account in accounts.values():
        account.watched = False

    def enter(*_: object) -> None:
        nonlocal before
        check_kernels(device)
        _check_casts(accounts)
        before = _generators(device)

    def leave(_: nn.Module, inputs: object, output: object) -> None:
        if not torch.equal(before, _generators(device)):
            raise ValueError(
                f"This {calls.name} draws from torch's generator, so its numbers depend on which "
                "rank has a row. Use keyed randomness, and pass key=token_keys(...)."
            )
        nodes = list(autograd.nodes_of(output))
        watch_graph(accounts, nodes)
        calls.add(nodes)

    _cache_no_casts(root)
    root.register_forward_pre_hook(enter)
    root.register_forward_hook(leave)


class _Calls:
    """Those of a module with this class `name`, of which a backward pass may reach only one."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._backward: int | None = None  # the latest pass
        self._reached: object = None

    def add(self, outputs: Iterable[Node]) -> None:
        hook = partial(self._reach, object())
        for node in outputs:
            node.register_prehook(hook)

    def _reach(self, call: object, _: object) -> None:
        backward = autograd.backward_id()
        if self._backward == backward and self._reached is not call:
            raise ValueError(
                f"One backward runs through two calls of this {self.name}, and would add their "
                "gradients in floating point. Give each micro-batch its own backward. If the calls "
                "make up one micro-batch, make them in one module's forward, and that module exact."
            )
        self._backward, self._reached = backward, call


def _cache_no_casts(root: nn.Module) -> None:
    """Uses that share autocast's cast are added in its dtype, and FSDP2's units share none."""
    cached: list[bool] = []  # the setting before each call that has begun

    def enter(*_: object) -> None:
        cached.append(torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)

    def leave(*_: object) -> None:
        if cached:  # An earlier hook may have raised.
            torch.set_autocast_cache_enabled(cached.pop())

    root.register_forward_pre_hook(enter)
    root.register_forward_hook(leave, always_call=True)


def _check_casts(accounts: Mapping[Slot, Account]) -> None:
    """FSDP2 casts the weights that a layout shards, and `WeightCasts` the others."""
    for (module, _), account in accounts.items():
        if (gathered := gather_dtypes.get(module, account.cast)) != account.cast:
            where = f"in WeightCasts to {account.cast}" if account.cast else "outside WeightCasts"
            raise ValueError(
                f"{account.name} has gather_dtype={gathered} and runs {where}, so the layout would "
                "decide how it is rounded. An exact model needs both with one dtype, or neither."
            )


def _generators(device: torch.device) -> Tensor:
    own = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return torch.cat([torch.get_rng_state(), *own])


def watch_steps(optimizer: Optimizer, accounts: Collection[Account], device: torch.device) -> None:
    unfused: list[tuple[dict[str, Any], object]] = []

    def enter(*_: object) -> None:
        check_kernels(device)
        if unsummed := [account.name for account in accounts if account.is_open]:
            raise ValueError(
                f"Part of the gradient of {unsummed[0]} is still in its exact sum: call "
                "sync_gradients before the optimizer's step, on one process too."
            )
        # A CPU's fused kernels round the last few elements of a shard in another way.
        for group in optimizer.param_groups if device.type == "cpu" else ():
            if group.get("fused"):
                unfused.append((group, group.get("foreach")))
                group.update(fused=False, foreach=True)

    def leave(*_: object) -> None:
        while unfused:
            group, foreach = unfused.pop()
            group.update(fused=True, foreach=foreach)

    optimizer.register_step_pre_hook(enter)
    optimizer.register_step_post_hook(leave)
