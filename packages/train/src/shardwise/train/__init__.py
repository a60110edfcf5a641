"""The training loop and the `shardwise` command."""

from importlib import import_module
from typing import TYPE_CHECKING

from shardwise.train._errors import RankError, RunError
from shardwise.train._settings import Settings

if TYPE_CHECKING:
    from shardwise.train._launch.trainer import Trainer, train
    from shardwise.train._report.boards import TensorBoard, WandB
    from shardwise.train._run.folder import read_metrics
    from shardwise.train._saved.evaluate import evaluate
    from shardwise.train._saved.export import export
    from shardwise.train._saved.generate import generate_text
    from shardwise.train._saved.load import load_model
    from shardwise.train._saved.replay import Replay, replay
    from shardwise.train._spec.batches import Batches, Data, PackedBatches
    from shardwise.train._spec.callback import Callback
    from shardwise.train._spec.custom import CustomModel
    from shardwise.train._spec.gpt import GPTModel
    from shardwise.train._spec.model import Build, Choice, Model
    from shardwise.train._spec.spec import TrainSpec
    from shardwise.train._spec.transformers import TransformersModel
else:
    # These import torch, which `shardwise --help` should not wait for.
    _LAZY = {
        "_launch.trainer": ["Trainer", "train"],
        "_report.boards": ["TensorBoard", "WandB"],
        "_run.folder": ["read_metrics"],
        "_saved.evaluate": ["evaluate"],
        "_saved.export": ["export"],
        "_saved.generate": ["generate_text"],
        "_saved.load": ["load_model"],
        "_saved.replay": ["Replay", "replay"],
        "_spec.batches": ["Batches", "Data", "PackedBatches"],
        "_spec.callback": ["Callback"],
        "_spec.custom": ["CustomModel"],
        "_spec.gpt": ["GPTModel"],
        "_spec.model": ["Build", "Choice", "Model"],
        "_spec.spec": ["TrainSpec"],
        "_spec.transformers": ["TransformersModel"],
    }

    def __getattr__(name):
        for module, names in _LAZY.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "Batches",
    "Build",
    "Callback",
    "Choice",
    "CustomModel",
    "Data",
    "GPTModel",
    "Model",
    "PackedBatches",
    "RankError",
    "Replay",
    "RunError",
    "Settings",
    "TensorBoard",
    "TrainSpec",
    "Trainer",
    "TransformersModel",
    "WandB",
    "evaluate",
    "export",
    "generate_text",
    "load_model",
    "read_metrics",
    "replay",
    "train",
]

__version__ = "0.2.0"
