"""On one GPU: run the GPU tests, then race `shardwise train` against compiled transformers.

It needs no network and nothing of Shardwise installed. Each part is a process with a time limit,
and the results are written after each.
"""

import argparse
import json
import os
import shutil
import signal
import sys
import time
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
SOURCES = [str(path) for path in sorted(ROOT.glob("packages/*/src"))]
sys.path[:0] = SOURCES

import gpu_report  # noqa: E402
import gpu_workloads  # noqa: E402
import torch  # noqa: E402
from gpu_process import run_for  # noqa: E402
from gpu_report import OURS  # noqa: E402

from shardwise.train import read_metrics  # noqa: E402

TESTS = ["tests/test_gpu.py", "tests/test_gpu_exact.py"]
PARTS = ["tests", *gpu_workloads.MODELS]
# As shares of the whole time: the most for one part, and the least for one that is not optional.
MOST, LEAST = 0.3, 0.13


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; default: all")
    add("--out", type=Path, default=ROOT / "runs/gpu", metavar="DIR", help="default: runs/gpu")
    add("--minutes", type=float, default=7.75, metavar="X", help="for all parts; default: 7.75")
    add("--micro-rows", type=int, metavar="N", help="default: 4, or 1 with under 70 GiB of memory")
    add("--peak-tflops", type=float, metavar="X", help="in bfloat16, for a GPU that we don't know")
    add("--toy", action="store_true", help="tiny sizes on the CPU, which only show that it works")
    add("--compile", action=argparse.BooleanOptionalAction, help="default: unless --toy")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}; the parts are {', '.join(PARTS)}")
    for name in ("minutes", "micro_rows", "peak_tflops"):
        if (value := getattr(arguments, name)) is not None and not value > 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0, not {value}")
    if not (arguments.toy or torch.cuda.is_available()):
        parser.error(f"torch {torch.__version__} finds no GPU; --toy runs on the CPU")
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make --out {arguments.out}: {error.strerror}")
    if arguments.micro_rows is None:
        large = not arguments.toy and torch.cuda.get_device_properties(0).total_memory > 70 * 2**30
        arguments.micro_rows = 4 if large else 1
    if arguments.compile is None:
        arguments.compile = not arguments.toy
    return arguments


def train_command(settings):
    """`shardwise train`, with a flag for each setting that differs from its default."""
    words = [sys.executable, "-m", "shardwise.train", "train", "--data", *settings.data]
    for name, value in settings.overrides.items():
        words += ["--set", f"{name}={value}"]
    words.append("--compile" if settings.compile else "--no-compile")
    defaults = vars(type(settings)(out=""))
    for name, value in vars(settings).items():
        if name not in ("data", "overrides", "compile") and value != defaults[name]:
            words += [f"--{name.replace('_', '-')}", value]
    return [str(word) for word in words]


class Session:
    """The parts, which take their seconds and return their records, and the results so far."""

    def __init__(self, arguments, scratch):
        self.arguments, self.scratch, self.out = arguments, scratch, arguments.out
        self.log = self.out / "log.txt"
        self.log.write_text("")
        machine = {"device": "CPU" if arguments.toy else torch.cuda.get_device_name()}
        machine |= {name: version(name) for name in ("torch", "transformers") if find_spec(name)}
        self.results = {"machine": machine, "races": {}}

    def run(self, seconds, command, **options):
        with self.log.open("a") as file:
            print("\n$", *command, file=file)
        paths = os.pathsep.join([*SOURCES, *filter(None, [os.environ.get("PYTHONPATH")])])
        changes = {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
        changes |= {"OMP_NUM_THREADS": "1"} if self.arguments.toy else {}
        return run_for(seconds, command, self.log, env=os.environ | changes, **options)

    def tests(self, seconds):
        command = [sys.executable, "-m", "pytest", *TESTS, "-q", "--tb=short"]
        if find_spec("xdist") and not self.arguments.toy:  # Most of their time is the compiler's.
            command += ["--numprocesses=auto", "--maxprocesses=6", "--dist=worksteal"]
        problem = self.run(seconds, command, gently=True, cwd=ROOT)
        self.results["tests"] = {"summary": self.last_logged(), "problem": problem}
        return self.results["tests"]

    def side(self, model, attention, seconds):
        """Train `model` with transformers and this kind of `attention`, or with none as ours."""
        settings, race = self.workload(model)
        settings = replace(settings, out=f"{settings.out}-{attention or OURS}")
        peer = [sys.executable, str(HERE / "gpu_peer.py"), json.dumps(settings.to_dict())]
        problem = self.run(
            seconds,
            [*peer, attention] if attention else train_command(settings),
            done=lambda: len(read_metrics(settings.out)) >= gpu_workloads.STEPS,
        )
        side = gpu_report.summary(read_metrics(settings.out))
        side["problem"] = problem and f"{problem}: {self.last_logged()}"
        ours = race["sides"].get(OURS, {})
        if "first_step" in side.keys() & ours and (how := gpu_report.disagreement(side, ours)):
            side |= {"problem": how, "differs": True}
        race["sides"][f"transformers, {attention}" if attention else OURS] = side
        race["lead"] = gpu_report.lead(race["sides"])
        for trace in () if problem else Path(settings.out).glob("profile/*"):
            copy = shutil.copy(trace, self.out / f"{model}-trace.json.gz")
            race["profile"] = gpu_report.busiest(Path(copy))
        return side

    def workload(self, model):
        """The settings of a race, whose documents are then on disk, and its record."""
        names = ("toy", "micro_rows", "compile", "peak_tflops")
        options = {name: getattr(self.arguments, name) for name in names}
        settings = gpu_workloads.settings_of(model, self.scratch / model, **options)
        if model not in self.results["races"]:
            (self.scratch / model).mkdir()
            records = (json.dumps({"input_ids": ids}) for ids in gpu_workloads.documents(settings))
            Path(*settings.data).write_text("\n".join(records))
            sizes = ", ".join(f"{name} {value}" for name, value in settings.overrides.items())
            rows = f"{settings.batch_rows} rows of {settings.length}, {settings.micro_rows} a pass"
            self.results["races"][model] = {"workload": f"{sizes}; {rows}", "sides": {}}
        return settings, self.results["races"][model]

    def last_logged(self):
        return self.log.read_text(errors="replace").strip().splitlines()[-1][:300]

    def write(self):
        (self.out / "results.json").write_text(json.dumps(self.results, indent=2) + "\n")
        (self.out / "results.txt").write_text(gpu_report.as_text(self.results))


def plan(session, names, toy):
    """The parts that must run, and those that get what time is left, by title."""
    needed, optional = {"tests": session.tests} if "tests" in names else {}, {}
    for model in (name for name in gpu_workloads.MODELS if name in names):
        needed[f"{model}, {OURS}"] = partial(session.side, model, None)
        for attention in ["sdpa"] if toy else ["varlen", "flex_attention"]:
            parts = optional if attention == "flex_attention" else needed
            parts[f"{model}, transformers, {attention}"] = partial(session.side, model, attention)
    return needed, optional


def main():
    start, arguments, failed = time.monotonic(), parse_arguments(), []
    budget = 60 * arguments.minutes
    # So that a termination too ends the part that is running.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with TemporaryDirectory(prefix="shardwise-gpu-") as scratch:
        session = Session(arguments, Path(scratch))
        needed, optional = plan(session, arguments.parts or PARTS, arguments.toy)
        most = budget * max(MOST, 1 / len(needed))
        for index, (title, part) in enumerate((needed | optional).items()):
            began, reserved = time.monotonic(), LEAST * budget * max(len(needed) - index - 1, 0)
            record = part(max(0, min(most, start + budget - began - reserved)))
            record["seconds"] = time.monotonic() - began
            print(f"{title}: {record['problem'] or 'done'} ({record['seconds']:.0f} s)", flush=True)
            session.write()
            if record.get("differs") or (record["problem"] and title in needed):
                failed.append(title)
    print(f"\n{gpu_report.as_text(session.results)}\nThis and log.txt are in {arguments.out}.")
    if failed:
        sys.exit(f"Failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
