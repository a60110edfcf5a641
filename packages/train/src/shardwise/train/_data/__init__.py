"""From a user's files to tokenized documents, as a stream and without torch."""

from shardwise.train._data.documents import Document, tokenize
from shardwise.train._data.files import digest_file, read_values
from shardwise.train._data.tokenizers import ByteTokenizer, Tokenizer, load_tokenizer

__all__ = [
    "ByteTokenizer",
    "Document",
    "Tokenizer",
    "digest_file",
    "load_tokenizer",
    "read_values",
    "tokenize",
]
