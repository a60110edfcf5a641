"""What one process can do with a checkpoint, without the state that it came from."""

from os import PathLike
from pathlib import Path

import torch

from shardwise.checkpoint._boxes import Box
from shardwise.checkpoint._reader import Reader


def read(path: str | PathLike[str]) -> dict[str, torch.Tensor]:
    """Every tensor of the checkpoint in the folder `path`, whole and on the CPU, by dotted name.

    Tied names share one tensor. This uses no process group.

    Raises:
        CheckpointError: With the name of a file that is missing, truncated or damaged.
    """
    reader = _open(path)
    tensors = {}
    by_record = {}
    for name, stored in reader.manifest.tensors.items():
        if stored not in by_record:
            by_record[stored] = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
            reader.fill(name, Box((0,) * len(stored.shape), stored.shape), by_record[stored])
        tensors[name] = by_record[stored]
    return tensors


def verify(path: str | PathLike[str]) -> None:
    """Check every byte of the checkpoint in the folder `path`, one block at a time.

    This uses no process group.

    Raises:
        CheckpointError: With the name of a file that is missing, truncated or damaged.
    """
    reader = _open(path)
    for stored in dict.fromkeys(reader.manifest.tensors.values()):
        for shard in stored.shards:
            reader.check_shard(shard, stored.dtype)


def _open(path: str | PathLike[str]) -> Reader:
    reader = Reader(Path(path))
    reader.check_files(reader.manifest.files)
    return reader
