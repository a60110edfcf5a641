"""Loading: compare the state with the checkpoint, read the tensors, hand over the rest."""

from collections.abc import MutableMapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from shardwise.checkpoint._boxes import Box
from shardwise.checkpoint._entries import Entries
from shardwise.checkpoint._errors import CheckpointError, listing
from shardwise.checkpoint._manifest import StoredTensor, dtype_name
from shardwise.checkpoint._placement import local_pieces
from shardwise.checkpoint._ranks import Ranks
from shardwise.checkpoint._reader import Reader
from shardwise.checkpoint._values import decode


def load(path: str | PathLike[str], state: MutableMapping[str, Any]) -> None:
    """Fill `state` in place from the checkpoint in the folder `path`, whatever layout saved it.

    Every rank of the default process group calls this, or one process that has no group. Each
    reads and verifies only the blocks that hold its shards. Tensors keep their memory, plain
    values are replaced in their dicts, and an optimizer need not have stepped.

    Args:
        path: The folder that was given to `save`.
        state: As for `save`. Together, the ranks must have exactly the checkpoint's names, with
            its global shapes and dtypes.

    Raises:
        CheckpointError: On every rank, if any fails. A state that does not fit, and a missing or
            truncated file, are found before anything changes. Damaged data is found as it is
            read, and leaves the state's tensors partly overwritten.
    """
    ranks = Ranks()
    job = _Load(Path(path), state)
    ranks.step(job.survey, job.judge)
    ranks.step(job.read)
    ranks.step(job.commit)


class _Load:
    """One rank's part in a load, with no communication. Only rank 0 judges."""

    _reader: Reader
    _entries: Entries

    def __init__(self, folder: Path, state: MutableMapping[str, Any]) -> None:
        self._folder = folder
        self._state = state
        self._targets: list[tuple[str, Box, torch.Tensor]] = []

    def survey(self) -> dict[str, list[str]]:
        """Find what to read, and report this rank's names and those that do not fit."""
        self._reader = reader = Reader(self._folder)
        self._entries = entries = Entries(self._state)
        for optimizer in entries.optimizers:
            for name, item in optimizer.prepare(reader.manifest):
                entries.add(name, item)

        misfits = self._find_targets()
        misfits += [
            f"{name} is a tensor in only one of the checkpoint and the state"
            for name in (entries.values.keys() & reader.manifest.tensors.keys())
            | (entries.tensors.keys() & reader.manifest.values.keys())
        ]
        files = {file for name, box, _ in self._targets for file in reader.files_under(name, box)}
        reader.check_files(sorted(files))
        return {"names": [*entries.tensors, *entries.values], "misfits": misfits}

    def _find_targets(self) -> list[str]:
        """List the boxes to read. Returns what is wrong with the tensors that cannot be read."""
        stored = self._reader.manifest.tensors
        misfits = []
        first_names: dict[int, str] = {}
        for name, copies in self._entries.tensors.items():
            for tensor in copies if name in stored else []:
                if (tensor.dtype, tensor.shape) != stored[name][:2]:
                    misfits.append(
                        f"{name} is {_describe(stored[name])} in the checkpoint but "
                        f"{_describe(tensor)} in the state"
                    )
                elif id(tensor) not in first_names:
                    first_names[id(tensor)] = name
                    self._targets += [(name, *item) for item in local_pieces(name, tensor).items()]
                elif _contents(stored[name]) != _contents(stored[first := first_names[id(tensor)]]):
                    misfits.append(f"{name} is tied to {first} in the state but was saved apart")
        return misfits

    def judge(self, surveys: list[dict[str, list[str]]]) -> None:
        manifest = self._reader.manifest
        stored = manifest.tensors.keys() | manifest.values.keys()
        wanted = {name for survey in surveys for name in survey["names"]}
        findings = {
            "missing from the checkpoint": wanted - stored,
            "unexpected in the checkpoint": stored - wanted,
            "mismatched": {misfit for survey in surveys for misfit in survey["misfits"]},
        }
        if found := [f"{kind}: {listing(sorted(x))}" for kind, x in findings.items() if x]:
            raise CheckpointError(f"{self._folder} does not fit the state; {'; '.join(found)}")

    def read(self) -> None:
        for name, box, target in self._targets:
            self._reader.fill(name, box, target)
            # Autograd cannot see a write to raw memory, and must not reuse what it saved before.
            torch.autograd.graph.increment_version(target)

    def commit(self) -> None:
        # Optimizers go first, because schedulers take their rates from them.
        for optimizer in self._entries.optimizers:
            optimizer.commit()
        self._entries.restore(lambda name: decode(self._reader.manifest.values[name]))


def _describe(tensor: torch.Tensor | StoredTensor) -> str:
    return f"{dtype_name(tensor.dtype)} {list(tensor.shape)}"


def _contents(tensor: StoredTensor) -> set[tuple[Box, tuple[str, ...]]]:
    return {(shard.box, shard.checksums) for shard in tensor.shards}
