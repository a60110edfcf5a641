"""Saving: plan, write, publish."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from shardwise.checkpoint._boxes import Box
from shardwise.checkpoint._entries import Entries
from shardwise.checkpoint._errors import CheckpointError
from shardwise.checkpoint._folder import Draft
from shardwise.checkpoint._manifest import StoredFile, StoredShard
from shardwise.checkpoint._plan import Pieces, Plan, make_offer
from shardwise.checkpoint._ranks import Ranks
from shardwise.checkpoint._writer import Piece, write_file


def save(path: str | PathLike[str], state: Mapping[str, Any]) -> None:
    """Save `state` in the folder `path`, replacing in one step any checkpoint that is there.

    Every rank of the default process group calls this, or one process that has no group. Each
    writes its own shards; replicas and tied weights are stored once. When it returns, the
    checkpoint is on disk. A crash at any moment leaves the old checkpoint or the new one.

    Args:
        path: A folder that all ranks share. It is made if need be.
        state: A nested dict of modules, lists of stages, optimizers, tensors, DTensors, objects
            with `state_dict` and `load_state_dict`, and JSON values. A name may exist on only
            some ranks. A plain tensor is taken to be equal on all ranks that have its name.

    Raises:
        CheckpointError: On every rank, if any fails or if their states do not fit together.
    """
    ranks = Ranks()
    job = _Save(Path(path), state, ranks.rank)
    token, writes = ranks.step(job.offer, job.divide)
    draft = Draft(job.folder, token)
    try:
        ranks.step(lambda: job.write(draft, writes), lambda written: job.stage(draft, written))
    except CheckpointError:
        draft.discard(ranks.rank)
        raise
    ranks.step(decide=lambda _: draft.publish())


class _Save:
    """One rank's part in a save, with no communication. Only rank 0 divides and stages."""

    _pieces: Pieces
    _plan: Plan

    def __init__(self, folder: Path, state: Mapping[str, Any], rank: int) -> None:
        self.folder = folder
        self._state = state
        self._rank = rank

    def offer(self) -> dict[str, Any]:
        entries = Entries(self._state)
        for optimizer in entries.optimizers:
            for name, item in optimizer.entries():
                entries.add(name, item)
        offer, self._pieces = make_offer(entries)
        return offer

    def divide(self, offers: list[dict[str, Any]]) -> list[Any]:
        self._plan = Plan(offers)
        token = Draft.begin(self.folder).token
        return [(token, writes) for writes in self._plan.writes]

    def write(self, draft: Draft, writes: list[Any]) -> Any:
        if not writes:
            return None
        boxes = [(name, Box(*map(tuple, box))) for name, box in writes]
        pieces = [Piece(name, box, self._pieces[name, box]) for name, box in boxes]
        path = draft.data_file(self._rank)
        try:
            file, shards = write_file(path, pieces)
        except OSError as error:
            raise CheckpointError(f"cannot write {path}: {error}") from error
        return path.name, file, [(name, shard._asdict()) for name, shard in shards]

    def stage(self, draft: Draft, written: list[Any]) -> None:
        files, shards = {}, []
        for file_name, file, records in filter(None, written):
            files[file_name] = StoredFile(*file)
            shards += [(name, StoredShard.from_json(record)) for name, record in records]
        draft.stage(self._plan.manifest(files, shards))
