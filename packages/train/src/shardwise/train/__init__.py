"""The training loop and the `shardwise` command."""

from importlib import import_module
from typing import TYPE_CHECKING

from shardwise.train._errors import RankError, RunError
from shardwise.train._export import export
from shardwise.train._run_folder import read_metrics
from shardwise.train._settings import Settings

if TYPE_CHECKING:
    from shardwise.train._evaluate import evaluate
    from shardwise.train._generate import generate_text, load_model
    from shardwise.train._launch import train
else:
    # These import torch, which `shardwise --help` should not wait for.
    _LAZY = {
        "evaluate": "_evaluate",
        "generate_text": "_generate",
        "load_model": "_generate",
        "train": "_launch",
    }

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)


__all__ = [
    "RankError",
    "RunError",
    "Settings",
    "evaluate",
    "export",
    "generate_text",
    "load_model",
    "read_metrics",
    "train",
]
