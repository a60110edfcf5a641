"""Causal attention that stays within each document.

A call is a `Pattern`, which says who sees whom, and a `Weighting`, which says how much. One of four
kernels computes it, or each block of it that comes round a ring of ranks.
"""

from shardwise.packing._attention._entry import document_attention, ring_attention

__all__ = ["document_attention", "ring_attention"]
