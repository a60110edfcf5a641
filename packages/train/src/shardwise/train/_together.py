"""Decisions that all ranks must take alike: to refuse a run, and to stop one."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from shardwise.state import Grid, collectives
from shardwise.train._errors import RunError


@contextmanager
def together(grid: Grid) -> Iterator[None]:
    """Raise a `RunError` of any rank on all of them, so that none is left waiting."""
    if grid.size("world") == 1:
        yield
        return
    error = None
    try:
        yield
    except RunError as raised:
        error = raised
    errors: list[RunError | None] = [None] * grid.size("world")
    dist.all_gather_object(errors, error, group=grid.group("world"))
    if first := error or next(filter(None, errors), None):
        raise first


@contextmanager
def stop_requests(grid: Grid) -> Iterator[Callable[[], bool]]:
    """Put off SIGTERM and Ctrl-C, and yield a collective that says if any rank has had one."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    def requested() -> bool:
        mine = torch.tensor(len(received), device=grid.device)
        return bool(collectives.reduce(mine, grid.group("world")))

    main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if main else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
