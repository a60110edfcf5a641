"""Format 1, for what `data/format_1` lacks. One process wrote the fixture. Never regenerate it."""

import json
from collections import Counter
from pathlib import Path

import torch
import xxhash
from checkpoint_holder import Holder

from shardwise.checkpoint import load, save

FIXTURE = Path(__file__).parent / "data" / "format_1_objects"


def fresh(max_lr=9.0):
    model = torch.nn.Linear(2, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
    scheduler = torch.optim.lr_scheduler.CyclicLR(optimizer, 0.25, max_lr, 4, cycle_momentum=False)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "box": Holder({})}


def files_of(folder):
    """The manifest without its save's random digits, and the bytes of the one data file."""
    (data,) = folder.glob("*.safetensors")
    manifest = json.loads((folder / "manifest.json").read_text().replace(data.name, "data"))
    return manifest, data.read_bytes()


def test_a_scheduler_and_a_nested_object_of_format_1_load():
    load(FIXTURE, state := fresh())
    assert state["model"].weight.tolist() == [[1, 2]]
    box = state["box"].state
    assert [x.tolist() for x in box["pair"]] == [[3, 4, 5], [1j]]
    assert (type(box["pair"]), type(box["seen"]), box["seen"]) == (tuple, Counter, {7: 2})
    # Saved one step into a climb from 0.25 to 1.25 in four.
    assert state["scheduler"].get_last_lr() == [0.5]
    state["optimizer"].step()
    state["scheduler"].step()
    assert state["optimizer"].param_groups[0]["lr"] == 0.75


def test_a_save_still_writes_format_1(tmp_path):
    load(FIXTURE, state := fresh())
    save(tmp_path, state)
    (found, found_data), (expected, expected_data) = files_of(tmp_path), files_of(FIXTURE)
    assert found_data == expected_data
    for manifest in found, expected:
        # The other fields of a scheduler are torch's, and differ between its releases.
        scheduler = manifest["values"].pop("scheduler")
        assert (scheduler["base_lrs"], scheduler["max_lrs"]) == (None, "$settings")
        del manifest["checksum"]
    assert found == expected


def test_a_checksum_is_the_xxh3_of_a_mebibyte(tmp_path):
    save(tmp_path, {"ones": torch.ones(2**20 + 3, dtype=torch.uint8)})
    (shard,) = files_of(tmp_path)[0]["tensors"]["ones"]["shards"]
    assert shard["checksums"] == [xxhash.xxh3_64_hexdigest(b"\1" * size) for size in (2**20, 3)]
