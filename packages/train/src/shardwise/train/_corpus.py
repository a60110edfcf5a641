"""The tokenized documents of a run."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray

from shardwise.train._errors import RunError
from shardwise.train._records import read_texts
from shardwise.train._settings import StrPath
from shardwise.train._tokenizer import ByteTokenizer


@dataclass(frozen=True)
class Corpus:
    """Documents as token ids, each with its end of document, and where they came from."""

    source: str
    documents: list[NDArray[np.int32]]

    @classmethod
    def read(cls, files: Sequence[StrPath], tokenizer: ByteTokenizer) -> "Corpus":
        """Tokenize `files`, or Python's help topics if there are none. Blank texts are left out."""
        if files:
            source = str(files[0]) + (f" and {len(files) - 1} more" if len(files) > 1 else "")
            texts = (text for file in files for text in read_texts(Path(file)))
        else:
            source = "Python's help topics (pydoc_data.topics), as no --data was given"
            texts = (topics[name] for name in sorted(topics))
        end = np.int32(tokenizer.end_of_document)
        documents = [np.append(tokenizer.encode(text), end) for text in texts if text.strip()]
        if not documents:
            raise RunError(f"the corpus is empty: there is no text in {source}")
        return cls(source, documents)

    def fingerprint(self) -> str:
        """The corpus's size and a hash of its tokens, in order. File names play no part."""
        digest = hashlib.sha256()
        for document in self.documents:
            digest.update(document.astype("<i4").tobytes())
        tokens = sum(map(len, self.documents))
        return f"{tokens:,} tokens in {len(self.documents):,} documents, {digest.hexdigest()[:16]}"
