"""Small inputs on which other checkpoints have loaded without an error and been wrong."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

from shardwise.checkpoint import load, save
from shardwise.testing import run

SETTINGS = {"weight": {"lr": 0.1, "weight_decay": 0.3}, "bias": {"lr": 0.02, "weight_decay": 0.0}}


def job(layers, order, settings):
    model = nn.ModuleDict({layer: nn.Linear(3, 3) for layer in layers})
    groups = [
        {"params": [getattr(layer, kind) for layer in model.values()], **settings.get(kind, {})}
        for kind in order
    ]
    return {"model": model, "optimizer": torch.optim.AdamW(groups)}


@pytest.mark.parametrize("order", [("weight", "bias"), ("bias", "weight")], ids="-".join)
def test_stages_with_their_groups_in_opposite_orders_load_on_one_process(tmp_path, order):
    stages = [("0", ("weight", "bias")), ("1", ("bias", "weight"))]
    run(lambda: save(tmp_path, job(*stages[dist.get_rank()], SETTINGS)), 2)
    load(tmp_path, state := job("01", order, {}))

    groups = {p: group for group in state["optimizer"].param_groups for p in group["params"]}
    found = {
        name: {key: groups[p][key] for key in ("lr", "weight_decay")}
        for name, p in state["model"].named_parameters()
    }
    assert found == {f"{layer}.{kind}": SETTINGS[kind] for layer in "01" for kind in SETTINGS}


def test_all_that_a_rename_publishes_is_durable_before_it_and_the_rename_after(
    tmp_path, monkeypatch
):
    events, fsync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(
        os, "fsync", lambda file: events.append(os.fstat(file).st_ino) or fsync(file)
    )
    monkeypatch.setattr(os, "replace", lambda *paths: events.append("rename") or replace(*paths))
    save(tmp_path, {"x": torch.ones(3)})

    files, folder = [path.stat().st_ino for path in tmp_path.iterdir()], tmp_path.stat().st_ino
    assert sorted(events[:-3]) == sorted(files)
    assert events[-3:] == [folder, "rename", folder]
