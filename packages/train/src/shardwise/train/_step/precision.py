"""The contexts of a step's arithmetic: those of `--dtype bfloat16` and of `--exact`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch._functorch import config as compiler_config

from shardwise.state.step import WeightCasts


@contextmanager
def mixed_precision(casts: WeightCasts, device: str) -> Iterator[None]:
    """Autocast, on copies of the float32 weights, for all passes between two updates."""
    with (
        casts,
        # Uncached, as a cast made without gradients would serve the next micro-batch too.
        torch.autocast(device, torch.bfloat16, cache_enabled=False),
        # Or a compiled backward would be traced under autocast, and round the routers' part.
        compiler_config.patch(backward_pass_autocast="off"),
    ):
        yield


@contextmanager
def repeatable_kernels(device: str) -> Iterator[None]:
    """Kernels whose sums depend neither on the machine's cores nor on chance."""
    with ExitStack() as undo:
        if device == "cpu":
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        elif not torch.are_deterministic_algorithms_enabled():
            undo.callback(torch.use_deterministic_algorithms, False)
            torch.use_deterministic_algorithms(True)
        yield
