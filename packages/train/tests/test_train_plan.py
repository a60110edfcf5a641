import argparse
import itertools
import subprocess
import sys
import weakref
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from shardwise import state, testing
from shardwise.gpt import GPT, GPTConfig
from shardwise.pipeline import Pipeline, stage_placement
from shardwise.pipeline._schedules import schedule_named
from shardwise.state import Grid, Layout
from shardwise.train._errors import RunError
from shardwise.train._plan import command, stages
from shardwise.train._plan.flags import SCHEDULES
from shardwise.train._plan.search import Planner
from shardwise.train._plan.workload import Cluster, Workload

LLAMA = GPTConfig.preset("tiny", num_kv_heads=2)
MOE = GPTConfig.preset("tiny-moe", num_layers=2, mtp_depth=1)
GPT2 = GPTConfig.preset("gpt2-small", d_model=64, num_heads=4, num_layers=4, vocab_size=257)


class Saved:
    """The peak of the bytes that autograd holds, without the model's own weights."""

    def __init__(self, model):
        self.model, self.live, self.peak = model, Counter(), 0

    def pack(self, x):
        weights = {self.key(p)[0] for stage in self.model for p in stage.parameters()}
        x, key = x.detach(), self.key(x)
        if key[0] not in weights:
            self.live[key] += 1
            weakref.finalize(x, self.live.subtract, [key])
            self.peak = max(self.peak, sum(size for _, size in +self.live))
        return x

    @staticmethod
    def key(x):
        with torch.no_grad():
            storage = state.local_tensor(x).untyped_storage()
        return storage._cdata, storage.nbytes()


class Sent(TorchDispatchMode):
    """The bytes that this rank's collectives would send round a ring."""

    bytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d":
            group = next(arg for arg in args if isinstance(arg, torch.ScriptObject))
            others = 1 - 1 / dist.ProcessGroup.unbox(group).size()
            if "allreduce" in op.name():
                self.bytes += 2 * others * sum(x.nbytes for x in args[0])
            elif "gather" in op.name() or "scatter" in op.name():
                self.bytes += others * max(args[0].nbytes, args[1].nbytes)
        return op(*args, **(kwargs or {}))


def size(tensors):
    with torch.no_grad():
        return sum(state.local_tensor(x).nbytes for x in tensors)


def build(work, grid):
    chunks, placement = stage_placement(work.schedule)
    model = GPT.stages(
        work.config, grid, chunks, placement, recompute=work.recompute, device="meta"
    )
    if grid.size("fsdp") > 1:
        state.fully_shard(model, grid, [unit for stage in model for unit in stage.units()])
    return model


def real_step(work, layout, watch_traffic=False):
    grid = Grid(layout, device="cpu")
    model = build(work, grid)
    state.initialize(model, 0, device="cpu")
    optimizer = torch.optim.AdamW(state.param_groups(model, 0.1), fused=True)
    ids = torch.arange(work.length).remainder(250).repeat(work.micro_rows, 1)
    key = state.token_keys(0, 0, torch.arange(work.micro_rows), work.length)
    calls = [{"input_ids": ids, "targets": ids, "key": key}] * work.micro_batches(layout)
    pipeline, totals = Pipeline(model, grid, work.schedule), model[0].count(calls)
    saved, sent = Saved(model), Sent()
    with (
        torch.autograd.graph.saved_tensors_hooks(saved.pack, lambda x: x),
        torch.autocast("cpu", torch.bfloat16, enabled=work.dtype == "bfloat16"),
        sent if watch_traffic else torch.enable_grad(),
    ):
        if watch_traffic:  # fake ranks can't answer the pipeline's check that all agree
            for call in calls:
                model[0](**call, totals=totals).loss.backward()
        else:
            pipeline.step(calls, totals)
        state.sync_gradients(model, grid)
    optimizer.step()
    parameters = [p for _, p in state.named_parameters(model)]
    moments = [x for values in optimizer.state.values() for x in values.values()]
    exact = (size(parameters), size(p.grad for p in parameters), size(moments))
    return exact, saved.peak, sent.bytes


def estimate(work, layout):
    return Planner(work, Cluster(layout.world_size)).estimate(layout)


@pytest.mark.parametrize(
    ("config", "spec", "options"),
    [
        (LLAMA, "dp=4", {}),
        (LLAMA, "fsdp=2,tp=2,sp", {"dtype": "bfloat16"}),
        (LLAMA, "fsdp=2,cp=2", {"recompute": "attention"}),
        (LLAMA, "tp=4", {"recompute": "block"}),
        (LLAMA, "pp=4", {}),
        (GPT2, "pp=2,tp=2", {"schedule": "gpipe", "dtype": "bfloat16"}),
        (GPT2, "pp=2,fsdp=2", {"schedule": "interleaved"}),
        (GPT2, "pp=2,dp=2", {"schedule": "zbv"}),
        (MOE, "fsdp=4,ep=2", {}),
        (MOE, "dp=2,tp=2,sp,ep=2,etp=2", {"dtype": "bfloat16"}),
    ],
)
def test_state_is_exact_and_activations_are_within_a_fifth(config, spec, options):
    layout = Layout.parse(spec)
    rows = layout.data_size * (4 if layout.pp > 1 else 1)
    work = Workload(config, 128, rows, **{"dtype": "float32"} | options)
    memory = estimate(work, layout).memory
    ranks = testing.run(real_step, 4, work, layout)
    planned = (memory.parameters, memory.gradients, memory.optimizer)
    assert planned in [exact for exact, _, _ in ranks]
    peak = max(peak for exact, peak, _ in ranks if exact == planned)
    assert memory.activations == pytest.approx(peak, rel=0.2)


def on_fake_ranks(function, *args):
    dist.destroy_process_group()
    dist.init_process_group("fake", rank=0, world_size=1024, store=FakeStore())
    return function(*args)


def gpt3_parameters(work, layout):
    return size(p for _, p in state.named_parameters(build(work, Grid(layout, device="cpu"))))


def gpt3_traffic(work, layout):
    grid = Grid(layout, device="cpu")
    [model] = build(work, grid)
    segments = torch.ones(1, work.length, dtype=torch.long)
    ids = segments.to("meta")
    with Sent() as sent:
        # The fused loss needs the targets' values, which meta tensors lack.
        model(ids, segments, ids, gather_logits=False).logits.sum().backward()
        state.sync_gradients(model, grid)
    return sent.bytes


def test_the_figures_hold_on_a_fake_group_of_1024_ranks():
    gpt3 = Workload(GPTConfig.preset("gpt3"), 1024, 1024), Layout.parse("pp=8,fsdp=16,tp=8,sp")
    layout = Layout.parse("dp=8,fsdp=16,cp=2,tp=4,sp")
    work = Workload(GPT2.replace(d_model=256, vocab_size=1024), 256, 256, dtype="float32")

    whole = Workload(GPTConfig.preset("gpt3", dropout=0.0), 1024, 128, dtype="float32")
    unsharded = Layout.parse("dp=128,tp=8,sp")

    def measure():
        narrow = real_step(work, layout, watch_traffic=True)
        return gpt3_parameters(*gpt3), gpt3_traffic(whole, unsharded), narrow

    try:
        [(parameters, traffic, (exact, peak, sent))] = testing.run(on_fake_ranks, 1, measure)
    finally:
        testing.shut_down()  # that rank's own group is gone
    assert estimate(*gpt3).memory.parameters == parameters
    assert sum(estimate(whole, unsharded).sent.values()) == pytest.approx(traffic, rel=1e-3)
    found = estimate(work, layout)
    assert (found.memory.parameters, found.memory.gradients, found.memory.optimizer) == exact
    assert found.memory.activations == pytest.approx(peak, rel=0.2)
    assert sum(found.sent.values()) == pytest.approx(sent, rel=0.05)


def passes(check, *args):
    try:
        check(*args)
    except ValueError:
        return False
    return True


def test_the_planner_accepts_what_the_schedules_do():
    for name, pp, count in itertools.product(SCHEDULES, range(2, 6), range(1, 20)):
        real = passes(schedule_named(name).check_micro_batches, count, pp)
        assert stages.accepts(name, pp, count, layers=10) == real


def test_the_planner_lists_what_the_model_accepts_fastest_first():
    config = MOE.replace(num_heads=2, num_experts=3)
    ranked = Planner(Workload(config, 32, 8), Cluster(4)).ranked()
    axes = ["pp", "dp", "fsdp", "cp", "tp", "sp", "ep", "etp"]
    every = [x for x in testing.all_layouts(4, axes=axes, min_world=4) if x.tp > 1 or not x.sp]
    assert {x.layout for x in ranked} == {x for x in every if passes(config.check_layout, x)}
    assert [x.seconds for x in ranked] == sorted(x.seconds for x in ranked)


def plan(flags):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    arguments = vars(parser.parse_args(flags.split()))
    arguments.pop("command")(**arguments)


def test_gpt3_has_layouts_that_fit_1024_devices(capsys):
    plan("--model gpt3 --devices 1024 --memory 80GiB --top 3")
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if "%" in line]
    assert len(rows) == 3
    assert all(Layout.parse(row[0]).world_size == 1024 and float(row[1]) <= 80 for row in rows)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--devices 2 --memory 1KiB", "the smallest, .* needs"),
        ("--devices 7 --batch-rows 3", "try --batch-rows 7"),
        ("--devices 2 --model gpt2-small --length 2048", "max_positions=2048"),
    ],
)
def test_an_impossible_plan_says_the_way_out(flags, message):
    with pytest.raises(RunError, match=message):
        plan(flags)


def test_the_flags_need_no_torch():
    modules = "shardwise.train._plan.command, shardwise.train._verify_command"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
