"""Loads that differ from the save: meta builds, parts, other names and dtypes, old formats."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

from shardwise.checkpoint import CheckpointError, load, read, save, verify
from shardwise.testing import run

EXACT = {"rtol": 0, "atol": 0}


def job(names=("a", "b"), dtype=torch.float64, device="cpu", prepare=lambda model: None):
    model = nn.Sequential()
    for name in names:
        model.add_module(name, nn.Linear(3, 3, dtype=dtype, device=device))
    prepare(model)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.1)}


def stepped(state):
    state["optimizer"].zero_grad()
    state["model"](torch.ones(3, dtype=state["model"][0].weight.dtype)).square().sum().backward()
    state["optimizer"].step()
    return state


def weights(state):
    return list(state["model"].parameters())


def tie(model):
    model[1].weight = model[0].weight


def test_a_meta_model_gets_memory_and_keeps_its_ties_and_optimizer(tmp_path):
    save(tmp_path, first := stepped(job(prepare=tie)))
    load(tmp_path, second := job(device="meta", prepare=tie))
    assert second["model"].a.weight is second["model"].b.weight
    assert_close(weights(stepped(second)), weights(stepped(first)), **EXACT)


def test_a_meta_model_under_torchs_fsdp_trains_on(tmp_path):
    save(tmp_path, first := stepped(job()))

    def resume():
        mesh = init_device_mesh("cpu", (2,))
        state = job(device="meta", prepare=lambda m: fully_shard(m.append(nn.Tanh()), mesh=mesh))
        load(tmp_path, state)
        return [weight.full_tensor().detach() for weight in weights(stepped(stepped(state)))]

    first["model"].append(nn.Tanh())
    assert_close(run(resume, 2), [weights(stepped(stepped(first)))] * 2, rtol=0, atol=1e-9)


def test_what_would_stay_on_meta_is_refused_before_anything_changes(tmp_path):
    save(tmp_path, job())
    state = job("abc", device="meta")
    state["model"].register_buffer("table", torch.ones(2, device="meta"), persistent=False)
    with pytest.raises(CheckpointError, match="model.c.weight is on the meta.*model.table is on"):
        load(tmp_path, state, allow_missing=True)
    assert all(weight.is_meta for weight in weights(state))


def test_a_partial_load_reports_what_it_left_out_and_leaves_it_alone(tmp_path):
    save(tmp_path, (first := stepped(job())) | {"old": 1})
    state = stepped(job("ac")) | {"new": 2}
    kept = state["model"].c.weight
    before = kept.clone(), state["optimizer"].state[kept]["exp_avg"].clone()
    with pytest.raises(CheckpointError, match="missing from the checkpoint: new$"):
        load(tmp_path, state, allow_missing=["model.c", "optimizer", "ne"], allow_unexpected=True)
    report = load(tmp_path, state, allow_missing=True, allow_unexpected=True)
    assert {"new", "model.c.weight"} < set(report.missing)
    assert {"old", "model.b.weight"} < set(report.unexpected)
    assert state["new"] == 2
    assert_close((kept, state["optimizer"].state[kept]["exp_avg"]), before, **EXACT)
    assert_close(weights(state)[:2], weights(first)[:2], **EXACT)


@pytest.mark.parametrize(
    "rename",
    [
        {"model": "net", "model.a": "net.b", "model.b": "net.a"},
        lambda name: {"model.a": "net.b", "model.b": "net.a"}.get(name[:7], name[:7]) + name[7:],
    ],
)
def test_optimizer_state_follows_a_renamed_parameter(tmp_path, rename):
    save(tmp_path, first := stepped(job("ab")))
    second = job("ba")
    load(tmp_path, {"net": second["model"], "optimizer": second["optimizer"]}, rename=rename)
    assert_close(weights(stepped(second)), weights(stepped(first)), **EXACT)


@pytest.mark.parametrize(
    ("rename", "message"),
    [({"mod": "x"}, "no such name"), ({"model.a": "model.b"}, "gives both"), ({}.get, "gave None")],
)
def test_a_renaming_that_makes_no_sense_is_refused(tmp_path, rename, message):
    save(tmp_path, job())
    with pytest.raises(CheckpointError, match=message):
        load(tmp_path, job(), rename=rename)


def test_only_floats_are_cast_and_only_on_request(tmp_path):
    save(tmp_path, (first := stepped(job(dtype=torch.float32))) | {"count": torch.tensor(1)})
    state = job(dtype=torch.bfloat16)
    with pytest.raises(CheckpointError, match="pass cast=True"):
        load(tmp_path, state, allow_unexpected="count")
    with pytest.raises(CheckpointError, match="count is int64"):
        load(tmp_path, state | {"count": torch.tensor(0.0)}, cast=True)
    load(tmp_path, state, allow_unexpected="count", cast=True)
    assert_close(weights(state), [weight.bfloat16() for weight in weights(first)], **EXACT)
    old, new = (s["optimizer"].state[s["model"].a.weight] for s in (first, state))
    assert_close(new, {k: v if k == "step" else v.bfloat16() for k, v in old.items()}, **EXACT)
    stepped(state)


def test_a_checkpoint_of_format_1_opens():
    """Two ranks wrote it, with `columns` sharded unevenly. Never regenerate it."""
    folder = Path(__file__).parent / "data" / "format_1"
    verify(folder)
    state = job(device="meta", prepare=tie) | {
        "values": None,
        "columns": torch.zeros(2, 3).bfloat16(),
    }
    load(folder, state | {"complex": torch.zeros(1, dtype=torch.complex64)})
    load(folder, values := {"values": None}, allow_unexpected=True)
    assert values["values"] == [(0.9, float("inf")), {1: "a"}, None]
    assert state["columns"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert read(folder)["complex"].tolist() == [1 + 2j]
    assert state["optimizer"].param_groups[0]["lr"] == 0.25
    for number, weight in enumerate(weights(state), 1):
        assert (weight == number).all()
        moments = state["optimizer"].state[weight]
        assert (moments["step"], moments["exp_avg"].unique().item()) == (3, -number)
