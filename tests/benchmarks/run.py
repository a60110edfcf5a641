"""Time Shardwise beside its peers, with one thread a rank. Run nothing else meanwhile."""

import argparse
import importlib
import json
import sys
import traceback
from dataclasses import asdict, replace
from pathlib import Path

import report
import torch
from harness import CannotRun, Setup, has_bfloat16

from shardwise.testing import shut_down

# By name, a function of a `Setup` that yields tables. Its module is imported only if it runs.
ROWS = {
    "packed-step": "packed_step.measure",
    "exact": "exact_step.measure",
    "real-model": "real_model.measure",
    "adapters": "adapters.measure",
    "fine-tune": "fine_tune.measure",
    "preferences": "preferences.measure",
    "muon": "muon.measure",
    "parallelize": "parallelized.measure",
    "moe-coarse": "moe_layer.measure_coarse",
    "moe-fine": "moe_layer.measure_fine",
    "tp-mlp": "tp_mlp.measure",
    "recurrences": "recurrences.measure",
    "planning": "planning.measure",
    "checkpoint-save": "checkpoints.measure_save",
    "checkpoint-load": "checkpoints.measure_load",
    "growth": "growth.measure",
    "promise": "promise.measure",
}
# These run in bfloat16 too, on a CPU that has the instructions. fine-tune has no other dtype.
IN_BOTH_DTYPES = {"packed-step", "real-model", "moe-coarse", "moe-fine", "tp-mlp", "promise"}
IN_BOTH_DTYPES |= {"adapters"}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"{', '.join(ROWS)}; default: all")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="cuda: larger shapes, in bfloat16")
    add("--dtype", choices=["float32", "bfloat16"], help="on a CPU, only this; default: all it has")
    about = "all sides of packed-step and real-model; default: on a GPU"
    add("--compile", action=argparse.BooleanOptionalAction, help=about)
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
    if arguments.device == "cuda" and arguments.dtype == "float32":
        parser.error("--device cuda runs in bfloat16 only")
    if arguments.dtype == "bfloat16" and not (
        arguments.device == "cuda" or arguments.smoke or has_bfloat16()
    ):
        parser.error("this CPU has no bfloat16 instructions, so --dtype bfloat16 needs --smoke")
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        parser.error(f"--json needs a file in a folder that exists, not {arguments.json}")
    return arguments


def setups_of(name, setup, dtype):
    """How a row runs, by title: once for each dtype that says something about its speed."""
    if setup.device == "cuda" or name not in IN_BOTH_DTYPES:
        return {name: setup}
    setups = {} if dtype == "bfloat16" else {name: setup}
    if dtype == "bfloat16" or (dtype is None and has_bfloat16()):
        setups[f"{name} in bfloat16"] = replace(setup, bfloat16=True)
    return setups


def run_row(title, name, setup):
    """Print the row's tables as they come. A row that fails doesn't cost the others their turn."""
    record = {"tables": []}
    module, function = ROWS[name].split(".")
    try:
        for table in getattr(importlib.import_module(module), function)(setup):
            print(f"\n{title}: {report.as_text(table)}", flush=True)
            record["tables"].append(report.as_json(table))
    except CannotRun as reason:
        print(f"\n{title}: {'the rest ' * bool(record['tables'])}not run, as {reason}", flush=True)
        record["not_run"] = str(reason)
    except Exception:
        record["error"] = traceback.format_exc()
        print(f"\n{title} failed:\n{record['error']}", file=sys.stderr, flush=True)
    finally:
        # Peers patch torch and keep global state, which the next row must not inherit.
        shut_down()
    return record


def main():
    arguments = parse_arguments()
    on_gpu = arguments.device == "cuda"
    compiled = on_gpu if arguments.compile is None else arguments.compile
    setup = Setup(arguments.device, arguments.repeats, arguments.smoke, on_gpu, compiled)
    torch.set_num_threads(1)
    machine, rows = report.machine(setup), {}
    print(report.machine_as_text(**machine), flush=True)
    if setup.smoke:
        print("A smoke run: its figures mean nothing.", flush=True)
    for name in arguments.rows or ROWS:
        for title, variant in setups_of(name, setup, arguments.dtype).items():
            rows[title] = run_row(title, name, variant)
        if arguments.json:
            document = {**machine, "setup": asdict(setup), "rows": rows}
            arguments.json.write_text(json.dumps(document, indent=2) + "\n")
    if failed := [name for name, record in rows.items() if "error" in record]:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
