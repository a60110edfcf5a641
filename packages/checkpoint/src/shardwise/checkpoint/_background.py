"""One save at a time in a thread, with a process group that training never touches."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from weakref import WeakKeyDictionary

import torch.distributed as dist

from shardwise.checkpoint._errors import CheckpointError
from shardwise.checkpoint._ranks import Ranks

_log = logging.getLogger("shardwise.checkpoint")
_threads: list[Thread] = []
# By the default group, since a process may leave one job and join another.
_groups: WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = WeakKeyDictionary()


def wait_for_background() -> None:
    """Return once no save of this process is running. Its outcome stays in its future."""
    while _threads:
        _threads[-1].join()
        _threads.pop()


def start_in_background(what: str, work: Callable[[Ranks], None]) -> Future[None]:
    """Run `work` in a thread of each rank. Every rank calls this, after `wait_for_background`."""
    ranks = _private_ranks()
    future: Future[None] = Future()
    # No rank may cancel alone: the others would wait for it.
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work(ranks)
        except Exception as error:
            # Logged too, in case nobody asks for the result.
            _log.error("%s failed: %s", what, error)
            failure = CheckpointError(f"{what} failed: {error}")
            failure.__cause__ = error
            future.set_exception(error if isinstance(error, CheckpointError) else failure)
        else:
            future.set_result(None)

    # Not a daemon, so that the interpreter finishes the save before it exits.
    thread = Thread(target=run, name="shardwise-checkpoint", daemon=False)
    thread.start()
    _threads.append(thread)
    return future


def _private_ranks() -> Ranks:
    ranks = Ranks()
    if ranks.size == 1 or (world := dist.group.WORLD) is None:
        return ranks
    if world not in _groups:
        _groups[world] = dist.new_group(backend="gloo")
    return Ranks(_groups[world])
