"""Before the steps of a DPO run: the reference scores the pairs that they will hold."""

from collections.abc import Mapping
from typing import Any

from shardwise.checkpoint import CheckpointError, TensorReader
from shardwise.state import together
from shardwise.train._errors import blame
from shardwise.train._job.deadline import OutOfTime
from shardwise.train._job.prepare import Job
from shardwise.train._job.reference import KeptReference
from shardwise.train._step.learner import Learner


def prepare_reference(job: Job, learner: Learner, state: Mapping[str, Any], done: int) -> None:
    """Every rank calls this, with the `state` that a checkpoint holds, as it is at step `done`."""
    batches, left = state["loader"], job.recipe.settings.last_step - done
    steps = [(batches, range(batches.step, batches.step + left))]
    steps += (learner.held_out(tokens.documents, job.held_out_rule) for tokens in job.held_out)
    kept = KeptReference(job.folder, job.record, learner, job.deadline)
    try:
        if done:
            with blame(f"cannot resume {job.folder.path}", CheckpointError):
                current = TensorReader(job.folder.manager(job.record).path(done), prefix="model")
                kept.extend(steps if left > 0 else [], current, keep=True)
        else:
            kept.begin(steps, state["model"])
    except OutOfTime:
        with together(learner.grid):
            if learner.grid.rank("world") == 0:
                job.folder.mark_stopped(True)
        raise
