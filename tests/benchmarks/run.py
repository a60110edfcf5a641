"""Time Shardwise beside its peers, with one thread a rank. Run nothing else meanwhile."""

import argparse
import importlib
import json
import sys
import traceback
from dataclasses import asdict
from pathlib import Path

import report
import torch
from harness import CannotRun, Setup

from shardwise.testing import shut_down

# By name, a function of a `Setup` that yields tables. Its module is imported only if it runs.
ROWS = {
    "packed-step": "packed_step.measure",
    "real-model": "real_model.measure",
    "moe-coarse": "moe_layer.measure_coarse",
    "moe-fine": "moe_layer.measure_fine",
    "tp-mlp": "tp_mlp.measure",
    "planning": "planning.measure",
    "checkpoint-save": "checkpoints.measure_save",
    "checkpoint-load": "checkpoints.measure_load",
    "growth": "growth.measure",
    "promise": "promise.measure",
}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"{', '.join(ROWS)}; default: all")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="cuda: larger shapes, in bfloat16")
    add("--repeats", type=int, metavar="N", help="rounds to time; default: each row's own number")
    add("--smoke", action="store_true", help="tiny sizes, which only show that the rows work")
    add("--json", type=Path, metavar="FILE", help="also write the figures here, after each row")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]}; the rows are {', '.join(ROWS)}")
    if arguments.repeats is not None and arguments.repeats < 1:
        parser.error(f"--repeats must be at least 1, not {arguments.repeats}")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"--device cuda needs a GPU, and torch {torch.__version__} finds none")
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        parser.error(f"--json needs a file in a folder that exists, not {arguments.json}")
    return arguments


def run_row(name, setup):
    """Print the row's tables as they come. A row that fails doesn't cost the others their turn."""
    record = {"tables": []}
    module, function = ROWS[name].split(".")
    try:
        for table in getattr(importlib.import_module(module), function)(setup):
            print(f"\n{name}: {report.as_text(table)}", flush=True)
            record["tables"].append(report.as_json(table))
    except CannotRun as reason:
        print(f"\n{name}: {'the rest ' * bool(record['tables'])}not run, as {reason}", flush=True)
        record["not_run"] = str(reason)
    except Exception:
        record["error"] = traceback.format_exc()
        print(f"\n{name} failed:\n{record['error']}", file=sys.stderr, flush=True)
    finally:
        # Peers patch torch and keep global state, which the next row must not inherit.
        shut_down()
    return record


def main():
    arguments = parse_arguments()
    setup = Setup(arguments.device, arguments.repeats, arguments.smoke)
    torch.set_num_threads(1)
    machine, rows = report.machine(setup), {}
    print(report.machine_as_text(**machine), flush=True)
    if setup.smoke:
        print("A smoke run: its figures mean nothing.", flush=True)
    for name in arguments.rows or ROWS:
        rows[name] = run_row(name, setup)
        if arguments.json:
            document = {**machine, "setup": asdict(setup), "rows": rows}
            arguments.json.write_text(json.dumps(document, indent=2) + "\n")
    if failed := [name for name, record in rows.items() if "error" in record]:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
