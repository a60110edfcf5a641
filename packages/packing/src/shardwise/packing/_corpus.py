"""Read a user's documents: their lengths, their tokens and a fingerprint of both."""

import hashlib
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from shardwise.packing._checks import Ints, whole_numbers
from shardwise.packing._plan import Piece

# Reading every token would make each start cost a pass over the corpus.
_FINGERPRINTED_DOCUMENTS = 1024


class DocumentSource(Protocol):
    """Anything that gives a document's tokens by index: a list, array, tensor or `bytes`.

    If it also has a `lengths` attribute, with one integer a document, then planning reads none.
    """

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Corpus:
    """A `DocumentSource` with known lengths, whose tokens are checked as they are read."""

    def __init__(self, source: DocumentSource) -> None:
        lengths = getattr(source, "lengths", None)
        if lengths is None:
            lengths = [len(source[index]) for index in range(len(source))]
        self._source = source
        self.lengths = whole_numbers("The documents' lengths", lengths)
        if len(self.lengths) != len(source):
            raise ValueError(
                f"The source has {len(source)} documents but {len(self.lengths)} lengths; "
                "its lengths attribute must hold one integer for each document."
            )

    def read(self, piece: Piece) -> Ints:
        """Return the tokens of `piece`."""
        document = self._source[piece.document]
        name = f"The tokens of document {piece.document}"
        if len(document) != self.lengths[piece.document]:
            raise ValueError(
                f"Document {piece.document} has {len(document)} tokens but was planned with "
                f"{self.lengths[piece.document]}; the source changed, or its lengths are wrong."
            )
        # Cutting before converting keeps the cost of a split document linear in its length.
        whole = piece.stop - piece.start == len(document)
        return whole_numbers(name, document if whole else document[piece.start : piece.stop])

    @cached_property
    def fingerprint(self) -> str:
        """A digest of every length, and of the tokens of documents spread over the corpus."""
        digest = hashlib.blake2b(self.lengths.astype("<i8").tobytes(), digest_size=8)
        stride = max(1, -(-len(self.lengths) // _FINGERPRINTED_DOCUMENTS))
        for index in range(0, len(self.lengths), stride):
            tokens = self.read(Piece(index, 0, int(self.lengths[index])))
            digest.update(tokens.astype(np.dtype("<i8")).tobytes())
        return digest.hexdigest()
