"""`shardwise replay`."""

import argparse
from typing import Any

import shardwise.train
from shardwise.train._cli.flags import add_run, add_settings, count
from shardwise.train._cli.saved import print_once
from shardwise.train._errors import RunError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=_replay)
    add_run(parser)
    about = "the first step to run again; the checkpoint before it is loaded"
    parser.add_argument("--from", dest="first", type=int, required=True, metavar="N", help=about)
    about = "the last step to run again (default: the run's last)"
    parser.add_argument("--to", dest="last", type=count, metavar="M", help=about)
    about = "any with the run's tp, cp and etp (default: the run's)"
    parser.add_argument("--layout", metavar="SPEC", help=about)
    add_settings(parser, "schedule", "recompute", "device", "timeout")


def _replay(**flags: Any) -> None:
    steps, difference = shardwise.train.replay(**flags)
    if difference:
        raise RunError(f"step {steps[-1]} is the first that differs from the run: {difference}")
    print_once(f"Steps {steps[0]} to {steps[-1]} have the run's fingerprints.", layout="any")
