"""What each checkpoint holds of the run's folder, so that the run outlives that folder."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from shardwise import checkpoint
from shardwise.checkpoint import CheckpointError, Manager
from shardwise.train._errors import UNREADABLE, RunError, blame
from shardwise.train._run.record import RunRecord
from shardwise.train._settings import StrPath

# `checkpoint.load` never finds what lies under `__extra__` unexpected.
_RECORD, _FILES = "__extra__.run.record", "__extra__.run.files."


def entries(record: RunRecord, files: Mapping[str, bytes]) -> dict[str, Any]:
    """What one rank adds to the state. Files are tensors, which keeps them out of the manifest."""
    tensors = {_FILES + name: torch.tensor(np.frombuffer(x, np.uint8)) for name, x in files.items()}
    return {_RECORD: record.to_json().decode(), **tensors}


def last_record(manager: Manager) -> RunRecord | None:
    """The record in the last checkpoint that can be read. Those of early releases have none."""
    with blame(f"cannot read {manager.root}", CheckpointError, *UNREADABLE, TypeError, RunError):
        for step in manager.candidates():
            text = checkpoint.contents(manager.path(step)).values.get(_RECORD)
            return RunRecord.from_json(text) if text else None
    return None


def files(path: StrPath, prefix: str) -> dict[str, bytes]:
    """The files in the checkpoint `path` whose names begin with `prefix`, by what follows it."""
    start = _FILES + prefix
    stored = checkpoint.contents(path).tensors
    names = [x for x in stored if x.startswith(start) and not {"", ".."} & {*x.split("/")}]
    tensors = checkpoint.read(path, names) if names else {}
    return {name.removeprefix(start): x.numpy().tobytes() for name, x in tensors.items()}


def folder(manager: Manager, name: str) -> dict[str, bytes]:
    """The files of a folder that never changes, from any checkpoint that has them intact."""
    for step in manager.candidates():
        with suppress(CheckpointError):
            return files(manager.path(step), f"{name}/")
    return {}
