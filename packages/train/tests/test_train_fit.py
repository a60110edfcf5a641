import gc
import re
import shlex
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from shardwise import testing
from shardwise.gpt import GPT, GPTConfig
from shardwise.packing import PackedLoader
from shardwise.state import Grid, Layout
from shardwise.train import Settings, TrainSpec
from shardwise.train._cli.main import main
from shardwise.train._errors import RunError
from shardwise.train._job import fit
from shardwise.train._job.device import Device
from shardwise.train._job.needs import ample, least_held
from shardwise.train._spec.model import Choice
from shardwise.train._spec.spec import load_spec
from shardwise.train._step import usage
from shardwise.train._step.learner import Learner
from shardwise.train._step.recipe import Recipe

GIB = 2**30
OWN = f"{Path(__file__).parents[3]}/docs/examples/my_model.py:spec"


@contextmanager
def machine(memory=16, gpus=0, gpu_memory=80):
    with (
        patch.object(fit, "host_memory", lambda: memory * GIB),
        patch("shardwise.train._job.device.torch", __version__="2") as chosen,
        patch.object(usage, "torch") as asked,
    ):
        chosen.cuda.is_available.return_value = gpus > 0
        chosen.cuda.device_count.return_value = asked.cuda.device_count.return_value = gpus
        gpu = SimpleNamespace(total_memory=gpu_memory * GIB)
        asked.cuda.get_device_properties.return_value = gpu
        yield


def job(model="tiny", fields=(), spec=None, **flags):
    spec = spec or TrainSpec()
    config = spec.model.configure(Choice(model, dict(fields)))
    return Settings(out="", **flags), spec, config


def refusal(job, device="cpu", local_ranks=None):
    try:
        ranks = local_ranks or Layout.parse(job[0].layout).world_size
        return fit.check_fit(*job, Device(device), ranks)
    except RunError as error:
        return str(error)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--length 1000000000", r"TiB .* It should fit with --length \d+$"),
        ("--batch-rows 1000000000", r"TiB .* It should fit with --batch-rows \d+$"),
        ("--model gpt3", r"2\.\d TiB .*optimizer state.* Use a smaller model"),
        ("--set num_layers=1000000", "Use a smaller model"),
        ("--set mtp_depth=1000000", "Use a smaller model"),
        ("--model gpt2-small --length 1000000000", "It should fit with .*--length 1024$"),
        ("--set num_layers=1000000000000", "TiB"),
        ("--set vocab_size=1000000000", "optimizer state.* Use a smaller model"),
        ("--model tiny-moe --set num_experts=1000000", "optimizer state.* Use a smaller model"),
        ("--layout dp=100000", "processes.* It should fit with --layout dp=1$"),
        ("--layout fsdp=1000000000000", "processes.* It should fit with --layout dp=1$"),
        ("--model gpt2-small --length 1024 --batch-rows 64", "should fit with --micro-rows 1$"),
        (f"--spec {OWN} --set num_layers=1000000", "for weights.* Use a smaller model"),
        (f"--spec {OWN} --length 1000000000", "for batches.* Use less of --batch-rows or --length"),
    ],
)
def test_the_command_refuses_in_a_line_and_leaves_nothing(flags, message, tmp_path, capsys):
    with machine():
        assert main(["train", "--out", str(tmp_path / "run"), *shlex.split(flags)]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert re.search(r"needs at least .* but this machine has 16.0 GiB\. ", line)
    assert re.search(message, line)
    assert not list(tmp_path.glob("run/[!.]*"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--layout dp=2 --length 1000000000", r"It should fit with --length \d+$"),
        ("--layout dp=2 --batch-rows 1000000000", r"It should fit with --batch-rows \d+$"),
        ("--layout dp=2 --steps 1000000000", "Use fewer --steps"),
        ("--layout dp=100000", "Use a --layout with fewer ranks"),
        ("--layout tp=2 --model gpt2-xl", "--set num_layers=2"),
    ],
)
def test_verify_refuses_too(flags, message, capsys):
    with machine():
        assert main(["verify", *flags.split()]) == 1
    assert re.search(f"verify needs at least .*{message}", capsys.readouterr().err.strip())


def test_each_gpu_holds_one_rank_and_the_host_all_their_processes():
    large = job("gpt2-8b", layout="dp=8", dtype="bfloat16", device="cuda")
    sharded = job("gpt2-8b", layout="fsdp=8", dtype="bfloat16")
    with machine(memory=112, gpus=8):
        message = refusal(large, "cuda")
        assert re.search(r"12\d\.\d GiB of a GPU's memory.* each has 80.0 GiB", message)
        assert message.endswith("It should fit with --layout fsdp=8")
        assert refusal(job("gpt2-8b", dtype="bfloat16"), "cuda").endswith("--layout fsdp=4")
        assert refusal(sharded, "cuda") is None
        assert "this machine has 112.0 GiB" in refusal(sharded, "cpu")
    with machine(memory=0.5, gpus=8):
        assert "processes, but this machine has 512.0 MiB" in refusal(sharded, "cuda")


def test_a_node_answers_only_for_its_own_ranks():
    wide = job("gpt3", layout="pp=8,fsdp=16,tp=8,sp", batch_rows=512, recompute="block")
    with machine(memory=512, gpus=8):
        assert refusal(wide, "cuda", local_ranks=8) is None
        assert refusal(job(layout="dp=100000"), local_ranks=8) is None
    # The middle stages have no vocabulary.
    uneven = job(fields={"vocab_size": 10**8}, layout="pp=4", device="cuda")
    with machine(gpus=4):
        assert refusal(uneven, "cuda", local_ranks=1) is None
        assert "of a GPU's memory" in refusal(uneven, "cuda")


def test_somebodys_own_parts_are_charged_only_what_they_must_hold():
    def freezing(stages, grid, lr, weight_decay):
        raise AssertionError("It is not asked.")

    with machine():  # The weights take 6 GiB.
        assert refusal(job("gpt2-xl"))
        assert refusal(job("gpt2-xl", spec=TrainSpec(optimizer=freezing))) is None
        assert refusal(job(length=10**9, spec=TrainSpec(batches=print))) is None
    own, fields = load_spec(OWN), {"vocab_size": 5 * 10**7}
    with machine(gpus=1):
        assert "meta=True" in refusal(job(fields=fields, spec=own), "cuda")
        on_meta = TrainSpec(model=replace(own.model, meta=True))
        assert refusal(job(fields=fields, spec=on_meta), "cuda") is None


def test_lora_is_charged_its_frozen_weights_and_adapters_alone():
    large = partial(job, "llama3-8b", dtype="bfloat16", device="cuda")  # 15 GiB in 16 bits
    with machine(gpus=2, gpu_memory=16):
        assert "`shardwise plan`" in refusal(large(), "cuda")
        assert refusal(large(lora_rank=16), "cuda") is None
    with machine(gpus=2, gpu_memory=8):
        message = refusal(large(lora_rank=16), "cuda")
        assert re.search(r"15\.1 GiB of a GPU's memory for weights, .* fsdp=N$", message)
        for layout in ("fsdp=2", "tp=2", "pp=2"):
            assert refusal(large(lora_rank=16, layout=layout), "cuda") is None


@pytest.mark.parametrize(
    "fields", [{}, {"moe.layers": [1, 2]}, {"moe.layers": [299]}, {"attention.window": [4, None]}]
)
def test_a_deep_model_is_weighed_right_from_its_first_layers(fields):
    deep = job("tiny-moe", {"num_layers": 304} | fields)
    [held] = least_held(fit._draft(*deep))
    config = GPTConfig.from_dict(deep[2])
    sparse = sum(map(config.has_experts, range(304)))
    one, two, dense = (
        GPT(GPTConfig.preset("tiny-moe", **x), device="meta").num_parameters()
        for x in ({"num_layers": 1}, {"num_layers": 2}, {"num_layers": 2, "moe.layers": [0]})
    )
    assert held.weights == 4 * (one + (sparse - 1) * (two - one) + (304 - sparse) * (dense - one))


def test_the_least_limit_around_the_process_counts_and_so_does_swap(tmp_path):
    files = {
        "cgroup": "3:cpu:/other\n0::/slurm/job/step\n",
        "meminfo": "MemAvailable: 100 kB\nSwapTotal: 2 kB\n",
        "other/memory.max": "1",
        "slurm/memory.max": "8192",
        "slurm/job/memory.max": "4096",
        "slurm/job/step/memory.max": "max",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    paths = {"_CGROUPS": tmp_path / "cgroup", "_MEMINFO": tmp_path / "meminfo"}
    with patch.multiple(usage, _CONTAINER_LIMITS=[tmp_path / "memory.max"], **paths):
        assert usage.host_memory() == 4096 + 2048
        assert usage.free_memory(Grid.alone()) == 4096


def peak_of_tensors(recipe):
    """The most bytes that torch's allocator has given this rank, over a real run."""
    settings, grid = recipe.settings, Grid(recipe.layout, device="cpu")
    seeded = torch.Generator().manual_seed(0)
    documents = torch.randint(250, (64, settings.length // 3), generator=seeded).tolist()
    where = {"data_rank": grid.data_rank, "data_size": grid.data_size, "epochs": None}
    loader = PackedLoader(documents, settings.length, settings.batch_rows, **where)
    gc.collect()  # or the freeing of an earlier run would count against this one
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as seen:
        learner = Learner(recipe, grid)
        for step in range(settings.steps):
            learner.step(step + 1, loader.batch_at(step))
    events = [x for x in seen.profiler.kineto_results.events() if x.name() == "[memory]"]
    return max(accumulate(x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())))


WIDE = {"vocab_size": 8000, "num_layers": 2}
GPT2 = {"d_model": 64, "num_heads": 4, "num_layers": 4, "vocab_size": 257}


@pytest.mark.parametrize(
    ("model", "fields", "flags"),
    [
        ("tiny", {"num_layers": 2}, {}),
        ("tiny", WIDE, {"length": 16, "steps": 1}),
        ("tiny", WIDE, {"length": 6, "batch_rows": 1, "lora_rank": 2, "dtype": "bfloat16"}),
        *(
            pytest.param(*case, marks=pytest.mark.soak)
            for case in [
                ("tiny", {}, {"steps": 1}),
                ("tiny-moe", WIDE, {"length": 6, "lora_rank": 2, "layout": "fsdp=2,ep=2"}),
                ("tiny", {}, {"dtype": "bfloat16"}),
                ("tiny", {}, {"dtype": "float64", "recompute": "block"}),
                ("tiny", WIDE, {"micro_rows": 2, "length": 16}),
                ("tiny-moe", {"num_layers": 2}, {"layout": "pp=2,dp=2,ep=2", "batch_rows": 4}),
                ("tiny", WIDE, {"layout": "fsdp=4", "length": 16}),
                ("tiny", {}, {"layout": "fsdp=2,tp=2,sp", "dtype": "bfloat16"}),
                ("tiny", {"num_heads": 3, "d_model": 48}, {"layout": "tp=2"}),
                ("tiny", {"attention.window": 8}, {"layout": "cp=2", "context": "ring"}),
                ("gpt2-small", GPT2, {"recompute": "attention"}),
                ("gpt2-small", GPT2, {"layout": "pp=2", "schedule": "gpipe"}),
                ("gpt2-small", GPT2, {"layout": "pp=2", "schedule": "interleaved"}),
                ("tiny-moe", {"mtp_depth": 1}, {"layout": "fsdp=4,ep=2"}),
                ("tiny-moe", {"moe.capacity": {"factor": 0.25}}, {}),
                ("tiny-moe", {"num_experts": 64}, {"layout": "dp=2,ep=2", "length": 16}),
            ]
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_a_real_run_holds_more_than_the_bound_and_less_than_ample(model, fields, flags):
    recipe = Recipe.of(*job(model, fields, **{"steps": 2, "length": 128} | flags))
    peaks = testing.run(peak_of_tensors, recipe.layout.world_size, recipe)
    size = recipe.layout.stage_size
    for index, held in enumerate(least_held(recipe)):
        mean = sum(peaks[index * size : (index + 1) * size]) / size
        assert sum(held.peak(recipe).values()) <= mean
    assert max(peaks) <= ample(recipe)
