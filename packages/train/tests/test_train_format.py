"""A stored run of format 1 must open and resume in every release. Never write it again."""

import json
import shutil
from pathlib import Path

import pytest

from shardwise.train import Settings, evaluate, read_metrics, train

STORED = Path(__file__).parent / "data/run_format_1"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A run that stopped after 2 of 5 steps, and what the same run gave without the stop."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    return json.loads(Path("expected.json").read_text())


def test_the_stored_model_has_its_recorded_loss(stored):
    assert evaluate("run", ["data.jsonl"]) == pytest.approx(stored["evaluation"], rel=0, abs=1e-9)


def test_the_stored_run_continues_its_recorded_curve(stored):
    train(Settings(**stored["settings"]))
    for name in ("loss", "grad_norm"):
        found = [line[name] for line in read_metrics("run")]
        assert found == pytest.approx(stored[name], rel=0, abs=1e-9)
