"""Pack a stream of any size, a buffer of documents at a time."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Self

from shardwise.packing._batch import PackedBatch, assemble
from shardwise.packing._checks import whole_number, whole_numbers
from shardwise.packing._plan import Overflow, RowPlan, Strategy, plan_from, plan_rows
from shardwise.packing._tokens import Document, Tokens, read_tokens


def plan_stream(
    lengths: Iterable[int],
    capacity: int,
    overflow: Overflow = "error",
    *,
    strategy: Strategy = "best_fit",
    buffer: int = 10_000,
) -> Iterator[RowPlan]:
    """Yield a plan for each `buffer` documents, so that memory does not grow with the stream.

    Document indices count from the start of the stream. The rest is as in `plan_rows`.

    >>> [list(plan) for plan in plan_stream(iter([3, 2, 4, 1]), 5, buffer=2)]
    [[[0, 1]], [[2, 3]]]
    """
    plan_rows([], capacity, overflow, strategy=strategy)  # Refuse bad settings before any reading.
    stream, buffer = iter(lengths), whole_number("buffer", buffer)
    buffers = iter(lambda: list(islice(stream, buffer)), [])
    return (
        plan_from(number * buffer, whole_numbers("lengths", sizes), capacity, overflow, strategy)
        for number, sizes in enumerate(buffers)
    )


class PackedStream:
    """An iterator of `PackedBatch` over documents that can be read only once, or never end.

    It holds `buffer` documents and one batch. It neither shuffles, shards nor resumes: for those,
    write a `TokenStore` and use a `PackedLoader`.

    Args:
        documents: Any iterable of documents.
        length: The tokens in a row.
        batch_rows: The rows in a batch. The last is made up with rows of padding.
        overflow: As in `plan_rows`.
        strategy: As in `plan_rows`.
        buffer: How many documents are planned together.

    Attributes:
        lost_tokens, long_documents, empty_documents: As in `RowPlan`, of all that has been read.
    """

    def __init__(
        self,
        documents: Iterable[Document],
        length: int,
        batch_rows: int,
        *,
        overflow: Overflow = "error",
        strategy: Strategy = "best_fit",
        buffer: int = 10_000,
    ) -> None:
        self._length = whole_number("length", length)
        self._batch_rows = whole_number("batch_rows", batch_rows)
        self.lost_tokens = self.long_documents = self.empty_documents = 0
        self._held: dict[int, Tokens] = {}
        lengths = self._hold(documents)
        plans = plan_stream(lengths, length, overflow, strategy=strategy, buffer=buffer)
        self._rows = self._fill(plans)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> PackedBatch:
        rows = list(islice(self._rows, self._batch_rows))
        if not rows:
            raise StopIteration
        rows += [[] for _ in range(self._batch_rows - len(rows))]
        return assemble(rows, self._length, rows=range(self._batch_rows))

    def _hold(self, documents: Iterable[Document]) -> Iterator[int]:
        for index, document in enumerate(documents):
            ids, trained = read_tokens(index, document)
            self._held[index] = Tokens(ids.copy(), trained)  # A reader may reuse its array.
            yield len(ids)

    def _fill(self, plans: Iterator[RowPlan]) -> Iterator[list[Tokens]]:
        for plan in plans:
            self.lost_tokens += plan.lost_tokens
            self.long_documents += plan.long_documents
            self.empty_documents += plan.empty_documents
            for row in range(plan.num_rows):
                yield [self._held[index].cut(*span) for index, *span in plan.pieces(row)]
            self._held.clear()
