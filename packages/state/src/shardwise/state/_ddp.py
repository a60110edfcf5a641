"""Living inside a host's `DistributedDataParallel`."""

from collections.abc import Iterator

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from shardwise.state._compat import ignore_in_ddp
from shardwise.state._model import Model, named_modules
from shardwise.state._parameters import declarations


def exclude_from_ddp(model: nn.Module) -> None:
    """Keep the weights that are split over ranks from DDP. Call it just before wrapping `model`.

    DDP would fail on them, or overwrite each rank's experts with those of rank 0. It goes on
    averaging the rest during backward; `sync_gradients(wrapped, grid, reduce="mean")` completes
    the gradients of these.
    """
    if isinstance(model, DistributedDataParallel):
        raise ValueError("This model is wrapped already: call exclude_from_ddp before DDP.")
    split = set(_split_tensors(model))
    named = (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    )
    ignore_in_ddp(model, [name for name, tensor in named if tensor in split])


def averaged_by_ddp(model: Model) -> dict[Tensor, frozenset[int]]:
    """The parameters whose gradients DDP averaged in the last backward, and over which ranks."""
    averaged: dict[Tensor, frozenset[int]] = {}
    for _, ddp in named_modules(model):
        if not isinstance(ddp, DistributedDataParallel):
            continue
        split, ranks = set(_split_tensors(ddp)), dist.get_process_group_ranks(ddp.process_group)
        for name, parameter in ddp.module.named_parameters():
            if name in ddp.parameters_to_ignore:
                continue
            if parameter in split:
                raise ValueError(
                    f"DDP averages {name}, which differs between ranks: call exclude_from_ddp on "
                    "the model before wrapping it."
                )
            if ddp.require_forward_param_sync:  # False after `no_sync`
                averaged[parameter] = frozenset(ranks)
    return averaged


def _split_tensors(model: nn.Module) -> Iterator[Tensor]:
    for module in model.modules():
        declared = declarations(module)
        for name, parameter in module.named_parameters(recurse=False):
            known = declared.get(name)
            if isinstance(parameter, DTensor):
                yield parameter
            elif known and known.private and known.grid.size("ep") > 1:
                yield parameter
                yield from module.buffers()
