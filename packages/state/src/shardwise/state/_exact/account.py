"""A parameter's gradient as a sum of integers, to which each backward pass adds a term."""

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise.state._exact.fixed_point import FixedPoint, chunks, extremes
from shardwise.state._internals.compat import reduce_scatter_single
from shardwise.state._internals.fsdp import Sharded
from shardwise.state._parameters.shards import local_tensor, placed_like
from shardwise.state._trace.arrivals import was_summed
from shardwise.state._trace.notes import notes

# The scale is a constant, so no layout, resume or spike of the loss can change it. It takes a
# million terms of up to 1e6, and rounds none that a float32 above 1.2e-13 can hold.
GRADIENTS = FixedPoint(top=20, bits=43, digits=2)


class Account:
    """What has arrived of a parameter's gradient in this step.

    A sum is `[digits, elements + 1]`. Its last column counts the terms, and one that is out of
    range or not finite counts as too many: so the ranks that add up their sums all learn of it.

    Attributes:
        by_use: each use is a term, and not each backward. The uses of a tied weight may lie in one
            graph or on several stages, and so may those of an expert for each source's tokens.
        last_backward: the last pass in which such a use had a gradient.
        watched: whether the hooks on the model's calls have seen a graph.
        cast: the dtype of the `WeightCasts` that the model is in now, even if that spares it.
    """

    def __init__(self, name: str, shard: Tensor, fsdp: Sharded | None, by_use: bool) -> None:
        self.name, self.fsdp, self.by_use = name, fsdp, by_use
        self.last_backward: int | None = None
        self.watched = True
        self.cast: torch.dtype | None = None
        self._shape, self._device = shard.shape, shard.device
        self._sum: Tensor | None = None  # kept from step to step, since new pages are slow
        self._gathered: Tensor | None = None  # of the terms that FSDP2 has yet to scatter
        self.is_open = False

    def total(self) -> Tensor:
        """The sum for this rank's shard, to which those of other ranks may be added in place."""
        if self._sum is None:
            self._sum = self._zeros(self._shape)
        self.is_open = True
        return self._sum

    @torch.no_grad()
    def add(self, grad: Tensor, leaf: Tensor) -> None:
        """Add one term, which is a gradient of `leaf`."""
        term = local_tensor(placed_like(grad, leaf, self.name)).flatten()
        total = self._gathered_total(self.fsdp) if self.fsdp else self.total()
        for part, sums in zip(chunks(term), chunks(total[:, :-1]), strict=True):
            for row, digit in zip(sums, GRADIENTS.split(part), strict=True):
                row.add_(digit)
        fits = GRADIENTS.holds(extremes(term)).all()
        total[0, -1].add_((~fits).long() * GRADIENTS.max_terms + 1)

    def take(self, leaf: Tensor) -> None:
        """Move the term that backward has left in `leaf.grad` here, before the next is added."""
        if (grad := leaf.grad) is None:
            return
        if was_summed(grad):
            raise ValueError(
                f"{self.name} still has its gradient of the step before, to which an exact sum "
                "can't add: call zero_grad() in each step, and leave set_to_none=True."
            )
        leaf.grad = None
        self.add(grad, leaf)

    def scatter(self, fsdp: Sharded) -> None:
        """Do for the integers what FSDP2 would for floats. Collective over its shards."""
        whole, self._gathered = self._gathered_total(fsdp), None
        ranks, dim = fsdp.group.size(), fsdp.dim + 1
        values = whole[:, :-1].unflatten(1, fsdp.shape)
        if missing := -values.shape[dim] % ranks:
            values = F.pad(values, (0, 0) * (values.ndim - 1 - dim) + (0, missing))
        shards = values.unflatten(dim, (ranks, -1)).movedim(dim, 0)
        message = torch.cat([shards.flatten(2), whole[:, -1:].expand(ranks, -1, -1)], 2)
        mine = torch.empty_like(message[0])
        reduce_scatter_single(mine, message.flatten(0, 1), group=fsdp.group)
        padded = mine[:, :-1].unflatten(1, shards.shape[2:])
        total = self.total()
        total[:, :-1].add_(padded.narrow(dim, 0, self._shape[fsdp.dim]).flatten(1))
        total[:, -1].add_(mine[:, -1])

    def close(self, gradient: Tensor, factor: float) -> None:
        """End the step, and fill this rank's `gradient` with `factor` times the complete sum."""
        total, self.is_open = self.total(), False
        counted = total[0, -1] <= GRADIENTS.max_terms
        scale = total.new_full((), factor, dtype=torch.float64).where(counted, torch.nan)
        values = gradient.contiguous().view(-1)
        for part, digits in zip(chunks(values), chunks(total[:, :-1]), strict=True):
            part.copy_(GRADIENTS.join(digits).mul_(scale))
            digits.zero_()
        total[:, -1].zero_()
        if not gradient.is_contiguous():
            gradient.copy_(values.view_as(gradient))

    def _gathered_total(self, fsdp: Sharded) -> Tensor:
        if self._gathered is None:
            self._gathered, self.is_open = self._zeros(fsdp.shape), True
        return self._gathered

    def _zeros(self, shape: torch.Size) -> Tensor:
        size = GRADIENTS.digits, shape.numel() + 1
        return torch.zeros(size, dtype=torch.int64, device=self._device)


def account_of(parameter: Tensor) -> Account | None:
    """That of a parameter, or of a cast of it, after `make_exact`."""
    account: Account | None = notes(parameter).account
    return account
