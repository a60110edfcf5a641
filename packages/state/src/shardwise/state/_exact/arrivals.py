"""Taking each term of a gradient before autograd or FSDP2 adds it to another in floating point."""

import weakref
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import Node

from shardwise.state._exact.account import Account
from shardwise.state._internals import autograd
from shardwise.state._parameters.model import Slot
from shardwise.state._trace.notes import hook_once, parameter_of

_HOOKED = "shardwise.exact"
_Use = tuple[int, Account, Node]  # which of a node's gradients goes to which leaf's node


def watch_leaf(leaf: Tensor, account: Account) -> None:
    """A gradient waits in `leaf.grad` until the next one comes, or until the ranks' sum.

    That also serves the zero-bubble schedules, which add to `grad` themselves.
    """
    hook_once(leaf, "exact", partial(_make_room, weakref.ref(leaf), account))


def _make_room(reference: weakref.ref[Tensor], account: Account, grad: Tensor | None) -> None:
    if grad is not None and (leaf := reference()) is not None:
        if not account.watched:
            raise ValueError(
                f"{account.name} got a gradient that no output of its exact model leads to, so its "
                "sum would depend on the layout. Call the module, and not its forward or its "
                "parts, and return tensors alone or in tuples, dicts or dataclasses."
            )
        account.take(leaf)


def watch_graph(accounts: Mapping[Slot, Account], outputs: Sequence[Node]) -> None:
    """Hook the graph of a stage's `outputs`, which read its weights from these slots."""
    # Autograd sees the parameter, its cast or its gathered copy.
    leaves = {x.fsdp.gathered() if x.fsdp else getattr(*slot): x for slot, x in accounts.items()}
    for leaf, account in leaves.items():
        account.watched |= bool(outputs)
        watch_leaf(leaf, account)
    for node in autograd.walk(outputs, inputs=autograd.all_inputs_of):
        if (uses := _separate_uses(node, leaves)) and _HOOKED not in node.metadata:  # type: ignore[operator]
            node.metadata[_HOOKED] = node.register_hook(partial(_divert, uses))  # type: ignore[index]


def _separate_uses(node: Node, leaves: Mapping[Tensor, Account]) -> list[_Use]:
    uses = []
    for index, (source, _) in enumerate(node.next_functions):
        if source and (leaf := parameter_of(source)) is not None and (account := leaves.get(leaf)):
            if autograd.is_compiled(node):
                raise ValueError(
                    f"{account.name} is used in compiled code, which can't be exact: the compiler "
                    "chooses what to fuse, and so where to round, anew for each layout."
                )
            uses += [(index, account, source)] if account.by_use else []
    return uses


def _divert(
    uses: Sequence[_Use], grads: tuple[Tensor | None, ...], _: object
) -> tuple[Tensor | None, ...]:
    """Let a backward's first term of each weight go its way, and add the others at once."""
    left, backward = list(grads), autograd.backward_id()
    for index, account, node in uses:
        if (grad := grads[index]) is None or not autograd.will_accumulate(node):
            continue
        if account.last_backward == backward and (leaf := parameter_of(node)) is not None:
            if autograd.has_foreign_hooks(leaf):
                raise ValueError(
                    f"{account.name} has a hook on its gradient, which would miss all of its uses "
                    "but one in an exact model. Change the gradient after sync_gradients."
                )
            account.add(grad, leaf)
            left[index] = None
        account.last_backward = backward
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
