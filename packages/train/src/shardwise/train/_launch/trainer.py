"""Starting a run: to step through it, or to its end on ranks that may be started for it."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from filelock import Timeout

from shardwise.state import Grid, together
from shardwise.train._errors import RunError
from shardwise.train._job.deadline import OutOfTime
from shardwise.train._job.device import best_device, check_devices, local_ranks
from shardwise.train._job.prepare import Job, prepare
from shardwise.train._launch.loop import Loop
from shardwise.train._ranks.launch import join, leaving, on_ranks, running_ranks
from shardwise.train._ranks.watchdog import GRACE, Watchdog
from shardwise.train._run.lock import exclusive
from shardwise.train._run.resume import Request
from shardwise.train._run.shared import check_shared
from shardwise.train._settings import Settings
from shardwise.train._spec.spec import TrainSpec
from shardwise.train._step.recipe import parse_layout
from shardwise.train._terminal import say


class Trainer(Loop):
    """The run of `settings`, resumed if `settings.out` holds a checkpoint.

    It starts no ranks: each builds one, and makes the same calls. It holds the folder until the
    last step, `close`, or the end of its `with` block. Until then, every rank's process exits if
    one has waited for the others for `settings.timeout` seconds.

    Args:
        spec: by default that of `settings.spec`, or else the GPT's.
        grid: one that spans the job, in place of `settings.layout` and `settings.device`. It
            keeps its own timeout, unless the settings give one.

    Attributes:
        settings: complete, with what a resumed run has kept.
        grid, stages, optimizer: this rank's.
        done: the steps that have run.
    """

    def __init__(
        self, settings: Settings, spec: TrainSpec | None = None, grid: Grid | None = None
    ) -> None:
        ranks = running_ranks()
        if grid:
            settings = _on_grid(settings, grid)
        complete = Request.of(settings).settings
        layout = parse_layout(complete.layout, ranks or 1)
        # A rank that lacks its GPU joins all the same, so that the others hear of it.
        device = best_device(complete.device, local_ranks() if ranks else 1)
        # A caller's grid has timeouts of its own, which no default may shorten.
        watched = not grid or "timeout" in settings.given()
        grid = grid or join(layout, device, complete.timeout)
        with ExitStack() as stack:
            watchdog = Watchdog(grid if watched else Grid.alone(), complete.timeout)
            self._watchdog = stack.enter_context(watchdog)
            check_devices(device, grid)
            with together(grid), watchdog.patiently():
                if grid.rank("world") == 0:
                    _hold(Path(settings.out), complete.timeout, stack, watchdog)
            check_shared(complete, grid)
            with together(grid), watchdog.patiently():
                job = prepare(settings, spec, ranks)
            super().__init__(job, grid, stack.pop_all())

    def __exit__(self, error: object, *details: Any) -> None:
        self._watchdog.announce(details[0] if error else None)
        super().__exit__(error, *details)


def train(settings: Settings, spec: TrainSpec | None = None) -> None:
    """Train as `shardwise train` does, resuming if `settings.out` holds a checkpoint.

    Under `torchrun` or in a process group, call this on every rank. Otherwise it starts the
    layout's ranks on this machine, sends each a copy of `spec`, and waits for them.

    Raises:
        RunError: The settings or the files rule the run out, or it diverged.
        RankError: A rank that this call started crashed, or kept the others waiting too long.
        KeyboardInterrupt: SIGTERM, SIGHUP or Ctrl-C ended the run, after a save if it had begun.
    """
    layout = parse_layout(Request.of(settings).settings.layout)
    if running_ranks() is None and layout.world_size > 1:
        with exclusive(Path(settings.out)):
            job = prepare(settings, spec, None)
            kept = job.recipe.settings
            on_ranks(partial(_run, job), layout, job.device, timeout=kept.timeout, spec=kept.spec)
        return
    with leaving(), _stopping_in_time(), Trainer(settings, spec) as trainer:
        trainer.run()


def _run(job: Job, grid: Grid) -> None:
    with _stopping_in_time(), Loop(job, grid) as loop:
        loop.run()


@contextmanager
def _stopping_in_time() -> Iterator[None]:
    """A time limit is no failure, also if it comes before the first step."""
    try:
        yield
    except OutOfTime as stop:
        if not dist.is_initialized() or dist.get_rank() == 0:
            say(f"Stopped, as {stop}.")


def _hold(folder: Path, timeout: float, stack: ExitStack, watchdog: Watchdog) -> None:
    """Lock the folder. After a restart, a rank on a lost node may keep it for a while yet."""
    restarted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    deadline = time.monotonic() + (timeout + GRACE) * restarted
    while True:
        try:
            return stack.enter_context(exclusive(folder))
        except RunError as error:
            if not isinstance(error.__context__, Timeout) or time.monotonic() >= deadline:
                raise
        watchdog.beat()
        time.sleep(1)


def _on_grid(settings: Settings, grid: Grid) -> Settings:
    given, device = settings.given(), grid.device.type
    layout = settings.layout if "layout" in given else str(grid.layout)
    if parse_layout(layout, grid.size("world") if "-1" in layout else None) != grid.layout:
        raise RunError(f"--layout {settings.layout} is not the grid's, {grid.layout}")
    if settings.device not in ("auto", device):
        raise RunError(f"--device {settings.device} is not the grid's, {device}")
    return replace(settings, layout=layout, device=device)  # type: ignore[arg-type]
