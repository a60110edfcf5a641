"""Drawn exact runs have the bits of the smallest layout, also across a resume on another."""

import math
import random
from dataclasses import replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from hypothesis import Phase, given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from shardwise import checkpoint
from shardwise.packing import TokenStore
from shardwise.pipeline import stage_placement
from shardwise.state import Grid, Layout
from shardwise.testing import run
from shardwise.train import Choice, Settings, TrainSpec
from shardwise.train._step.learner import Learner
from shardwise.train._step.recipe import Recipe

TIMED = {"tokens_per_second", "tflops"}
SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero-bubble", "zbv", "dualpipev"]
# What the bits may depend on: tp, cp and etp.
FIXED = [{}] * 5 + [{"tp": 2}, {"tp": 2, "sp": True}, {"cp": 2}, {"etp": 2}, {"tp": 2, "etp": 2}]
FIXED += [{"tp": 2, "cp": 2, "sp": True}, {"cp": 2, "etp": 4}, {"etp": 3}]
ALWAYS = {"mtp_depth": 1, "tie_embeddings": True, "dropout": 0.1}
ALWAYS |= {"num_heads": 4, "num_kv_heads": 2}
# Odd widths put the ends of shards, and of experts' rows, inside a vector of the CPU's.
OPTIONS = {
    "d_model": [24, 32, 40],
    "d_ff": [13, 32, 70],
    "top_k": [1, 2, 3],
    "activation": ["swiglu", "swiglu", "gelu", "silu"],
    "biases.mlp": [False, False, True],
    "moe.shared_d_ff": [None, 10],
    "moe.router_bias": [False, True],
    "moe.score": ["softmax", "sigmoid"],
    "moe.capacity": [None, None, {"factor": 1.0}],
    "moe.z_loss_weight": [0.0, 0.01],
}


def layouts(fixed, experts, most):
    inner = fixed.get("tp", 1) * fixed.get("cp", 1)
    for pp, dp, fsdp, ep in product([1, 2, 4], range(1, 9), range(1, 9), range(1, 9)):
        stage = dp * fsdp * inner
        if pp * stage <= most and not stage % (ep * fixed.get("etp", 1)) and not experts % ep:
            yield Layout(pp=pp, dp=dp, fsdp=fsdp, ep=ep, **fixed)


def drawn_layouts(draw, most):
    """A number of experts, the smallest layout that has some bits, and two that have the same."""
    experts = draw.choice([4, 6, 8])
    choices = ([*layouts(fixed, experts, most)] for fixed in FIXED)
    options = draw.choice([each for each in choices if len(each) > 1])
    return experts, min(options, key=lambda x: x.world_size), *draw.sample(options, 2)


def drawn_flags(draw, layout):
    flags = {"layout": str(layout), "recompute": draw.choice([None, "block", "attention"])}
    if layout.pp > 1:
        return flags | {"schedule": draw.choice(SCHEDULES[: 2 if layout.pp > 2 else None])}
    return flags | {"keep_gathered": draw.choice([False, True])}


def drawn_settings(draw, experts, layers, cp):
    fields = {name: draw.choice(values) for name, values in OPTIONS.items()}
    return Settings(
        out="",
        overrides=ALWAYS | fields | {"num_experts": experts, "num_layers": layers},
        dtype=draw.choice(["bfloat16", "float32"]),
        optimizer=draw.choice(["adamw", "muon"]),
        context=draw.choice(["gather", "ring"]) if cp > 1 else "gather",
        batch_rows=draw.choice([3, 4, 5]),
        micro_rows=draw.choice([None, 2, 3]),
        length=draw.choice([16, 24, 40]),
        clip_norm=draw.choice([0.1, 1.0]),
        seed=draw.randrange(1000),
        steps=3,
        exact=True,
    )


def take_steps(recipe, folder, steps, name):
    """The command's steps, without its checks and reports, which would take most of the time."""
    grid = Grid(recipe.layout, device="cpu")
    learner, batches = Learner(recipe, grid), recipe.batches(TokenStore(folder / "tokens"), grid)
    state = {"model": learner.stages, "optimizer": learner.optimizer}
    if steps[0] > 1:
        checkpoint.load(folder / "middle", state)
    lines = [learner.step(step, batches.batch_at(step - 1)) for step in steps]
    checkpoint.save(folder / name, state)
    return [{name: line[name] for name in line.keys() - TIMED} for line in lines]


def check_case(draw, experts, smallest, *others):
    first, second = (drawn_flags(draw, layout) for layout in others)
    chunks = (stage_placement(x.get("schedule", "1f1b"))[0] for x in (first, second))
    layers = max(layout.pp * count for layout, count in zip(others, chunks, strict=True))
    settings = drawn_settings(draw, experts, layers, smallest.cp)
    config = TrainSpec().model.configure(Choice("tiny-moe", settings.overrides, 257))
    print(settings.given(), smallest, first, second, sep="\n")

    def metrics(flags, *arguments):
        recipe = Recipe.of(replace(settings, **flags), TrainSpec(), config)
        lines, *same = run(take_steps, recipe.layout.world_size, recipe, folder, *arguments)
        assert same == [lines] * len(same)
        return lines

    with TemporaryDirectory() as scratch:
        documents = (draw.choices(range(257), k=draw.randint(2, 20)) for _ in range(70))
        TokenStore.write((folder := Path(scratch)) / "tokens", documents)
        expected = metrics({"layout": str(smallest)}, [1, 2, 3], "plain")
        lines = metrics(first, [1, 2], "middle") + metrics(second, [3], "resumed")
        tensors, expected_tensors = (checkpoint.read(folder / x) for x in ("resumed", "plain"))
    assert lines == expected
    assert len({line["fingerprint"] for line in lines}) == 3
    assert all(math.isfinite(line["grad_norm"]) for line in lines)
    moments = {name: x for name, x in tensors.items() if "exp_avg" in name or "momentum" in name}
    assert any("experts" in name for name in moments)
    assert [name for name, x in moments.items() if not x.any()] == []
    torch.testing.assert_close(tensors, expected_tensors, rtol=0, atol=0)


# A smaller seed is no simpler case, so none is shrunk.
@hypothesis_settings(phases=[Phase.generate], max_examples=1)
@given(st.integers(0, 2**32).map(random.Random))
def test_drawn_runs_on_up_to_four_ranks_have_one_fingerprint_at_every_step(draw):
    check_case(draw, *drawn_layouts(draw, most=4))


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(200))
def test_drawn_runs_on_up_to_eight_ranks_have_one_fingerprint_at_every_step(seed):
    """Four cases in a row share their layouts, since new ones soon need new ranks."""
    check_case(random.Random(seed), *drawn_layouts(random.Random(f"layouts {seed // 4}"), most=8))
