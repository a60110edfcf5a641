"""Taking each term of a gradient before autograd or FSDP2 adds it to another in floating point."""

import weakref
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import Node

from shardwise.state._exact.account import Account
from shardwise.state._internals.autograd import (
    accumulates,
    all_inputs_of,
    is_compiled,
    nodes_of,
    walk,
)
from shardwise.state._parameters.model import Held
from shardwise.state._trace.notes import hook_once, notes

_Use = tuple[int, Account, Tensor]  # which of a node's gradients goes to which leaf


def watch_leaf(leaf: Tensor, account: Account) -> None:
    """A gradient waits in `leaf.grad` until the next one comes, or until the ranks' sum.

    That also serves the zero-bubble schedules, which add to `grad` themselves.
    """
    hook_once(leaf, "exact", partial(_make_room, weakref.ref(leaf), account))


def _make_room(reference: weakref.ref[Tensor], account: Account, grad: Tensor | None) -> None:
    if grad is not None and (leaf := reference()) is not None:
        account.take(leaf)


def watch_graph(accounts: Sequence[tuple[Held, Account]], output: object) -> None:
    """Hook the graph of a stage's `output`.

    The uses of a tied weight may lie in one graph or on several stages, and so may an expert's for
    the tokens of each source. So each of their uses is a term of its own.
    """
    leaves = {_leaf(item, account): (item, account) for item, account in accounts}
    for leaf, (_, account) in leaves.items():
        watch_leaf(leaf, account)
    for node in walk(nodes_of(output), inputs=all_inputs_of):
        if uses := _separate_uses(node, leaves):
            node.register_hook(partial(_divert, uses))


def _leaf(item: Held, account: Account) -> Tensor:
    """What autograd sees at present: the parameter, its cast, or its gathered copy."""
    return account.fsdp.gathered() if account.fsdp else getattr(*item.slots[0])


def _separate_uses(node: Node, leaves: Mapping[Tensor, tuple[Held, Account]]) -> list[_Use]:
    uses = []
    for index, (source, _) in enumerate(node.next_functions):
        if (leaf := getattr(source, "variable", None)) is None or leaf not in leaves:
            continue
        item, account = leaves[leaf]
        if is_compiled(node):
            raise ValueError(
                f"{item.name} is used in compiled code, which can't be exact: the compiler chooses "
                "what to fuse, and so where to round, anew for each layout. Leave it uncompiled."
            )
        if item.tied or (item.declaration and item.declaration.expert):
            uses.append((index, account, leaf))
    return uses


def _divert(
    uses: Sequence[_Use], grads: tuple[Tensor | None, ...], _: object
) -> tuple[Tensor | None, ...] | None:
    if not accumulates():
        return None
    left = list(grads)
    for index, account, leaf in uses:
        if (grad := grads[index]) is not None:
            account.add(grad, leaf)
            notes(leaf).used, left[index] = True, None
    return tuple(left)


@torch.no_grad()
def replace_reduction(
    accounts: Mapping[Tensor, Account], shards: Sequence[Tensor], due: bool
) -> None:
    """After the backward of the FSDP2 unit of these `shards`. `due` says if it would reduce."""
    for shard in shards:
        account = accounts[shard]
        if shard.requires_grad and (fsdp := account.fsdp):
            if (leaf := fsdp.gathered()) is not shard:
                account.take(leaf)
            if due:
                account.scatter(fsdp)
