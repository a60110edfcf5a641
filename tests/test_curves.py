"""Packing, experts, MTP, a tied head and dropout at once: the trainer draws one process's curve."""

import json
import sys
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwise.pipeline import stage_placement
from shardwise.state import Layout
from shardwise.testing import all_layouts, run
from shardwise.train import Settings, read_metrics, train

SCHEDULES = ["gpipe", "1f1b", "interleaved"]
SCHEDULES += ["zero-bubble", "zbv", "dualpipev"] if torch.__version__ >= "2.13" else []
AXES = ["pp", "dp", "fsdp", "cp", "tp", "sp", "ep", "etp"]
MODEL = {"d_model": 8, "head_dim": 2, "num_heads": 8, "num_kv_heads": 2, "d_ff": 8, "init_std": 0.2}
EVERYTHING = {"mtp_depth": 2, "tie_embeddings": True, "dropout": 0.1}
LAYOUTS = [layout for layout in all_layouts(8, axes=AXES) if layout.world_size in (2, 4, 8)]
TEXTS = [f"{n} squared is {n * n}"[: 1 + n * 5 % 17] for n in range(60)]


def train_without_a_picture(settings):
    """Drawing one would take longer than the run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "matplotlib", None)
        train(settings)


def curve(world_size, **changes):
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "data.jsonl")
        data.write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
        base = Settings(out=Path(folder, "run"), data=[data], model="tiny-moe", steps=3, length=15)
        changed = replace(base, dtype="float64", **changes)
        run(train_without_a_picture, world_size, changed, timeout=600)
        return read_metrics(base.out)


@cache
def shape_and_curve(layers, rows):
    shape = {"overrides": MODEL | EVERYTHING | {"num_layers": layers}, "batch_rows": rows}
    return shape, curve(1, **shape)


def check(layout, schedule, extra_rows=0):
    stages = layout.pp * (stage_placement(schedule)[0] if layout.pp > 1 else 1)
    shape, expected = shape_and_curve(stages, stages * layout.data_size + extra_rows)
    options = {"schedule": schedule} if layout.pp > 1 else {}
    found = curve(layout.world_size, layout=str(layout), **shape, **options)
    assert len(found) == 3
    for line, other in zip(found, expected, strict=True):
        assert line["expert_load"] == other["expert_load"]
        for name in ("loss", "grad_norm", "cross_entropy", "mtp_1", "mtp_2", "balance"):
            assert line[name] == pytest.approx(other[name], rel=0, abs=1e-9), name


@pytest.mark.parametrize(
    ("layout", "schedule", "extra_rows"),
    [
        ("pp=2,cp=2,etp=2", "gpipe", 1),
        pytest.param("pp=2,dp=2,ep=2", "1f1b", 1, marks=pytest.mark.soak),
        ("pp=2,tp=2,sp,ep=2", "interleaved", 0),
        pytest.param("pp=2,fsdp=2,ep=2", "dualpipev", 0, marks=pytest.mark.soak),
        pytest.param("pp=2,fsdp=2,cp=2,ep=4", "dualpipev", 1, marks=pytest.mark.soak),
        ("fsdp=2,tp=2,ep=4", "1f1b", 1),
    ],
)
def test_every_axis_draws_one_processs_curve(layout, schedule, extra_rows):
    check(Layout.parse(layout), schedule, extra_rows)


@pytest.mark.soak
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_schedule_draws_one_processs_curve(schedule):
    check(Layout(pp=2, fsdp=2, ep=2), schedule)


@pytest.mark.soak
@pytest.mark.timeout(3600)
@settings(max_examples=200)
@given(st.sampled_from(LAYOUTS), st.sampled_from(SCHEDULES), st.integers(0, 1))
def test_two_hundred_drawn_layouts_draw_one_processs_curve(layout, schedule, extra_rows):
    check(layout, schedule, extra_rows)


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_every_axis_at_once_on_sixteen_ranks():
    check(Layout.parse("pp=2,fsdp=2,cp=2,tp=2,sp,ep=4"), "1f1b")
