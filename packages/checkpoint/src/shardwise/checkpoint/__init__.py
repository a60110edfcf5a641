"""Sharded state to disk and back, from any layout to any other."""

from shardwise.checkpoint._errors import CheckpointError
from shardwise.checkpoint._load import load
from shardwise.checkpoint._offline import read, verify
from shardwise.checkpoint._save import save

__all__ = ["CheckpointError", "load", "read", "save", "verify"]
