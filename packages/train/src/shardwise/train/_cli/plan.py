"""`shardwise plan`."""

import argparse
import json
import math
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardwise.train._cli.flags import add_model_flags, add_settings, count, positive, spec_of
from shardwise.train._errors import RunError, blame
from shardwise.train._plan.sizes import UNITS, size_text
from shardwise.train._settings import Settings, flag
from shardwise.train._terminal import printable

if TYPE_CHECKING:
    from shardwise.state import Layout
    from shardwise.train._job.source import Source
    from shardwise.train._plan.search import Estimate, Planner
    from shardwise.train._plan.workload import Workload

# TFLOP/s of the default device, an H100 in bfloat16: by its data sheet, and as assumed.
_PEAK, _SUSTAINED = 989, 400
_LESS_MEMORY = "Use more devices, --recompute block, or less of --micro-rows or --length"
_STEP = ("micro_rows", "dtype", "schedule", "recompute")
# Flag, type, default, help.
_NUMBERS = [
    ("--length", count, None, "tokens in a row (default: the model's positions, at most 2048)"),
    ("--batch-rows", count, None, "rows in a step, over all ranks (default: one for each device)"),
    ("--top", count, 10, "how many layouts to list"),
    ("--node-devices", count, 8, "devices in a node, and the largest tp and etp to try"),
    ("--tflops", positive, None, "a device's sustained TFLOP/s (default: 40%% of its peak)"),
    ("--peak-tflops", positive, None, "its peak, for MFU (default: 989, or none with --tflops)"),
    ("--node-bandwidth", positive, 300, "GB/s that a device sends within its node"),
    ("--network-bandwidth", positive, 40, "GB/s that a device sends between nodes"),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=_plan)
    add_model_flags(parser)
    parser.add_argument("--devices", type=count, metavar="N", help="in the job, to rank layouts")
    parser.add_argument("--layout", metavar="SPEC", help="the one to estimate, such as fsdp=8,tp=2")
    parser.add_argument(
        "--memory", type=_bytes, metavar="SIZE", help="of a device, such as 80GiB (default: any)"
    )
    add_settings(parser, dtype="bfloat16")
    parser.add_argument(
        "--micro-rows", type=int, default=1, metavar="N", help="rows in a micro-batch (default: 1)"
    )
    add_settings(parser, ignore_fields=[])
    for name, kind, default, about in _NUMBERS:
        about += "" if default is None else f" (default: {default})"
        parser.add_argument(name, type=kind, default=default, metavar="N", help=about)


def _plan(**given: Any) -> None:
    from shardwise.train._plan.search import Planner
    from shardwise.train._plan.workload import Cluster
    from shardwise.train._step.recipe import parse_layout

    flags = argparse.Namespace(**given)
    is_open = "-1" in (flags.layout or "")
    if is_open and flags.devices is None:
        raise RunError(f"--layout {flags.layout} has an axis of -1: give --devices N")
    ranks = flags.devices if is_open else None
    chosen = None if flags.layout is None else parse_layout(flags.layout, ranks)
    devices, memory = chosen.world_size if chosen else flags.devices, flags.memory or math.inf
    if devices is None:
        raise RunError("give --devices N to rank layouts, or --layout SPEC to estimate one")
    if flags.devices not in (None, devices):
        raise RunError(
            f"--layout {flags.layout}: it has {devices} ranks, but --devices is {flags.devices}"
        )
    tflops, peak = _speeds(flags.tflops, flags.peak_tflops)
    work, source = _workload(flags, devices)
    rates = (tflops * 1e12, flags.node_bandwidth * 1e9, flags.network_bandwidth * 1e9)
    with blame("cannot plan this model", TypeError, ValueError):
        planner = Planner(work, Cluster(devices, flags.node_devices, *rates, memory))
    estimates, remark = _one(planner, chosen) if chosen else _all(planner)

    total, active = planner.model.parameters, planner.model.active
    sparse = f", {_number(active)} active for a token" if active < total else ""
    print(f"{printable(flags.model)}: {_number(total)} parameters{sparse}.")
    print(f"On {devices} devices: {_batch(work)}, {work.dtype}, {work.schedule}.")
    print(f"{remark} Sizes are for one rank and one step.\n")
    print(_table(estimates[: flags.top], peak))
    if chosen:
        _print_details(estimates[0])
    against = f"MFU is against a peak of {peak:g} TFLOP/s" if peak else "For MFU, add --peak-tflops"
    print(
        f"\nAt {tflops:g} TFLOP/s sustained, {flags.node_bandwidth:g} GB/s within a node of "
        f"{flags.node_devices} and {flags.network_bandwidth:g} GB/s between nodes, with no "
        f"latency.\n{against}. These are estimates, not checked on a GPU."
    )
    if (needed := estimates[0].memory.total) > memory:
        raise RunError(f"{chosen} needs {size_text(needed)}, more than --memory. {_LESS_MEMORY}")
    how = "from scratch " * bool(source.bare)
    if source.bare and source.name != flags.model:
        print(f"\n{printable(flags.model)} has no weights that can be loaded.")
    print(f"\nTo train {how}on {'it' if chosen else 'the first, or on another with its --layout'}:")
    print(printable(_train_command(flags, source, work, estimates[0].layout)))


def _workload(flags: argparse.Namespace, devices: int) -> tuple["Workload", "Source"]:
    from shardwise.gpt import GPTConfig
    from shardwise.train._job.source import Source, configure, find, require_parts
    from shardwise.train._plan.workload import Workload
    from shardwise.train._spec.gpt import GPTModel

    step = {name: getattr(flags, name) for name in _STEP}
    Settings(out="", **step)  # refuses what train would
    spec = spec_of(flags.spec)
    if not isinstance(kind := spec.model, GPTModel):
        raise RunError(f"plan needs a GPTModel, and {flags.spec} has a {type(kind).__name__}")
    source = find(kind, flags.model, chosen=flags.model is not Settings.model)
    if source.run:
        require_parts(spec, source.run, ["model"], f"--model {source.name}")
    choice = source.choice(kind, dict(flags.overrides), flags.ignore_fields, None)
    if "model_type" in (fields := configure(kind, choice)):
        raise RunError(
            f"plan needs a GPT, whose layers state their costs, and {flags.model} is transformers' "
            f"own {fields['model_type']}: try a layout with verify, or with train --stop-after 1"
        )
    config = GPTConfig.from_dict(fields)
    try:
        source.check_weight_files(kind)
    except RunError:  # A plan needs none, and the command that it prints must run.
        bare = Path(source.name, "config.json")
        source = Source(str(bare), bare=bare)
    length = flags.length or min(config.max_positions or 2048, 2048)
    if config.positions == "learned" and length > (config.max_positions or 0):
        raise RunError(
            f"--length {length} is beyond the model's {config.max_positions} learned positions; "
            f"add --set max_positions={length}"
        )
    rows = flags.batch_rows or devices * flags.micro_rows
    return Workload(config, length, rows, block=kind.block, **step), source


def _speeds(sustained: float | None, peak: float | None) -> tuple[float, float | None]:
    """What `--tflops` and `--peak-tflops` come to. Another device than ours has no known peak."""
    if sustained is None:
        return (peak or _PEAK) * _SUSTAINED / _PEAK, peak or _PEAK
    if peak and sustained > peak:
        raise RunError(f"--tflops {sustained:g} is above --peak-tflops {peak:g}")
    return sustained, peak


def _one(planner: "Planner", layout: "Layout") -> tuple[list["Estimate"], str]:
    if reason := planner.refusal(layout):
        raise RunError(f"--layout {layout}: {reason}")
    count = planner.work.micro_batches(layout)
    return [planner.estimate(layout)], f"Micro-batches on a rank: {count}."


def _all(planner: "Planner") -> tuple[list["Estimate"], str]:
    """The layouts that fit, the fastest first, and how many there are in words."""
    work, devices, memory = planner.work, planner.cluster.devices, planner.cluster.memory
    if not (valid := planner.ranked()):
        raise RunError(
            f"no layout of {devices} devices runs this model on {_batch(work)} without padding; "
            f"try --batch-rows {devices * work.micro_rows}"
        )
    if not (fitting := [found for found in valid if found.memory.total <= memory]):
        least = min(valid, key=lambda found: found.memory.total)
        raise RunError(
            f"none of {len(valid)} layouts fits --memory: the smallest, {least.layout}, needs "
            f"{size_text(least.memory.total)}. {_LESS_MEMORY}"
        )
    fit = f", and {len(fitting)} fit in {size_text(memory)}" if memory < math.inf else ""
    return fitting, f"{len(valid)} layouts are valid{fit}."


def _batch(work: "Workload") -> str:
    return f"{work.batch_rows} rows of {work.length} tokens in micro-batches of {work.micro_rows}"


def _train_command(
    flags: argparse.Namespace, source: "Source", work: "Workload", layout: "Layout"
) -> str:
    """Every flag that the figures depend on, as train's defaults are for small runs on a CPU."""
    out = "next-run" if Path(source.name).resolve() == Path("run").resolve() else "run"
    words = ["shardwise", "train", "--out", out, "--model", source.name]
    words += [word for name in flags.ignore_fields for word in ("--ignore-field", name)]
    # Or train would give a preset its tokenizer's vocabulary.
    preset = not (source.folder or source.bare or source.run)
    sized = {"vocab_size": work.config.vocab_size} if preset else {}
    for name, value in (sized | dict(flags.overrides)).items():
        words += ["--set", f"{name}={value if isinstance(value, str) else json.dumps(value)}"]
    for name in ("length", "batch_rows", *_STEP):
        if (value := getattr(work, name)) is not None and (name != "schedule" or layout.pp > 1):
            words += [flag(name), str(value)]
    spec = ["--spec", flags.spec] if flags.spec else []
    return shlex.join([*words, "--layout", str(layout), *spec])


def _table(estimates: Sequence["Estimate"], peak: float | None) -> str:
    names = ["layout", "memory", "state", "activations", "buffers", "sent", "bubble", "step"]
    rows = [names + ["MFU"] * bool(peak)]
    for layout, memory, timing, _, bubble, flops in estimates:
        state = memory.parameters + memory.gradients + memory.optimizer
        sizes = (memory.total, state, memory.activations, memory.buffers, sum(timing.sent.values()))
        mfu = [f"{flops / 1e12 / peak:.1%}"] if peak else []
        times = (f"{bubble:.1%}", f"{timing.seconds:.3g} s", *mfu)
        rows.append([str(layout), *map(size_text, sizes), *times])
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows
    )


def _print_details(found: "Estimate") -> None:
    timing = found.timing
    print(f"\nIt computes for {timing.computing:.3g} s, and waits {timing.waiting:.3g} s for data.")
    if sent := [f"{size_text(size)} over {axis}" for axis, size in timing.sent.items() if size]:
        print(f"It sends {', '.join(sent)}.")
    if timing.sent["fsdp"]:
        when = "once a step, and keeps them" if found.kept else "for each pass"
        print(f"FSDP gathers the weights {when}.")


def _number(amount: int) -> str:
    units = {"T": 1e12, "B": 1e9, "M": 1e6}
    scaled = (f"{amount / unit:.2f}{name}" for name, unit in units.items() if amount >= unit)
    return next(scaled, f"{amount:,}")


def _bytes(text: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([a-z]+)", text.strip().lower())
    if not match or match[2] not in UNITS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 80GiB or 24GB")
    return float(match[1]) * UNITS[match[2]]
