"""`--exact` on a GPU's kernels. `pytest -m soak` runs the same on the CPU."""

import os
import random
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from test_gpu import device, losses, need_two, pytestmark, run_settings  # noqa: F401

from shardwise.packing import TokenStore
from shardwise.state import Grid
from shardwise.train import Choice, Settings, TrainSpec, replay, train
from shardwise.train._step.learner import Learner
from shardwise.train._step.recipe import Recipe

# Rows are long enough for attention's backward to add up several blocks, in any order if it may.
SIZES = {"out": "", "batch_rows": 3, "length": 512, "steps": 3, "exact": True}
MODEL = {"num_layers": 2, "d_model": 128, "d_ff": 72, "mtp_depth": 1, "dropout": 0.1}
KINDS = [
    ({"dtype": "bfloat16"}, {"attention_dropout": 0.0}),
    ({"dtype": "bfloat16", "optimizer": "muon"}, {"attention_dropout": 0.0, "biases.mlp": True}),
    ({"dtype": "float32"}, {}),
]
LAYOUTS = [{"layout": "dp=2"}, {"layout": "fsdp=2,ep=2", "recompute": "block"}]


def curves(device, flags, folder):  # noqa: F811
    found = []
    for options, fields in KINDS:
        settings = Settings(**SIZES, **options, **flags)
        config = TrainSpec().model.configure(Choice("tiny-moe", MODEL | fields, 257))
        recipe = Recipe.of(settings, TrainSpec(), config)
        grid = Grid(recipe.layout, device=device)
        learner, batches = Learner(recipe, grid), recipe.batches(TokenStore(folder / "ids"), grid)
        lines = [learner.step(step, batches.batch_at(step - 1)) for step in (1, 2, 3)]
        assert not any("skipped" in line for line in lines)
        found.append([(x["loss"], x["grad_fingerprint"], x["fingerprint"]) for x in lines])
    return found


def one_rank(rank, device, backend, layouts, folder):  # noqa: F811
    os.environ["LOCAL_RANK"] = "0" if backend == "gloo" else str(rank)
    dist.init_process_group(backend, f"file://{folder / 'store'}", rank=rank, world_size=2)
    torch.save([curves(device, flags, folder) for flags in layouts], folder / f"curves-{rank}")
    dist.destroy_process_group()


@pytest.mark.parametrize("shared", [True, False], ids=["on one device", "on two"])
def test_two_ranks_have_the_bits_of_one(device, shared, tmp_path):  # noqa: F811
    backend, layouts = "gloo", LAYOUTS
    if not shared:
        need_two(device)
        backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
        layouts = [*LAYOUTS, {"layout": "pp=2"}]
    draw = random.Random(0)
    documents = (draw.choices(range(257), k=draw.randint(2, 500)) for _ in range(30))
    TokenStore.write(tmp_path / "ids", documents)
    arguments = device, backend, layouts, tmp_path
    ranks = torch.multiprocessing.spawn(one_rank, arguments, nprocs=2, join=False)
    expected = curves(device, {}, tmp_path)
    while not ranks.join():
        pass
    for rank in range(2):
        assert torch.load(tmp_path / f"curves-{rank}") == [expected] * len(layouts)


def test_a_run_that_resumes_replays_and_follows_the_cpus_curve(device, tmp_path):  # noqa: F811
    settings = run_settings(tmp_path / "run", device, "bfloat16", exact=True, compile=None)
    train(replace(settings, stop_after=4))
    train(settings)
    assert replay(settings.out, 1, recompute="block") == (range(1, 9), None)
    train(run_settings(tmp_path / "plain", "cpu"))
    assert losses(settings.out) == pytest.approx(losses(tmp_path / "plain"), rel=0.02)
