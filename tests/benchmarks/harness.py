"""Timing several sides of a workload in turn, after checking that they agree."""

import statistics
import time

import torch
import torch.distributed as dist

OURS, LIMIT = "shardwise", "limit"


def check_agreement(sides, tolerance=1e-3):
    """Call each side once, which also warms it. Each returns tensors by name; the limit, None."""
    results = {name: side() for name, side in sides.items()}
    for peer, result in results.items():
        for name, value in (result or {}).items():
            ours = results[OURS][name]
            error = float((value - ours).norm() / ours.norm())
            if not error <= tolerance:
                raise AssertionError(f"{peer} and {OURS} differ in {name} by {error:.1e}.")


def time_in_turn(sides, repeats):
    """Each side's seconds. Taking turns spreads the machine's noise over all of them."""
    seconds = {name: [] for name in sides}
    for _ in range(repeats):
        for name, side in sides.items():
            _wait_for_all_ranks()
            start = time.perf_counter()
            side()
            _wait_for_all_ranks()
            seconds[name].append(time.perf_counter() - start)
    return seconds


def _wait_for_all_ranks():
    if dist.is_initialized():
        dist.barrier()


def compare(sides, repeats):
    check_agreement(sides)
    return time_in_turn(sides, repeats)


def bare_products(shapes):
    """A side that only multiplies: forward and both gradients of each (rows, in, out, times)."""
    operands = [
        (torch.randn(m, k), torch.randn(n, k), torch.empty(m, n), times)
        for m, k, n, times in shapes
    ]

    def side():
        for x, weight, y, times in operands:
            for _ in range(times):
                torch.mm(x, weight.T, out=y)
                torch.mm(y, weight)
                torch.mm(y.T, x)

    return side


def report(title, seconds):
    print(f"\n{title}\n  {'':<34}{'median':>9}{'range':>19}{'/ ours':>9}")
    ours = statistics.median(seconds[OURS])
    for name, times in seconds.items():
        median, spread = statistics.median(times), f"{min(times):.3f} to {max(times):.3f}"
        print(f"  {name:<34}{median:>7.3f} s{spread:>19}{median / ours:>9.2f}", flush=True)
