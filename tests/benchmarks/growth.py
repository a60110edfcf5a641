"""Ten times the tokens, documents, experts and checkpoint, and the memory of ever longer rows.

A side's time over the first side's should not exceed its work over the first's. The planning row
has the growth of planning.
"""

import itertools
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from harness import OURS, Table, compare, on_ranks, peak_memory, take_gradients
from training_steps import document_lengths, packed_rows, with_optimizer

from shardwise import checkpoint
from shardwise.gpt import GPT, GPTConfig
from shardwise.moe import MoE
from shardwise.state import initialize

TINY = GPTConfig(64, 16, 1, 2, 32)


def measure(setup):
    for table in (tokens, documents, experts):
        yield on_ranks(table, 1, setup)
    yield from on_ranks(checkpoints, 1, setup)
    for packed in (True, False):
        yield on_ranks(memory, 1, setup, packed)


def growth(title, cases, setup, repeats):
    """A table of `cases`, which has a side and its work by name. They compute different things."""

    def unchecked(side):
        side()

    sides = {f"{OURS}, {name}": partial(unchecked, side) for name, (side, _) in cases.items()}
    table = compare(title, sides, setup, repeats)
    works = [work for _, work in cases.values()]
    grown = {name: work / works[0] for name, work in zip(sides, works, strict=True)}
    table.figures["work over the first"] = grown
    table.figures["time over work"] = {n: table.ratio(n).median / grown[n] for n in sides}
    return table


def gpt_step(setup, config, lengths):
    """A training step on one row of such documents, and the operations in its products."""
    model, rows = GPT(config, device=setup.device), packed_rows(setup, config, lengths)
    initialize(model, seed=0)

    def gradients():
        with setup.autocast():
            loss = model(**rows).loss
        loss.backward()

    return with_optimizer(model, gradients), sum(n * model.flops_per_token(n) for n in lengths)


def narrow_gpt(setup):
    cpu, cuda = GPTConfig(1024, 128, 2, 4, 352), GPTConfig(32_000, 1024, 8, 16, 2816)
    return setup.pick(cpu, smoke=TINY, cuda=cuda)


def tokens(setup):
    lengths = document_lengths(setup.pick(1024, smoke=32, cuda=8192), setup.pick(200, smoke=8))
    cases = {
        f"{sum(row):,} tokens": gpt_step(setup, narrow_gpt(setup), row)
        for row in (lengths, 10 * lengths)
    }
    return growth("tokens: a training step on one packed row", cases, setup, repeats=7)


def documents(setup):
    count = setup.pick(4096, smoke=128, cuda=32_768)
    few = document_lengths(count, setup.pick(200, smoke=20))
    # Each is cut into ten, of unlike lengths.
    shares = torch.tensor([0, *document_lengths(10**4, 600)[:10]]).cumsum(0)
    pieces = ((n * shares // shares[-1]).diff().tolist() for n in few)
    many = [n for piece in pieces for n in piece if n]
    cases = {f"{len(x):,} documents": gpt_step(setup, narrow_gpt(setup), x) for x in (few, many)}
    return growth(f"documents: a training step on {count:,} tokens", cases, setup, repeats=9)


def experts(setup):
    count, d_model, d_ff = setup.pick(
        (4096, 256, 256), smoke=(64, 16, 16), cuda=(2**15, 1024, 1024)
    )
    x = torch.randn(count, d_model, device=setup.device, requires_grad=True)
    probe, top_k = torch.randn_like(x), 2

    def case(num_experts):
        moe = MoE(d_model, d_ff, num_experts, top_k, device=setup.device)
        initialize(moe, seed=0)

        def side():
            with setup.autocast():
                y, _ = moe(x)
            y.backward(probe.to(y.dtype))
            x.grad = None
            take_gradients(moe)

        return side, 3 * top_k * d_ff + num_experts

    cases = {f"{number} experts": case(number) for number in (8, 80)}
    title = f"experts: forward and backward of {count:,} tokens, top-{top_k}"
    table = growth(title, cases, setup, repeats=11)
    table.notes.append("the work is that of the products; the weights' gradients grow tenfold")
    return table


def checkpoints(setup):
    """Saves are fsynced and go to new folders, 5 GiB in all. Loads come from the page cache."""
    size, saves, loads = setup.pick(2**18, smoke=2**8), {}, {}
    with tempfile.TemporaryDirectory() as folder:
        fresh = (Path(folder, str(number)) for number in itertools.count())

        def save(state):
            checkpoint.save(path := next(fresh), state)
            return path

        for count, elements in [(32, size), (32, 10 * size), (320, size)]:
            state = {str(n): torch.randn(elements, device=setup.device) for n in range(count)}
            target = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
            load = partial(checkpoint.load, save(state), target)
            load()
            torch.testing.assert_close(target, state, rtol=0, atol=0)
            name, work = f"{count} tensors of {elements / 2**18:.3g} MiB", count * elements
            saves[name], loads[name] = (partial(save, state), work), (load, work)
        return [
            growth("checkpoint: save", saves, setup, repeats=5),
            growth("checkpoint: load", loads, setup, repeats=7),
        ]


def memory(setup, packed):
    """One step for each length. Attention within one long document takes quadratic time."""
    cpu, cuda = GPTConfig(256, 64, 2, 1, 176, head_dim=32), GPTConfig(8192, 1024, 8, 16, 2816)
    config, shortest = setup.pick(cpu, smoke=TINY, cuda=cuda), setup.pick(4096, smoke=32)
    kind = "packed documents" if packed else "one document"
    table, per_token = Table(f"memory: a training step on a row of {kind}", {}), {}
    gpt_step(setup, config, [shortest])[0]()
    for length in (shortest, 2 * shortest, 4 * shortest, 8 * shortest):
        step, _ = gpt_step(setup, config, document_lengths(length, 200) if packed else [length])
        name = f"{OURS}, {length:,} tokens"
        seconds, table.peak_bytes[name] = peak_memory(partial(timed, step, setup), setup)
        table.seconds[name], per_token[name] = [seconds], table.peak_bytes[name] / length / 2**10
    table.figures["KiB a token"] = per_token
    table.notes.append("memory is linear in the length if a token's share does not grow")
    return table


def timed(step, setup):
    start = time.perf_counter()
    step()
    if setup.device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start
