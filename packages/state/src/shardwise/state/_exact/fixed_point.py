"""Floating-point numbers as integers, which add up alike in any order."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.state import collectives
from shardwise.state._compute.precision import at_least_float32
from shardwise.state._topology.grid import Grid

# The elements that are split at a time. A CPU keeps so many in its cache.
_CHUNK_CPU, _CHUNK_GPU = 2**16, 2**26


class FixedPoint(NamedTuple):
    """Numbers up to `2**top`, as so many `digits` of `bits` each, every digit in an int64.

    Digits are added without carrying, so `63 - bits` bits are left for the number of terms. Only
    powers of two multiply here, so the last digit's rounding is the only one.
    """

    top: int
    bits: int
    digits: int

    @property
    def max_terms(self) -> int:
        return (1 << 63 - self.bits) - 1

    def holds(self, x: Tensor) -> Tensor:
        """Whether each element is in range. The digits of one that is not mean nothing."""
        return at_least_float32(x).abs() <= 2.0**self.top

    def split(self, x: Tensor) -> Iterator[Tensor]:
        """The digits of each element, the highest first."""
        rest = at_least_float32(x) * 2.0 ** (self.bits - self.top)
        for _ in range(self.digits - 1):
            digit = rest.round()
            rest.sub_(digit).mul_(2.0**self.bits)
            yield digit.long()
        yield rest.round_().long()

    def join(self, digits: Tensor) -> Tensor:
        """`[digits, ...]` to `[...]` in float64."""
        total = digits[-1].double()
        for digit in reversed(digits[:-1].unbind()):
            total.mul_(2.0**-self.bits).add_(digit.double())
        return total.mul_(2.0 ** (self.top - self.bits))


def extremes(x: Tensor) -> Tensor:
    """The least and the greatest element, if there is any. A NaN shows in both."""
    return torch.stack(x.aminmax()) if x.numel() else x.flatten()


def chunks(x: Tensor) -> tuple[Tensor, ...]:
    """Views of runs of the last dimension, so that no temporary is as large as a weight."""
    return torch.split(x, chunk_size(x), -1)


def chunk_size(x: Tensor) -> int:
    return _CHUNK_CPU if x.is_cpu else _CHUNK_GPU


_LOSSES = FixedPoint(top=64, bits=43, digits=4)


@torch.no_grad()
def exact_sum(terms: Sequence[Tensor], grid: Grid | None = None) -> Tensor:
    """Add up all data ranks' `terms` in float64, with the same bits whichever rank has which.

    It is for a few numbers of each micro-batch, such as its loss: one or more tensors of one shape
    on every rank. A sum is NaN if a term is not finite or above 2^64, or if there are 2^20 terms.
    """
    if not terms:
        raise ValueError("exact_sum needs a term on every rank: pass a zero.")
    x = torch.stack(list(terms)).double()
    # A term that is out of range counts as too many.
    counts = (~_LOSSES.holds(x)).long() * _LOSSES.max_terms + 1
    mine = torch.stack([*_LOSSES.split(x), counts]).sum(1)
    total = collectives.reduce(mine, (grid or Grid.alone()).group("data"))
    return _LOSSES.join(total[:-1]).where(total[-1] <= _LOSSES.max_terms, torch.nan)
