"""A collate function for a `DataLoader` that samples documents."""

from collections.abc import Iterable

from shardwise.packing._batch import PackedBatch, assemble
from shardwise.packing._tokens import Document, count_tokens


def collate(
    documents: Iterable[Document], *, length: int | None = None, multiple_of: int = 1
) -> PackedBatch:
    """Pack a `DataLoader`'s samples in order: into one row, or into rows of `length` tokens.

    There is always at least one row, and it is padded until `multiple_of` divides its length.

    >>> collate([[11, 12], {"input_ids": [21]}], multiple_of=4).segment_ids
    tensor([[1, 1, 2, 0]])
    """
    documents = list(documents)
    if length is None:
        length = max(1, sum(count_tokens(*each) for each in enumerate(documents)))
    batch = PackedBatch.from_documents(documents, length)
    return (batch or assemble([[]], length, rows=[0])).pad_to_multiple(multiple_of)
