"""Tables as text and as JSON, and the machine that they were measured on."""

import os
import platform
import re
from dataclasses import asdict
from importlib.metadata import distributions
from pathlib import Path

import torch
from harness import LIMIT, Spread

PACKAGES = ["torch", "numpy", "transformers", "megatron-core", "deepspeed", "lightbinpack"]


def machine(setup):
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    gpus = range(torch.cuda.device_count() if setup.device == "cuda" else 0)
    installed = {found.name.lower().replace("_", "-"): found.version for found in distributions()}
    return {
        "hardware": {
            "cpu": model[1] if model else platform.machine(),
            "cores": len(os.sched_getaffinity(0)),
            "memory_gib": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30),
            "gpus": [torch.cuda.get_device_name(gpu) for gpu in gpus],
        },
        "versions": {
            "python": platform.python_version(),
            **{name: installed[name] for name in PACKAGES if name in installed},
        },
    }


def machine_as_text(hardware, versions):
    parts = [hardware["cpu"], f"{hardware['cores']} cores", f"{hardware['memory_gib']} GiB"]
    software = (f"{name} {version}" for name, version in versions.items())
    return f"{', '.join([*parts, *hardware['gpus']])}\n{', '.join(software)}"


def as_json(table):
    sides = {
        side: {
            "seconds": {**asdict(Spread.of(seconds)), "rounds": seconds},
            "over_first": asdict(table.ratio(side)),
            "peak_bytes": table.peak_bytes.get(side),
            **{name: column[side] for name, column in table.figures.items() if side in column},
        }
        for side, seconds in table.seconds.items()
    }
    peer = table.fastest_peer
    return {
        "title": table.title,
        "sides": sides,
        "fastest_peer": peer,
        "speed_over_fastest_peer": peer and asdict(table.ratio(peer)),
        "share_of_limit": asdict(table.ratio(LIMIT)) if LIMIT in sides else None,
        "notes": table.notes,
    }


def as_text(table):
    peaks = {side: count / 2**20 for side, count in table.peak_bytes.items()}
    columns = {name: c for name, c in {"peak MiB": peaks, **table.figures}.items() if c}
    cells = [["", "ms (range)", "over the first (range)", *columns]]
    for side, seconds in table.seconds.items():
        times = _spread(Spread.of(1000 * value for value in seconds), _number)
        figures = (_number(column[side]) if side in column else "" for column in columns.values())
        cells.append([side, times, _spread(table.ratio(side), "{:.2f}".format), *figures])
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = [
        "   ".join([side.ljust(first), *map(str.rjust, rest, widths)]).rstrip()
        for side, *rest in cells
    ]
    if peer := table.fastest_peer:
        speed = _spread(table.ratio(peer), "{:.2f}x".format)
        lines.append(f"speed over the fastest peer: {speed}, against {peer}")
    if LIMIT in table.seconds:
        lines.append(f"share of the limit: {_spread(table.ratio(LIMIT), '{:.0%}'.format)}")
    return "\n  ".join([table.title, *lines, *table.notes])


def _spread(spread, show):
    return f"{show(spread.median)} ({show(spread.low)} to {show(spread.high)})"


def _number(value):
    return f"{value:,.0f}" if isinstance(value, int) or value >= 100 else f"{value:.3g}"
