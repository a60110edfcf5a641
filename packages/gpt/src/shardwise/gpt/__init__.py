"""Decoder models that give the same numbers in any layout."""
