"""Muon for the hidden matrices and AdamW for the rest, as one optimizer."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from shardwise.optim._algorithms import Algorithm, Model, choose_algorithms
from shardwise.optim._newton_schulz import COEFFICIENTS, newton_schulz
from shardwise.optim._owners import Index, Owners
from shardwise.state import Grid, local_tensor, named_parameters, param_groups
from shardwise.state.step import GradientNorm

Group = dict[str, Any]

# The factor on the learning rate, from a matrix's rows and columns.
_SCALES: dict[str, Callable[[int, int], float]] = {
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
}


class Muon(Optimizer):
    """Muon with the numbers of one process on any placement. Every rank builds and steps it.

    Each hidden matrix, and each expert's of a stack, is orthogonalized whole, on one rank.
    Embeddings, heads, routers, vectors and convolution kernels get AdamW. All state is sharded
    like its parameter. There are always three groups, some perhaps empty: Muon's, and AdamW's
    with and without weight decay.

    Args:
        model: a module or this rank's stages, already sharded. Frozen parameters are left out.
        weight_decay: decoupled, for all but biases and vectors.
        momentum, nesterov, ns_coefficients, ns_steps, adjust_lr_fn: as in `torch.optim.Muon`. The
            default scales an update to the size of AdamW's, so that one `lr` serves both.
        ns_dtype: Newton-Schulz's. By default bfloat16, or float64 for a model in float64.
        betas, eps: AdamW's.
        overrides: `"muon"` or `"adamw"` by a pattern of names, such as `{"out.*": "adamw"}`. The
            first that matches counts.
        bucket_bytes: about the most that an owner sends in one all-to-all.

    Attributes:
        algorithms: `"muon"` or `"adamw"`, by the name of each parameter that this rank trains.
        found_inf: as in torch's fused optimizers, set it to a scalar on the device, alike on all
            ranks. While that is 1, a step changes nothing, and the host need not know.
    """

    handles_shards = True
    found_inf: Tensor | None = None
    _exact = False

    def __init__(
        self,
        model: Model,
        grid: Grid | None = None,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        *,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = COEFFICIENTS,
        ns_steps: int = 5,
        ns_dtype: torch.dtype | None = None,
        adjust_lr_fn: Literal["match_rms_adamw", "original"] = "match_rms_adamw",
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        overrides: Mapping[str, Algorithm] | None = None,
        bucket_bytes: int = 256 * 2**20,
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "betas": betas,
            "eps": eps,
            "fused": True,  # The counts of steps are on the device, and `found_inf` is honoured.
        }
        _check_arguments(model, grid, defaults, ns_dtype, bucket_bytes)
        GradientNorm(model, grid)  # It refuses another grid, and stages whose names clash.
        grid = grid or Grid.alone()
        self.algorithms = choose_algorithms(model, overrides or {}, grid)
        # Two stages of one rank may each hold a copy of a tied weight.
        self._copies: dict[str, list[nn.Parameter]] = defaultdict(list)
        for name, parameter in named_parameters(model):
            if parameter.requires_grad and self.algorithms[name] == "muon":
                self._copies[name].append(parameter)
        first = {name: copies[0] for name, copies in self._copies.items()}
        self._owners = Owners(first, grid, ns_dtype, bucket_bytes)

        matrices = dict.fromkeys(x for copies in self._copies.values() for x in copies)
        rest = [[x for x in group["params"] if x not in matrices] for group in param_groups(model)]
        groups: list[Group] = [
            {"algorithm": "muon", "params": list(matrices)},
            {"algorithm": "adamw", "params": rest[0] + rest[1]},
            {"algorithm": "adamw", "params": rest[2] + rest[3], "weight_decay": 0.0},
        ]
        super().__init__(groups, defaults)

    def add_param_group(self, param_group: Group) -> None:
        """Add a group with `"algorithm": "adamw"`. Muon's matrices have their owners already."""
        if self.param_groups and param_group.get("algorithm") != "adamw":
            raise ValueError(
                "A further group must have 'algorithm': 'adamw'. To give Muon more matrices, build "
                "it again."
            )
        super().add_param_group(param_group)

    def use_exact_kernels(self) -> None:
        """From now on, give the same bits however the parameters are sharded.

        `state.make_exact` calls this. Matrices are then orthogonalized one at a time.
        """
        self._exact = True

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. Call it after `sync_gradients`."""
        with torch.enable_grad():
            loss = closure() if closure else None
        matrices, *others = self.param_groups
        if matrices["algorithm"] != "muon" or any(x["algorithm"] != "adamw" for x in others):
            raise ValueError("The loaded state is of the other algorithm: pass the same overrides.")
        with torch.no_grad():
            self._muon(matrices)
            for group in others:
                self._adamw(group)
        return loss

    def _muon(self, group: Group) -> None:
        lr, beta = float(group["lr"]), group["momentum"]
        skip = None if self.found_inf is None else self.found_inf.bool().reshape(())
        decay: Any = 1 - lr * group["weight_decay"]
        if skip is not None:
            decay = skip.new_full((), decay, dtype=torch.float64).masked_fill(skip, 1)
        moving: dict[Tensor, tuple[Tensor, Tensor]] = {}
        for parameter in group["params"]:
            if parameter.grad is not None:
                if not (state := self.state[parameter]):
                    state["momentum_buffer"] = torch.zeros_like(parameter)
                grad, average = _stack(_gradient(parameter)), _stack(state["momentum_buffer"])
                average.lerp_(grad if skip is None else average.where(skip, grad), 1 - beta)
                _stack(parameter).mul_(decay)
                moving[parameter] = grad, average

        def direction(name: str, index: Index) -> Tensor:
            # Other ranks can't know that it has no gradient, so the plan is kept, with zeros.
            if (parameter := self._copies[name][0]) not in moving:
                return torch.zeros_like(_stack(parameter)[index])
            grad, average = (x[index] for x in moving[parameter])
            return grad.lerp(average, beta) if group["nesterov"] else average

        def orthogonalize(x: Tensor) -> Tensor:
            x = x if skip is None else x.masked_fill_(skip, 0)
            iterate = partial(
                newton_schulz, coefficients=group["ns_coefficients"], steps=group["ns_steps"]
            )
            if not self._exact:
                return iterate(x)
            # Kernels are chosen by the size of a batch, and by its address.
            return torch.cat([iterate(matrix.clone()) for matrix in x.split(1)])

        for name, index, update in self._owners.map(orthogonalize, direction):
            for parameter in self._copies[name]:
                if parameter in moving:
                    scale = _SCALES[group["adjust_lr_fn"]](*parameter.shape[-2:])
                    _stack(parameter)[index].add_(update, alpha=-lr * scale)

    def _adamw(self, group: Group) -> None:
        parameters = [x for x in group["params"] if x.grad is not None]
        fused = group["fused"]  # which `make_exact` turns off on a CPU
        if not fused and self.found_inf:
            return
        for parameter in parameters:
            if not (state := self.state[parameter]):
                state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
                state |= {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}

        def kept(key: str) -> list[Tensor]:
            return [local_tensor(self.state[parameter][key]) for parameter in parameters]

        adamw(
            params=[local_tensor(x) for x in parameters],
            grads=[_gradient(x) for x in parameters],
            exp_avgs=kept("exp_avg"),
            exp_avg_sqs=kept("exp_avg_sq"),
            max_exp_avg_sqs=[],
            state_steps=kept("step"),
            fused=fused,
            found_inf=self.found_inf if fused else None,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )


def _gradient(parameter: Any) -> Tensor:
    """The part that belongs to this rank's shard."""
    grad = parameter.grad
    if isinstance(grad, DTensor) and grad.placements != parameter.placements:
        grad = grad.redistribute(placements=parameter.placements)  # torch's tp leaves some partial
    return local_tensor(grad).detach()


def _stack(x: Tensor) -> Tensor:
    """This rank's shard, as a view of `[matrices, rows, columns]`."""
    return local_tensor(x) if x.ndim == 3 else local_tensor(x)[None]


def _check_arguments(
    model: object, grid: object, settings: Group, ns_dtype: torch.dtype | None, bucket_bytes: int
) -> None:
    stages = model if isinstance(model, list | tuple) else [model]
    if not all(isinstance(stage, nn.Module) for stage in stages):
        raise TypeError("Muon takes a module or a list of stages, not their parameters or groups.")
    if not isinstance(grid, Grid | None):
        raise TypeError(f"Muon's second argument is the grid, not {grid!r}: pass lr by name.")
    given: Group = settings | {"ns_dtype": ns_dtype, "bucket_bytes": bucket_bytes}
    betas = given["betas"]
    rules = [
        *((name, given[name] >= 0, "at least 0") for name in ("lr", "weight_decay", "eps")),
        *((name, given[name] >= 1, "at least 1") for name in ("ns_steps", "bucket_bytes")),
        ("momentum", 0 <= given["momentum"] < 1, "from 0 to below 1"),
        ("betas", len(betas) == 2 and all(0 <= x < 1 for x in betas), "two, from 0 to below 1"),
        ("ns_coefficients", len(given["ns_coefficients"]) == 3, "three numbers"),
        ("adjust_lr_fn", given["adjust_lr_fn"] in _SCALES, " or ".join(map(repr, _SCALES))),
        (
            "ns_dtype",
            ns_dtype in (None, torch.bfloat16, torch.float32, torch.float64),
            "bfloat16, float32 or float64",
        ),
    ]
    for name, holds, wanted in rules:
        if not holds:
            raise ValueError(f"{name}={given[name]!r} must be {wanted}.")
