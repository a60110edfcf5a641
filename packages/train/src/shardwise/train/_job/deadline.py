"""When a run under `--time-limit` must stop."""

import os
from time import time

import psutil  # type: ignore[import-untyped]

from shardwise.train._errors import RunError
from shardwise.train._settings import seconds

EXIT = 30  # seconds for the processes to end, or a quarter of a shorter limit


class OutOfTime(RunError):
    """The limit came before this command's first step. All ranks raise it, with their work kept."""


def last_moment(limit: str) -> float:
    """The time, since the epoch, by which the last save must be complete."""
    process = psutil.Process()
    if "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun's restarts must not reset the clock.
        process = process.parent() or process
    end: float = process.create_time() + seconds(limit)
    if (allocation := os.environ.get("SLURM_JOB_END_TIME", "")).isdecimal():
        end = min(end, int(allocation))
    return end - min(EXIT, seconds(limit) / 4)


class Deadline:
    """Times a run's steps, with all that happens between them, to stop it before `end`."""

    def __init__(self, end: float) -> None:
        self._end, self._last = end, time()
        self._steps, self._longest = 0, 0.0

    def near(self, save: float) -> bool:
        """Whether this step must be the last, if a `save` takes that long. Ask once a step."""
        now = time()
        # The first step compiles, so it counts only until there is a second.
        self._longest = max(now - self._last, self._longest if self._steps > 1 else 0)
        self._last, self._steps = now, self._steps + 1
        # The end of this step, the next, and the pass that judges the weights; then a save that
        # may be under way, and the last.
        return now + 3 * self._longest + 2 * save >= self._end
