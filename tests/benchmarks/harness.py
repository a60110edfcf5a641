"""Timing several sides of a workload in turn, after checking that they agree.

A row is a generator of tables. It starts its own ranks, so one row can try several counts:

    def measure(setup):
        for ranks in (1, 2):
            yield on_ranks(table, ranks, setup)

    def table(setup):
        sides = {OURS: ..., "a peer": ..., LIMIT: bare_products(setup, ...)}
        return compare("a title", sides, setup, repeats=9)

A side is a function of no arguments. It returns None, or tensors by name to compare with the first
side's, or a function that gives those tensors, so that renaming and gathering them is not timed.
"""

import ctypes
import gc
import pickle
import re
import statistics
import tempfile
import time
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist

from shardwise.state import local_tensor
from shardwise.testing import run

OURS, LIMIT = "shardwise", "limit"


@dataclass(frozen=True)
class Setup:
    """What the command line chose. `smoke` shrinks every size, to check a row in seconds."""

    device: str = "cpu"
    repeats: int | None = None
    smoke: bool = False
    bfloat16: bool = False
    compile: bool = False

    def pick(self, cpu, *, smoke, cuda=None):
        """The size, or set of sizes, for this run. Without one of its own, a GPU takes `cpu`."""
        if self.smoke:
            return smoke
        return cuda if self.device == "cuda" and cuda is not None else cpu

    def rounds(self, default):
        return self.repeats or (2 if self.smoke else default)

    def autocast(self):
        """The context for a forward pass."""
        return torch.autocast(self.device, torch.bfloat16, enabled=self.bfloat16)

    @property
    def dtype(self):
        """What products are computed in."""
        return torch.bfloat16 if self.bfloat16 else torch.float32

    @property
    def tolerance(self):
        """How far two sides may differ, as a share of a tensor's norm."""
        return 5e-2 if self.bfloat16 else 1e-3


def has_bfloat16():
    """Whether the CPU multiplies in bfloat16. Emulated, it is slow and says nothing about speed."""
    return bool(re.search(r"\b(avx512_|amx_)?bf16\b", Path("/proc/cpuinfo").read_text()))


@dataclass(frozen=True)
class Spread:
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values):
        values = list(values)
        return cls(statistics.median(values), min(values), max(values))


@dataclass
class Table:
    """One comparison. The first side is the one that the others are measured against.

    Attributes:
        seconds: by side, one time for each round.
        peak_bytes: by side, how far memory rose during one call, on the rank where it rose most.
        figures: further columns: by heading, a number for some of the sides.
        notes: lines to print below.
    """

    title: str
    seconds: dict[str, list[float]]
    peak_bytes: dict[str, int] = field(default_factory=dict)
    figures: dict[str, dict[str, float]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def ratio(self, side, to=None):
        """`side`'s time over that of `to`, round by round: machines drift within seconds."""
        base = self.seconds[to or next(iter(self.seconds))]
        return Spread.of(a / b for a, b in zip(self.seconds[side], base, strict=True))

    @property
    def fastest_peer(self):
        """Of the sides that are neither the limit nor named `shardwise...`; None without any."""
        peers = [side for side in self.seconds if side != LIMIT and not side.startswith(OURS)]
        return min(peers, key=lambda side: self.ratio(side).median, default=None)


def compare(title, sides, setup, repeats, *, warm_up=True, tolerance=None, check_under=None):
    """Check that `sides` agree, measure their memory, and time them in turn. Call it on all ranks.

    Args:
        repeats: the row's own number of rounds, which the command line may override.
        warm_up: call each side once before anything is measured. Where calls are too dear for that,
            the call that is checked is the only warm-up, unless the sides compile.
        check_under: a context for the checked calls alone. Memory then takes a call of its own.
    """
    checked = {name: side for name, side in sides.items() if name != LIMIT}
    if warm_up or setup.compile:
        for side in checked.values():
            side()
    with check_under or nullcontext():
        peak_bytes = _check(checked, setup, tolerance or setup.tolerance)
    if check_under:
        peak_bytes = {name: peak_memory(side, setup)[1] for name, side in checked.items()}
    return Table(title, time_in_turn(sides, setup, repeats), peak_bytes)


def _check(sides, setup, tolerance):
    """Call each side once, compare it with the first, and return the peaks of their memory."""
    peak_bytes, expected = {}, None
    for name, side in sides.items():
        result, peak_bytes[name] = peak_memory(side, setup)
        result = (result() if callable(result) else result) or {}
        if expected is None:
            # Copies, since the sides may write to the same buffers.
            expected = {key: value.detach().clone() for key, value in result.items()}
        else:
            check_agreement(name, result, expected, tolerance)
        del result
    return peak_bytes


def check_agreement(side, result, expected, tolerance):
    """Raise unless `result` has the names of `expected`, and each tensor is close to its twin."""
    if lacking := expected.keys() - result.keys():
        raise AssertionError(f"{side} gave no {', '.join(sorted(lacking))}.")
    for name, value in result.items():
        if name not in expected or value.shape != expected[name].shape:
            raise AssertionError(f"Only {side} has a {name} of shape {tuple(value.shape)}.")
        ours = expected[name].double()
        difference, norm = float((value.detach().double() - ours).norm()), float(ours.norm())
        if not difference <= tolerance * norm:
            raise AssertionError(
                f"{side} and {OURS} differ in {name} by {difference:.1e}; its norm is {norm:.1e}."
            )


def time_in_turn(sides, setup, repeats):
    """Each side's seconds. Every other round runs backwards, so that a drift favours no side."""
    seconds = {name: [] for name in sides}
    for number in range(setup.rounds(repeats)):
        for name in reversed(sides) if number % 2 else sides:
            _wait_for_all(setup)
            start = time.perf_counter()
            sides[name]()
            _wait_for_all(setup)
            seconds[name].append(time.perf_counter() - start)
    return seconds


def _wait_for_all(setup):
    if setup.device == "cuda":
        torch.cuda.synchronize()
    if _ranks() > 1:
        dist.barrier()


def _ranks():
    return dist.get_world_size() if dist.is_initialized() else 1


def peak_memory(side, setup):
    """Call `side`. Return its result, and the most that any rank's memory rose meanwhile.

    What a side frees of an earlier call hides as much of its rise: see `take_gradients`.
    """
    gc.collect()
    if setup.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        result = side()
        rise = torch.cuda.max_memory_allocated() - before
    else:
        # Freed pages that the allocator kept would be reused without a trace.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = _status("VmRSS")
        result = side()
        rise = max(_status("VmHWM") - before, 0)
    rises = [rise] * _ranks()
    if _ranks() > 1:
        dist.all_gather_object(rises, rise)
    return result, max(rises)


def _status(key):
    return 1024 * int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def take_gradients(module):
    """The gradients of `module` by name. It is left with none, as the next call should find it."""
    gradients = {name: p.grad for name, p in module.named_parameters() if p.grad is not None}
    module.zero_grad()
    return gradients


def saved_bytes(forward, *modules):
    """The bytes that autograd keeps of one `forward()`, other than the weights of `modules`."""
    storages = {}

    def note(tensor):
        storage = local_tensor(tensor.detach()).untyped_storage()
        storages[storage.data_ptr()] = storage
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    for module in modules:
        for weight in module.parameters():
            storages.pop(local_tensor(weight.detach()).untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


def bare_products(setup, shapes):
    """The limit: only the forward product and both gradients of each (rows, in, out, times)."""
    like = {"device": setup.device, "dtype": setup.dtype}
    operands = []
    for m, k, n, times in shapes:
        x, weight = torch.randn(m, k, **like), torch.randn(n, k, **like)
        # Written once here, so that no round pays for the first touch of their pages.
        results = torch.zeros(m, n, **like), torch.zeros_like(x), torch.zeros_like(weight)
        operands.append((x, weight, *results, times))

    def side():
        for x, weight, y, x_gradient, weight_gradient, times in operands:
            for _ in range(times):
                torch.mm(x, weight.T, out=y)
                torch.mm(y, weight, out=x_gradient)
                torch.mm(y.T, x, out=weight_gradient)

    return side


class CannotRun(Exception):
    """This machine lacks something that the rest of a row needs. Other rows still run."""


def need_devices(setup, ranks):
    if setup.device == "cuda" and ranks > (present := torch.cuda.device_count()):
        raise CannotRun(f"it needs {ranks} GPU{'s' * (ranks > 1)}, and this machine has {present}")


def on_ranks(function, ranks, setup, *args):
    """Rank 0's result of `function(setup, *args)` on `ranks` processes that share a group.

    Each has one thread, torch's generator seeded with its rank, and under cuda a GPU as its current
    device. With too few GPUs this ends the row, so yield the tables with the fewest ranks first.
    """
    if setup.device == "cpu":
        return run(function, ranks, setup, *args, timeout=3600)[0]
    need_devices(setup, ranks)
    with tempfile.TemporaryDirectory() as folder:
        job = cloudpickle.dumps((function, (setup, *args)))
        torch.multiprocessing.spawn(_nccl_rank, (ranks, Path(folder), job), nprocs=ranks)
        return pickle.loads(Path(folder, "result").read_bytes())


def _nccl_rank(rank, ranks, folder, job):
    torch.set_num_threads(1)
    torch.cuda.set_device(rank)
    store, device = f"file://{folder / 'store'}", torch.device("cuda", rank)
    dist.init_process_group("nccl", store, rank=rank, world_size=ranks, device_id=device)
    torch.manual_seed(rank)
    function, args = pickle.loads(job)
    result = function(*args)
    if rank == 0:
        (folder / "result").write_bytes(cloudpickle.dumps(result))
    dist.destroy_process_group()
