"""Tokens with all that their experts need, as the rows of one tensor for one collective."""

from typing import NamedTuple

import torch
from torch import Tensor


class Message(NamedTuple):
    """It is packed in the dtype of `x`. Integers go byte by byte, which even bfloat16 holds."""

    x: Tensor  # [tokens, d_model]
    weights: Tensor  # [tokens, top_k]
    choices: Tensor  # [tokens, top_k]
    key: Tensor | None  # [tokens]

    def pack(self) -> Tensor:
        """`[tokens, width]`, differentiable in `x` and `weights`."""
        integers = [self.choices] if self.key is None else [self.choices, self.key[:, None]]
        parts = [self.x, self.weights, *map(_to_bytes, integers)]
        return torch.cat([part.to(self.x.dtype) for part in parts], dim=1)

    def unpack(self, rows: Tensor) -> "Message":
        """The inverse of `pack`, for any rows of messages like this one."""
        top_k = self.choices.shape[1]
        widths = [self.x.shape[1], top_k, top_k * self.choices.dtype.itemsize]
        x, weights, choices, key = rows.split([*widths, rows.shape[1] - sum(widths)], dim=1)
        return Message(
            x.contiguous(),
            weights.to(self.weights.dtype),
            _from_bytes(choices, self.choices.dtype),
            None if self.key is None else _from_bytes(key, self.key.dtype)[:, 0],
        )


def _to_bytes(x: Tensor) -> Tensor:
    flat = x.clone(memory_format=torch.contiguous_format).flatten()
    return flat.view(torch.uint8).view(x.shape[0], x.shape[1] * x.dtype.itemsize)


def _from_bytes(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.detach().to(torch.uint8, memory_format=torch.contiguous_format).view(dtype)
