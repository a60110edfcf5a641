"""Packing a million log-normal lengths into rows of 4,096."""

import lightbinpack
import numpy as np
from harness import OURS, time_in_turn

from shardwise.packing import plan_rows

CAPACITY = 4096


def lengths(count):
    drawn = np.random.default_rng(0).lognormal(np.log(350), 1, count)
    return drawn.round().clip(1, CAPACITY).astype(np.int64)


def measure(repeats=7):
    million, ten_million = lengths(10**6), lengths(10**7)
    as_list = million.tolist()
    ours, theirs = plan_rows(million, CAPACITY).num_rows, len(lightbinpack.obfd(as_list, CAPACITY))
    if ours > theirs:
        raise AssertionError(f"{OURS} needs {ours} rows, and lightbinpack only {theirs}.")
    sides = {
        OURS: lambda: plan_rows(million, CAPACITY),
        "shardwise, from a list": lambda: plan_rows(as_list, CAPACITY),
        "lightbinpack": lambda: lightbinpack.obfd(as_list, CAPACITY),
        "shardwise, ten times as many": lambda: plan_rows(ten_million, CAPACITY),
    }
    return time_in_turn(sides, repeats)
