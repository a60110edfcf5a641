"""Sums that no order changes, for the same bits in any layout."""
