"""Packing a million log-normal lengths into rows of 4,096. No side uses a GPU."""

from dataclasses import replace

import lightbinpack
import numpy as np
from harness import OURS, compare, on_ranks

from shardwise.packing import plan_rows

CAPACITY = 4096
PEER = "lightbinpack"


def lengths(count):
    drawn = np.random.default_rng(0).lognormal(np.log(350), 1, count)
    return drawn.round().clip(1, CAPACITY).astype(np.int64)


def check_plan(array):
    rows = list(plan_rows(array, CAPACITY))
    once = np.array_equal(np.sort(np.concatenate(rows)), np.arange(len(array)))
    if not once or max(array[row].sum() for row in rows) > CAPACITY:
        raise AssertionError("The plan must hold every document once, and no row too many tokens.")


def measure(setup):
    yield on_ranks(table, 1, replace(setup, device="cpu"))


def table(setup):
    count = setup.pick(10**6, smoke=10**4)
    array, tenfold = lengths(count), lengths(10 * count)
    as_list = array.tolist()
    rows = {}

    def ours(name, given):
        return name, lambda: rows.update({name: plan_rows(given, CAPACITY).num_rows})

    sides = dict(
        [
            ours(OURS, array),
            ours(f"{OURS}, from a list", as_list),
            (PEER, lambda: rows.update({PEER: len(lightbinpack.obfd(as_list, CAPACITY))})),
            ours(f"{OURS}, ten times as many", tenfold),
        ]
    )
    check_plan(array)
    result = compare(f"{count:,} lengths into rows of {CAPACITY:,}", sides, setup, repeats=7)
    if rows[OURS] > rows[PEER]:
        raise AssertionError(f"{OURS} needs {rows[OURS]} rows, and {PEER} only {rows[PEER]}.")
    result.figures["rows"] = rows
    result.notes.append(f"no plan can have fewer than {-(-array.sum() // CAPACITY):,} rows")
    return result
