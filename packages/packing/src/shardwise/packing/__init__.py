"""Many documents in one row, kept apart."""

from shardwise.packing._attention import document_attention
from shardwise.packing._batch import PackedBatch
from shardwise.packing._corpus import DocumentSource
from shardwise.packing._documents import Documents
from shardwise.packing._loader import PackedLoader
from shardwise.packing._plan import Overflow, Piece, RowPlan, plan_rows

__all__ = [
    "DocumentSource",
    "Documents",
    "Overflow",
    "PackedBatch",
    "PackedLoader",
    "Piece",
    "RowPlan",
    "document_attention",
    "plan_rows",
]
