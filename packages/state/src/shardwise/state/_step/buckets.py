"""All-reducing gradients in buckets, which leave while backward goes on."""

from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from shardwise.state._internals.tensors import foreach_copy_
from shardwise.state._step.weights import Sum, Weight
from shardwise.state._topology.grid import Grid

_MAX_PACKED = 8  # buckets on their way, each of which is a copy of its gradients


class _Message(NamedTuple):
    flat: Tensor
    packed: list[Tensor]  # the gradients that `flat` is a copy of; none if it is one itself
    work: Any
    later_axes: list[str]


class Buckets:
    """Some parameters' sums. Buckets leave in a fixed order, so that all ranks' messages match."""

    def __init__(self, parts: Sequence[Sum], grid: Grid, bucket_bytes: int) -> None:
        self.parts, self._grid = parts, grid
        self._filled: list[Weight] = []  # with zeros, as they had no gradient
        # Backward reaches parameters in about the reverse of their order in the model.
        self._buckets = _fill([part for part in parts[::-1] if part.axes], bucket_bytes)
        self._hooks: list[RemovableHandle] = []
        self._missing: list[int] = []  # by bucket, the gradients that backward has yet to give
        self._sent = 0
        self._messages: deque[_Message] = deque()
        self.begun = False

    def before_backward(self, last: bool) -> None:
        """During the `last` backward, send each bucket as soon as it is complete."""
        if self.begun:
            raise ValueError("The step's last backward has run: call finish before another.")
        if not last:
            return
        self.begun = True
        self._missing = [len(bucket) for bucket in self._buckets]
        self._hooks = [
            part.weight.current().register_post_accumulate_grad_hook(
                partial(self._arrive, index, part)
            )
            for index, bucket in enumerate(self._buckets)
            for part in bucket
        ]

    def _arrive(self, index: int, part: Sum, _: Tensor) -> None:
        if index < self._sent:
            raise ValueError(
                f"{part.weight.name} got a gradient after its sum had begun. Only one backward may "
                "be the last, and a checkpoint in it needs use_reentrant=False."
            )
        self._missing[index] -= 1
        while self._sent < len(self._buckets) and not self._missing[self._sent]:
            self._send_next()

    def send_all(self) -> list[Weight]:
        """Send the rest. Return the weights for which this step has had to send zeros."""
        self.begun = True
        while self._sent < len(self._buckets):
            self._send_next()
        return self._filled

    def finish(self) -> None:
        """Send the rest, wait for all, and be ready for the next step."""
        self.send_all()
        for part in self.parts:
            if not part.axes:
                part.summand()  # which is the whole sum
        while self._messages:
            self._receive()
        for hook in self._hooks:
            hook.remove()
        self._hooks, self._filled, self._sent, self.begun = [], [], 0, False

    @torch.no_grad()
    def _send_next(self) -> None:
        while sum(bool(message.packed) for message in self._messages) >= _MAX_PACKED:
            self._receive()
        bucket = self._buckets[self._sent]
        self._filled += [x.weight for x in bucket if not x.weight.is_used()]
        gradients = [part.summand() for part in bucket]
        # An all-reduce of a tensor that is not contiguous would sum the wrong memory.
        packed = [] if len(gradients) == 1 and gradients[0].is_contiguous() else gradients
        flat = torch.cat([x.flatten() for x in packed]) if packed else gradients[0]
        axis, *later_axes = bucket[0].axes
        work = dist.all_reduce(flat, group=self._grid.group(axis), async_op=True)
        self._messages.append(_Message(flat, packed, work, later_axes))
        self._sent += 1

    def _receive(self) -> None:
        flat, packed, work, later_axes = self._messages.popleft()
        work.wait()  # on a GPU it is the stream that waits, and not the host
        for axis in later_axes:
            dist.all_reduce(flat, group=self._grid.group(axis))
        if packed:
            totals = zip(flat.split([x.numel() for x in packed]), packed, strict=True)
            foreach_copy_(packed, [total.view_as(x) for total, x in totals])


def _fill(parts: Sequence[Sum], bucket_bytes: int) -> list[list[Sum]]:
    """Buckets of one dtype and the same axes, in the order of their last parts.

    Ranks with uneven shards fill them alike, or they would send them at different moments.
    """
    buckets: list[list[int]] = []
    filling: dict[object, tuple[list[int], int]] = {}
    for index, part in enumerate(parts):
        kind = (part.weight.current().dtype, *part.axes)
        bucket, size = filling.get(kind, ([], 0))
        if not bucket or size + part.weight.nbytes > bucket_bytes:
            bucket, size = [], 0
            buckets.append(bucket)
        bucket.append(index)
        filling[kind] = bucket, size + part.weight.nbytes
    return [[parts[index] for index in bucket] for bucket in sorted(buckets, key=max)]
