"""Text to token ids and back."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray


class ByteTokenizer:
    """The bytes of UTF-8 are ids 0 to 255, and 256 ends a document."""

    name = "bytes"
    end_of_document = 256
    vocab_size = 257

    def encode(self, text: str) -> NDArray[np.int32]:
        """The ids of `text`, without an end of document."""
        return np.frombuffer(text.encode(), dtype=np.uint8).astype(np.int32)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`. Ids above 255 have none, and broken UTF-8 becomes U+FFFD."""
        return bytes(token for token in ids if token < 256).decode(errors="replace")
