"""The benchmarks import, and gpu.py runs at toy size, to be ready for the first GPU it meets."""

import importlib
import inspect
import json
import os
import runpy
import subprocess
import sys
from argparse import Namespace
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import varlen

from shardwise.gpt import GPTConfig
from shardwise.packing import PackedBatch
from shardwise.train import read_metrics

BENCHMARKS = Path(__file__).with_name("benchmarks")
NEED_A_PEER = {"peer_deepspeed", "peer_megatron", "planning"}  # which only `bench` installs


def gpu(out, *arguments):
    """The finished command, and its results."""
    command = [sys.executable, BENCHMARKS / "gpu.py", "--toy", "--out", out, *arguments]
    environment = os.environ | {"PYTHONPATH": "", "CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.run(command, cwd=out, env=environment, capture_output=True, text=True)
    return process, json.loads((out / "results.json").read_text())


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


def test_the_benchmarks_import(module):
    for name in sorted({path.stem for path in BENCHMARKS.glob("*.py")} - NEED_A_PEER):
        module(name)


def test_the_sides_of_a_race_take_the_same_first_step(module, monkeypatch, tmp_path):
    """In this process, as one for each side costs seconds of imports."""
    command = module("gpu")
    options = Namespace(out=tmp_path, toy=True, micro_rows=1, compile=False, peak_tflops=2.0)
    settings, _ = command.Session(options, tmp_path).workload("moe")
    ours, theirs = (replace(settings, out=tmp_path / x, steps=1, profile=None) for x in "ab")
    monkeypatch.setattr(sys, "argv", command.train_command(ours)[2:])
    with pytest.raises(SystemExit, match="^0$"):
        runpy.run_module("shardwise.train", run_name="__main__")
    module("gpu_peer").main(theirs, "sdpa")
    [line], [expected] = read_metrics(theirs.out), read_metrics(ours.out)
    for name in ("tokens", "cross_entropy", "grad_norm"):
        assert line[name] == pytest.approx(expected[name], rel=5e-3)


@pytest.mark.soak
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("flags", [[], ["--compile"]], ids=["eager", "compiled"])
def test_the_command_tests_races_and_profiles(tmp_path, flags):
    process, results = gpu(tmp_path, "--minutes=60", "--peak-tflops=2", *flags)
    assert process.returncode == 0, process.stdout + (tmp_path / "log.txt").read_text()
    assert "skipped" in results["tests"]["summary"]
    assert list(results["races"]) == ["llama", "moe"]
    for race in results["races"].values():
        ours, theirs = race["sides"].values()
        assert theirs["first_step"] == pytest.approx(ours["first_step"], rel=5e-3)
        for side in (ours, theirs):
            assert len(side["tokens_per_second_by_step"]) == 8
            assert side["mfu"] == pytest.approx(side["tflops"] / 2)
            assert side["peak_memory"] > 0
        assert race["lead"]["over"] == "transformers, sdpa"
        assert (tmp_path / race["profile"]["trace"]).exists()
    assert (tmp_path / "results.txt").read_text() in process.stdout


def test_parts_that_run_out_of_time_are_named_and_cost_no_other_its_turn(tmp_path):
    process, results = gpu(tmp_path, "llama", "--minutes=1e-6")
    assert process.stderr == "Failed: llama, shardwise; llama, transformers, sdpa\n"
    for side in results["races"]["llama"]["sides"].values():
        assert side["problem"].startswith("was stopped at its limit")


def test_a_part_that_fails_gives_its_status_and_its_output(module, tmp_path):
    command, log = [sys.executable, "-c", "raise SystemExit('out of memory')"], tmp_path / "log"
    assert module("gpu_process").run_for(60, command, log) == "ended with status 1"
    assert log.read_text() == "out of memory\n"


def test_the_lead_is_over_the_fastest_side_that_computes_the_same(module):
    report = module("gpu_report")

    def side(speed, grad_norm=1.0):
        line = {"tokens": 9, "cross_entropy": 5.0, "grad_norm": grad_norm, "peak_memory": 1}
        return report.summary([line | {"tokens_per_second": speed}] * 12)

    sides = {"shardwise": side(6), "slow": side(2), "fast": side(4), "crashed": report.summary([])}
    assert report.disagreement(sides["fast"], sides["shardwise"]) is None
    assert "grad_norm of 2.0" in report.disagreement(side(9, 2.0), sides["shardwise"])
    lead = report.lead(sides | {"wrong": side(9, 2.0) | {"differs": True}})
    assert (lead["over"], lead["median"]) == ("fast", 1.5)


def test_the_peers_varlen_attention_equals_its_sdpa(module, monkeypatch, tmp_path):
    """The kernel has no CPU version, so a plain one takes its arguments."""
    signature, calls = inspect.signature(varlen.varlen_attn), []

    def kernel(*arguments, **options):
        calls.append(signature.bind(*arguments, **options))
        *tensors, bounds, _, longest, _ = arguments
        assert (bounds.dtype, options["window_size"]) == (torch.int32, (-1, 0))
        assert bounds[-1] == len(tensors[0])
        assert bounds.diff().max() <= longest
        causal = {"is_causal": True, "scale": options["scale"], "enable_gqa": True}
        outputs = (
            F.scaled_dot_product_attention(*(x[a:b].transpose(0, 1) for x in tensors), **causal)
            for a, b in pairwise(bounds)
        )
        return torch.cat([out.transpose(0, 1) for out in outputs])

    peer, training = module("gpu_peer"), module("peer_training")
    monkeypatch.setattr(varlen, "varlen_attn", kernel)
    options = {"toy": True, "micro_rows": 1, "compile": False, "peak_tflops": None}
    settings = module("gpu_workloads").settings_of("llama", tmp_path, **options)
    config = GPTConfig.preset("tiny", **settings.overrides)
    batch = PackedBatch.from_documents([range(n, 2 * n) for n in (12, 5, 1, 7, 3)], 12)

    def logits(attention):
        model = peer.twin(config, settings, attention)
        return batch.unpad(model(**training.packed_inputs(batch, attention, "cpu")).logits)

    torch.testing.assert_close(logits("varlen"), logits("sdpa"))
    assert len(calls) == config.num_layers
