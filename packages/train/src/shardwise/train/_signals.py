"""Stopping all ranks at the same step when one gets a signal."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from shardwise.state import Grid, collectives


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
