"""What a DPO run keeps of its reference, beside its checkpoints, and the pass that scores pairs.

Only the pairs that a command will reach are scored. The first weights are kept for any others:
those of more steps, of other held-out data and of `shardwise eval`.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic

import torch
from torch import Tensor
from tqdm import tqdm

from shardwise import checkpoint
from shardwise.checkpoint import CheckpointError, TensorReader
from shardwise.state import gather_results, local_tensor, together
from shardwise.train._errors import blame
from shardwise.train._job.deadline import Deadline, OutOfTime
from shardwise.train._run import saver
from shardwise.train._run.folder import REFERENCE, RunFolder
from shardwise.train._run.record import RunRecord
from shardwise.train._spec.batches import Batches
from shardwise.train._spec.start import stored_tensors
from shardwise.train._step.learner import Forward
from shardwise.train._step.micro_batches import tensors_of
from shardwise.train._terminal import say

Steps = Sequence[tuple[Batches, range]]
_PLAIN_LINE_SECONDS = 30


class KeptReference:
    """Fills `forward.reference` from a run's files, and with its stages. All ranks call alike.

    Near the time `end`, a pass saves its scores and raises `OutOfTime`.
    """

    def __init__(
        self, folder: RunFolder, record: RunRecord, forward: Forward, end: float | None = None
    ) -> None:
        # Two levels down, where nothing takes them for a step.
        root = f"{folder.manager(record).root}/{REFERENCE}"
        self._weights, self._scores = f"{root}/weights", f"{root}/log-probs"
        self._forward, self._known = forward, forward.reference.log_probs
        # All else that the scores depend on. A run that has saved no step may still change it.
        self._model = json.dumps([record.config, record.settings["dtype"]], sort_keys=True)
        self._leader = forward.grid.rank("world") == 0
        self._end, self._longest_save = end, 0.0

    def begin(self, steps: Steps, model: object) -> None:
        """Keep the stages, stored as `model`, as the reference, and score the pairs of `steps`."""
        if all(gather_results(self._is_kept, self._forward.grid)):  # by a start that was cut off
            self._read()
        else:
            self._write()  # First, so that no kill leaves other weights' scores beside these.
            self._save(self._weights, {"model": model})
        self._score(steps, keep=True)

    def extend(self, steps: Steps, current: TensorReader, *, keep: bool) -> None:
        """Take the kept scores, and add any that `steps` need. `current` is the stages' weights."""
        self._read()
        if self._lacks(steps):
            subject = "new pairs need the run's first weights, which are DPO's reference"
            with together(self._forward.grid), blame(subject, CheckpointError):
                self._fill(TensorReader(self._weights, prefix="model"))
            self._score(steps, keep)
            with together(self._forward.grid):
                self._fill(current)

    def _read(self) -> None:
        """Take the scores that are kept. Any that are lost or damaged are made again."""
        found: dict[int, float] = {}
        with suppress(CheckpointError, KeyError):
            stored = checkpoint.read(self._scores)
            found = dict(zip(stored["keys"].tolist(), stored["values"].tolist(), strict=True))
        if len(set(gather_results(found.__len__, self._forward.grid))) == 1:
            self._known |= found

    def _lacks(self, steps: Steps) -> bool:
        """Whether any pair of these steps has yet to be scored."""
        batches = (tensors_of(each.batch_at(step)) for each, span in steps for step in span)
        lacks, grid = self._forward.reference.lacks, self._forward.grid
        # Asked at each step, so that no rank waits for as long as all of them take to read.
        return any(any(gather_results(partial(lacks, batch), grid)) for batch in batches)

    def _fill(self, reader: TensorReader) -> None:
        for stage in self._forward.stages:
            for name, tensor in stored_tensors(stage).items():
                # A checkpoint may leave out a frozen weight, which is then as it always was.
                if name in reader.tensors or tensor.requires_grad:
                    reader.read_into(name, tensor)
            stage.load_state_dict(stage.state_dict(keep_vars=True))  # for its hooks, and FSDP's

    def _score(self, steps: Steps, keep: bool) -> None:
        """Score the pairs that lack it with the stages. `keep` saves that, now and then too."""
        grid, since = self._forward.grid, monotonic()
        deadline = Deadline(self._end) if self._end else None
        for batches, step in _shown(steps) if self._leader else _each(steps):
            known = len(self._known)
            self._forward.score(batches.batch_at(step))
            # Only after a new score, so that a command that is repeated always gets further.
            if deadline and len(self._known) > known:
                near = partial(deadline.near, self._longest_save)
                if any(gather_results(near, grid)):
                    self._write()
                    raise OutOfTime(
                        "--time-limit came while the reference was scoring the pairs. Its scores "
                        "are saved: repeat the command to go on"
                    )
            if keep and any(gather_results(partial(_is_overdue, since), grid)):
                self._write()
                since = monotonic()
        if keep:
            self._write()

    def _is_kept(self) -> bool:
        with suppress(CheckpointError):
            if checkpoint.contents(self._scores).values.get("model") != self._model:
                return False
            reader = TensorReader(self._weights, prefix="model")
            held = (x for each in self._forward.stages for x in stored_tensors(each).items())
            return all(_equals(reader, *x) for x in held)
        return False

    def _write(self) -> None:
        state: dict[str, object] = {
            "model": self._model,
            "keys": torch.tensor([*self._known], dtype=torch.int64),
            "values": torch.tensor([*self._known.values()], dtype=torch.float64),
        }
        self._save(self._scores, state if self._leader else {})

    def _save(self, path: str, state: dict[str, object]) -> None:
        began = monotonic()
        with blame(f"cannot save {path}", CheckpointError):
            checkpoint.save(path, state)
        self._longest_save = max(self._longest_save, monotonic() - began)


def _is_overdue(since: float) -> bool:
    return monotonic() - since >= saver.INTERVAL


def _equals(reader: TensorReader, name: str, tensor: Tensor) -> bool:
    reader.read_into(name, stored := torch.empty_like(tensor))
    return torch.equal(local_tensor(stored), local_tensor(tensor.detach()))


def _each(steps: Steps) -> Iterator[tuple[Batches, int]]:
    return ((batches, step) for batches, span in steps for step in span)


def _shown(steps: Steps) -> Iterator[tuple[Batches, int]]:
    """`_each`, with a bar on a terminal, or else plain lines."""
    total, told = sum(len(span) for _, span in steps), monotonic()
    say(f"Scoring the pairs of {total:,} batches with the run's first weights, as the reference.")
    with tqdm(total=total, unit="batch", dynamic_ncols=True, leave=False, disable=None) as bar:
        for done, each in enumerate(_each(steps), 1):
            yield each
            bar.update()
            if bar.disable and monotonic() - told >= _PLAIN_LINE_SECONDS:
                say(f"reference: batch {done}/{total}")
                told = monotonic()
