"""Time Shardwise beside its peers: float32, one thread a rank. Run nothing else meanwhile."""

import argparse
from functools import partial
from importlib.metadata import version

import checkpoints
import moe_layer
import packed_step
import planning
from harness import report

from shardwise.testing import run

moe_coarse = partial(moe_layer.measure, d_ff=512, experts=8, top_k=2)

# By name: what to measure, and on how many ranks.
ROWS = {
    "packed-step": (packed_step.measure, [1]),
    "moe-coarse": (moe_coarse, [1, 2]),
    "planning": (planning.measure, [1]),
    "checkpoint-save": (checkpoints.measure_save, [1, 2]),
    "checkpoint-load": (checkpoints.measure_load, [1, 2]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{', '.join(ROWS)}; default: all")
    names = parser.parse_args().rows or ROWS
    if unknown := [name for name in names if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]}; the rows are {', '.join(ROWS)}")
    print(
        ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "lightbinpack"))
    )
    for name in names:
        measure, rank_counts = ROWS[name]
        for ranks in rank_counts:
            seconds = run(measure, ranks, timeout=3600)[0]
            report(f"{name}, {ranks} rank{'s' * (ranks > 1)}", seconds)


if __name__ == "__main__":
    main()
