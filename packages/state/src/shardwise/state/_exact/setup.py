"""Making a model exact, or refusing it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol, runtime_checkable
from weakref import WeakSet

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from shardwise.state._exact.account import Account, account_of
from shardwise.state._exact.arrivals import replace_reduction, watch_leaf
from shardwise.state._exact.loop import check_kernels, watch_calls, watch_steps
from shardwise.state._internals.fsdp import instead_of_reducing, sharded_parameters
from shardwise.state._loss.reduction import declare_reduce
from shardwise.state._parameters.model import (
    Held,
    Model,
    held_parameters,
    named_modules,
    one_process,
    stages,
)
from shardwise.state._parameters.shards import local_tensor
from shardwise.state._topology.grid import Grid
from shardwise.state._topology.together import together
from shardwise.state._trace.notes import notes
from shardwise.state._wrappers.fsdp import callable_modules

_exact: WeakSet[nn.Module] = WeakSet()  # stages


@runtime_checkable
class _Adapts(Protocol):
    """A module or an optimizer that has another way to compute, whose bits no layout changes."""

    def use_exact_kernels(self) -> None: ...


def make_exact(model: Model, grid: Grid | None, optimizer: Optimizer | None) -> None:
    """Give a model's steps the same bits under any dp, fsdp, ep, pp, schedule and recomputation.

    Call it on all ranks, once the model is sharded and initialized, and before a `GradientSum` is
    built. `sync_gradients`, `clip_grad_norm_` and a `Pipeline`'s results are exact from then on.
    Give each micro-batch a backward of its own, on the same rows in every layout and with their
    share of the step's loss. A gradient is NaN if one of its terms is above 2^20.

    Args:
        optimizer: the model's, or None if it will not be trained. On a CPU it steps unfused.

    Raises:
        ValueError: on all ranks, naming what can't be exact.
    """
    held = held_parameters(model, grid)
    grid = grid or one_process(held)
    modules = {module: path for path, module in named_modules(model)}
    device = held[0].parameter.device if held else grid.device
    sharded = sharded_parameters(modules)
    adapted = {x for module in modules if isinstance(module, _Adapts) for x in module.parameters()}
    with together(grid):
        if is_exact(model):
            raise ValueError("This model is exact already: call make_exact once.")
        if not all(x.ours for x in sharded.values()):
            raise ValueError("An exact model is sharded by state.fully_shard, and not by torch's.")
        _check_modules(modules)
        _check_parameters(held, adapted, grid)
        check_kernels(device)
        for part in (*modules, optimizer):
            if isinstance(part, _Adapts):
                part.use_exact_kernels()

    accounts: dict[Tensor, Account] = {}
    for item in held:
        x = item.parameter
        account = Account(item.name, local_tensor(x), sharded.get(x), item.tied or x in adapted)
        accounts[x] = notes(x).account = account
        watch_leaf(x, account)
    instead_of_reducing(modules, lambda shards, due: replace_reduction(accounts, shards, due))
    for root in (root for stage in stages(model) for root in callable_modules(stage)):
        slots = {x.slots[0]: accounts[x.parameter] for x in held_parameters(root)}
        watch_calls(root, slots, device)
    if optimizer:
        watch_steps(optimizer, accounts.values(), device)
    declare_reduce(model, "sum")
    _exact.update(stages(model))


def is_exact(model: Model) -> bool:
    """Whether `make_exact` was called on it."""
    return any(stage in _exact for stage in stages(model))


def check_accounts(model: Model, held: Sequence[Held]) -> None:
    """Raise if an exact model has a parameter whose gradient would be left out of its sums."""
    for item in held if is_exact(model) else ():
        if not account_of(item.parameter):
            raise ValueError(
                f"{item.name} is newer than make_exact. Call that last, once the model is "
                "complete, sharded and initialized."
            )


def _check_modules(modules: Mapping[nn.Module, str]) -> None:
    for module, path in modules.items():
        if isinstance(module, DistributedDataParallel):
            raise ValueError("DDP sums in floating point. Leave it out: sync_gradients sums too.")
        if getattr(module, "track_running_stats", False):
            raise ValueError(f"{path} keeps running statistics, which depend on a rank's rows.")


def _check_parameters(held: Sequence[Held], adapted: Collection[Tensor], grid: Grid) -> None:
    for item in held:
        name, x, known = item.name, item.parameter, item.declaration
        if x.is_meta:
            raise ValueError(f"{name} is on the meta device: call make_exact after initialize.")
        if x.requires_grad and x.itemsize < 4:
            raise ValueError(
                f"An update of {name} in {x.dtype} is rounded by its place in the shard. Keep it "
                "in float32, and compute on WeightCasts."
            )
        if known and known.expert and grid.size("experts") > 1 and x not in adapted:
            raise ValueError(
                f"{name} is an expert's outside an MoE of Shardwise's, so it gets the tokens of "
                "several ranks in one matmul, which can't be exact. Drop ep and etp."
            )
