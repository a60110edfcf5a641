"""Rows of packed documents, as the tensors that a model takes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from shardwise.packing._checks import Ints, whole_number, whole_numbers

IGNORE_INDEX = -100


@dataclass(frozen=True, eq=False)
class PackedBatch:
    """Documents laid end to end in rows of one length. Every tensor is int64.

    Attributes:
        input_ids: `[batch, seq]` tokens, 0 on padding.
        segment_ids: `[batch, seq]`, 1, 2, ... for the documents of each row and 0 on padding.
        position_ids: `[batch, seq]`, counting from 0 in each document, and 0 on padding.
        targets: `[batch, seq]`, the next token of the same document, or -100 if there is none.
        rows: `[batch]`, the index of each row in the step's global batch.
    """

    input_ids: Tensor
    segment_ids: Tensor
    position_ids: Tensor
    targets: Tensor
    rows: Tensor

    def __post_init__(self) -> None:
        *per_token, rows = (tensor.shape for tensor in self._tensors())
        if len(set(per_token)) != 1 or len(per_token[0]) != 2 or rows != per_token[0][:1]:
            shapes = (f"{f.name} {list(getattr(self, f.name).shape)}" for f in fields(self))
            raise ValueError(
                "A PackedBatch needs rows of shape [batch] and every other tensor of shape "
                f"[batch, seq], got {', '.join(shapes)}."
            )

    @classmethod
    def from_documents(cls, documents: Iterable[ArrayLike], length: int) -> "PackedBatch":
        """Pack token sequences, in the order given, into rows of `length` tokens.

        A document that does not fit in the current row starts the next. Empty ones are skipped.

        >>> PackedBatch.from_documents([[11, 12, 13], [21, 22]], 6).targets
        tensor([[  12,   13, -100,   22, -100, -100]])
        """
        length = whole_number("length", length)
        contents: list[list[Ints]] = []
        free = 0
        for index, document in enumerate(documents):
            tokens = whole_numbers(f"The tokens of document {index}", document)
            if len(tokens) > length:
                raise ValueError(
                    f"Document {index} has {len(tokens)} tokens but a row holds {length}; use "
                    "longer rows, or a PackedLoader with overflow='split', 'truncate' or 'drop'."
                )
            if len(tokens) > free:
                contents.append([])
                free = length
            if len(tokens):
                contents[-1].append(tokens)
                free -= len(tokens)
        return assemble(contents, length, rows=range(len(contents)))

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> Self:
        """Return the batch with every tensor on `device`."""
        return type(self)(
            *(t.to(device=device, non_blocking=non_blocking) for t in self._tensors())
        )

    def split(self, micro_rows: int) -> list[Self]:
        """Cut the batch into views of `micro_rows` rows each; the last may have fewer."""
        micro_rows = whole_number("micro_rows", micro_rows)
        parts = (tensor.split(micro_rows) for tensor in self._tensors())
        return [type(self)(*tensors) for tensors in zip(*parts, strict=True)]

    def __len__(self) -> int:
        return len(self.rows)

    def _tensors(self) -> list[Tensor]:
        return [getattr(self, field.name) for field in fields(self)]


def assemble(contents: Sequence[Sequence[Ints]], length: int, rows: Sequence[int]) -> PackedBatch:
    """Build the batch whose row `i` holds the non-empty documents `contents[i]`, then padding."""
    shape = (len(contents), length)
    input_ids, segment_ids, position_ids = (np.zeros(shape, np.int64) for _ in range(3))
    targets = np.full(shape, IGNORE_INDEX, np.int64)
    for row, documents in enumerate(contents):
        stop = 0
        for segment, tokens in enumerate(documents, start=1):
            start, stop = stop, stop + len(tokens)
            input_ids[row, start:stop] = tokens
            segment_ids[row, start:stop] = segment
            position_ids[row, start:stop] = np.arange(len(tokens))
            targets[row, start : stop - 1] = tokens[1:]
    arrays = input_ids, segment_ids, position_ids, targets, np.array(rows, np.int64)
    return PackedBatch(*map(torch.from_numpy, arrays))
