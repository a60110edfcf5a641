"""The figures of gpu.py, from its sides' metrics and traces, and those figures as text."""

import gzip
import json
import math
from collections import Counter
from statistics import median

from gpu_workloads import TIMED

OURS = "shardwise"
# How far the sides' first steps may differ in bfloat16. Random weights all give much the same
# loss, so it is the gradient that tells whether two models are one.
TOLERANCES = {"tokens": 0, "cross_entropy": 1e-3, "grad_norm": 5e-2}


def summary(lines):
    """A side's figures from its metrics, or none if it got to no timed step."""
    if not (timed := lines[TIMED]):
        return {}
    speeds = [line["tokens_per_second"] for line in timed]
    return {
        "tokens_per_second": median(speeds),
        "tokens_per_second_by_step": speeds,
        **{name: median(x[name] for x in timed) for name in ("tflops", "mfu") if name in timed[0]},
        "peak_memory": timed[-1]["peak_memory"],
        "first_step": {name: lines[0][name] for name in TOLERANCES},
        "first_step_seconds": lines[0]["tokens"] / lines[0]["tokens_per_second"],
    }


def disagreement(theirs, ours):
    """What shows that two sides do not compute the same, if anything does."""
    for name, tolerance in TOLERANCES.items():
        a, b = theirs["first_step"][name], ours["first_step"][name]
        if None in (a, b) or not math.isclose(a, b, rel_tol=tolerance):
            return f"has a first {name} of {a}, and {OURS} of {b}"
    return None


def lead(sides):
    """Our speed over that of the fastest other side, step by step; None without both."""
    timed = {name: side for name, side in sides.items() if "tokens_per_second" in side}
    peers = [name for name, side in timed.items() if name != OURS and not side.get("differs")]
    if OURS not in timed or not peers:
        return None
    peer = max(peers, key=lambda name: timed[name]["tokens_per_second"])
    speeds = (timed[name]["tokens_per_second_by_step"] for name in (OURS, peer))
    ratios = [ours / theirs for ours, theirs in zip(*speeds, strict=False)]
    return {"over": peer, "median": median(ratios), "low": min(ratios), "high": max(ratios)}


def busiest(trace, count=20):
    """The milliseconds of a trace's longest kernels, or on a CPU of its operators, which nest."""
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    kind = "kernel" if any(event.get("cat") == "kernel" for event in events) else "cpu_op"
    totals = Counter()
    for event in events:
        if event.get("cat") == kind:
            totals[event["name"]] += event["dur"] / 1000
    return {"trace": trace.name, "total_ms": totals.total(), "ms": dict(totals.most_common(count))}


def as_text(results):
    lines = [", ".join(f"{name} {value}" for name, value in results["machine"].items())]
    if tests := results.get("tests"):
        lines += ["", f"tests: {tests['summary']}" + _problem(tests)]
    for name, race in results["races"].items():
        lines += ["", f"{name}: {race['workload']}"]
        lines += [f"  {side:30}{_figures(x)}{_problem(x)}" for side, x in race["sides"].items()]
        if ratio := race.get("lead"):
            text = "  speed over {over}: {median:.2f}x ({low:.2f} to {high:.2f})"
            lines.append(text.format(**ratio))
        if profile := race.get("profile"):
            lines.append(f"  {profile['total_ms']:,.0f} ms in {profile['trace']}, of which:")
            lines += [f"  {ms:10.1f} ms  {kernel:.100}" for kernel, ms in profile["ms"].items()]
    return "\n".join(lines) + "\n"


def _figures(side):
    if "tokens_per_second" not in side:
        return "no timed step"
    speeds = side["tokens_per_second_by_step"]
    parts = [
        f"{side['tokens_per_second']:,.0f} tokens/s ({min(speeds):,.0f} to {max(speeds):,.0f})",
        f"{side['tflops']:.4g} TFLOP/s",
        f"MFU {side['mfu']:.1%}" if "mfu" in side else "MFU needs --peak-tflops",
        f"peak {side['peak_memory'] / 2**30:.1f} GiB",
    ]
    return ", ".join(parts)


def _problem(part):
    return f"; it {part['problem']}" if part["problem"] else ""
