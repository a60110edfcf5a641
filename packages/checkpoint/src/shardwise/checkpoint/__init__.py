"""Sharded state to disk and back, from any layout to any other."""
