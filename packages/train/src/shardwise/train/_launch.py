"""Run a job here, or on ranks that torch's launcher starts."""

import logging
import os
import pickle
import signal
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from shardwise.state import Grid, together
from shardwise.train._device import best_device, check_devices, local_ranks
from shardwise.train._errors import RankError
from shardwise.train._job import Job, parse_layout, prepare
from shardwise.train._lock import exclusive
from shardwise.train._loop import run
from shardwise.train._settings import Settings


def train(settings: Settings) -> None:
    """Train as `shardwise train` does, resuming if `settings.out` holds a checkpoint.

    Under `torchrun` or in a process group, call this on every rank. Otherwise it starts the
    layout's ranks on this machine and waits for them.

    Raises:
        RunError: The settings or the files rule the run out, or it diverged.
        RankError: A rank that this call started crashed.
        KeyboardInterrupt: SIGTERM or Ctrl-C ended the run, after a save if it had begun.
    """
    running_ranks = _running_ranks()
    layout, out = parse_layout(settings, running_ranks), Path(settings.out)
    if running_ranks is None and layout.world_size > 1:
        with exclusive(out):
            _launch(prepare(settings, running_ranks))
        return
    callers_group = dist.is_initialized()
    # A rank that lacks its GPU joins all the same, so that the others hear of it.
    device = best_device(settings.device, local_ranks() if running_ranks else 1)
    grid = Grid(layout, device=device.type)
    check_devices(device, grid)
    with ExitStack() as stack:
        with together(grid):
            if grid.rank("world") == 0:
                stack.enter_context(exclusive(out))
        with together(grid):
            job = prepare(settings, running_ranks)
        run(job)
    if dist.is_initialized() and not callers_group:
        dist.destroy_process_group()


def _running_ranks() -> int | None:
    if dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if {"RANK", "WORLD_SIZE"} <= os.environ.keys() else None


def _launch(job: Job) -> None:
    """Do what `torchrun --standalone` does, handing the ranks a job that is already prepared."""
    ranks = job.layout.world_size
    threads = max(1, torch.get_num_threads() // ranks)
    with TemporaryDirectory(prefix="shardwise-") as scratch:
        job_file, error_file = Path(scratch, "job"), Path(scratch, "error")
        job_file.write_bytes(pickle.dumps(job))
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=ranks,
            run_id=uuid.uuid4().hex,
            rdzv_backend="c10d",
            rdzv_endpoint="localhost:0",
            local_addr="localhost",
            max_restarts=0,
            logs_specs=DefaultLogsSpecs(log_dir=scratch),
        )
        # A command, unlike a function, spares the caller's script an `if __name__` guard.
        command = ["-m", "shardwise.train._rank", job_file, error_file, threads, os.getpid()]
        try:
            with _launcher_contained():
                elastic_launch(config, sys.executable)(*map(str, command))
        except SignalException:
            raise KeyboardInterrupt from None
        except ChildFailedError as error:
            # A killed rank leaves no error, and its peers' are only about the lost connection.
            killed = [pair for pair in error.failures.items() if pair[1].exitcode < 0]
            killed = [pair for pair in killed if pair[1].exitcode != -signal.SIGTERM]
            rank, failure = killed[0] if killed else error.get_first_failure()
            if failure.exitcode == 130:
                raise KeyboardInterrupt from None
            if failure.exitcode > 0 and error_file.exists():
                raise pickle.loads(error_file.read_bytes()) from None
            ending = failure.signal_name() if failure.exitcode < 0 else f"status {failure.exitcode}"
            raise RankError(f"rank {rank} ended with {ending}") from None


@contextmanager
def _launcher_contained() -> Iterator[None]:
    """Mute the launcher, whose log buries the real error, and undo the signal handlers it sets."""
    muted = logging.root.manager.disable
    names = LaunchConfig.signals_to_handle.split(",")
    handlers = {name: signal.getsignal(signal.Signals[name]) for name in names}
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(muted)
        if threading.current_thread() is threading.main_thread():
            for name, handler in handlers.items():
                signal.signal(signal.Signals[name], handler)
