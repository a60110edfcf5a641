"""Hugging Face folders, consolidation and the command, against the stock safetensors library."""

import errno
import itertools
import json
import os
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from shardwise.checkpoint import (
    CheckpointError,
    HuggingFaceReader,
    consolidate,
    contents,
    read,
    save,
    write_hugging_face,
)
from shardwise.checkpoint._command import main

INDEX = "model.safetensors.index.json"
DTYPES = [torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.float64]
SHAPES = st.lists(st.integers(0, 5), max_size=3)
examples = settings(max_examples=40, deadline=None, derandomize=True)


def weights(number, count=3):
    return {f"w{index}": torch.full((4,), float(number)) for index in range(count)}


def stock_load(folder):
    if (folder / "model.safetensors").exists():
        return load_file(folder / "model.safetensors")
    files = json.loads((folder / INDEX).read_text())["weight_map"]
    return {name: load_file(folder / file)[name] for name, file in files.items()}


@examples
@given(st.lists(st.tuples(SHAPES, st.sampled_from(DTYPES)), min_size=1), st.integers(1, 900))
def test_the_stock_library_reads_an_export_aligned_and_cut_to_size(kinds, limit):
    torch.manual_seed(0)
    tensors = {f"w{n}": (torch.rand(shape) * 9).to(dtype) for n, (shape, dtype) in enumerate(kinds)}
    with tempfile.TemporaryDirectory() as name:
        write_hugging_face(folder := Path(name), tensors, max_file_size=limit)
        assert_close(stock_load(folder), tensors, rtol=0, atol=0)
        reader = HuggingFaceReader(folder)
        assert_close({key: reader.read(key) for key in reader.tensors}, tensors, rtol=0, atol=0)
        for path in folder.glob("*.safetensors"):
            assert safe_open(path, "pt").metadata() == {"format": "pt"}
            held = load_file(path).values()
            assert len(held) == 1 or sum(tensor.nbytes for tensor in held) <= limit
            assert all(tensor.data_ptr() % tensor.itemsize == 0 for tensor in held)


def test_a_file_may_hold_thousands_of_tensors(tmp_path):
    tensors = {f"{'layer.' * 9}{n}": torch.arange(500) + n for n in range(1000)}
    write_hugging_face(tmp_path, tensors)
    assert all(torch.equal(tensors.pop(name), x) for name, x in stock_load(tmp_path).items())
    assert not tensors


def test_the_writer_drops_each_tensor_before_it_asks_for_the_next(tmp_path):
    earlier = []

    def make():
        assert all(storage() is None for storage in earlier)
        earlier.append(weakref.ref((tensor := torch.ones(4)).untyped_storage()))
        return tensor

    write_hugging_face(tmp_path, ((f"w{n}", make()) for n in range(5)), max_file_size=32)


@pytest.mark.parametrize(("old", "new"), [(16, 32), (16, 99), (99, 16)])
def test_an_export_leaves_nothing_of_an_earlier_one(tmp_path, old, new):
    write_hugging_face(tmp_path / "fresh", weights(2), max_file_size=new)
    write_hugging_face(used := tmp_path / "used", weights(1), max_file_size=old)
    (used / "config.json").touch()
    write_hugging_face(used, weights(2), max_file_size=new)
    fresh = [path.name for path in (tmp_path / "fresh").iterdir()]
    assert {path.name for path in used.iterdir()} == {"config.json", *fresh}
    assert_close(stock_load(used), weights(2))


@pytest.mark.parametrize("call", ["fsync", "replace", "unlink"])
def test_a_failed_export_never_loads_as_a_mix(tmp_path, call):
    for failing in itertools.count():
        write_hugging_face(tmp_path, weights(1), max_file_size=16)
        effects = itertools.chain(
            [mock.DEFAULT] * failing,
            [OSError(errno.ENOSPC, "full")],
            itertools.repeat(mock.DEFAULT),
        )
        try:
            with mock.patch.object(os, call, wraps=getattr(os, call), side_effect=effects):
                write_hugging_face(tmp_path, weights(2), max_file_size=16)
            break
        except CheckpointError:
            assert not list(tmp_path.glob("*.tmp"))
            if (tmp_path / INDEX).exists():
                assert repr(stock_load(tmp_path)) in (repr(weights(1)), repr(weights(2)))
    assert failing > 2


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ([], "no tensors"),
        ([("a", torch.ones(1))] * 2, "twice"),
        ([("a", 1)], "only tensors"),
        ([("a", torch.ones(1, device="meta"))], "meta"),
        ([("a", torch.ones(1, dtype=torch.complex128))], "complex128"),
    ],
)
def test_bad_tensors_leave_the_earlier_export(tmp_path, pairs, message):
    write_hugging_face(tmp_path, weights(1))
    with pytest.raises(CheckpointError, match=message):
        write_hugging_face(tmp_path, pairs)
    assert_close(stock_load(tmp_path), weights(1))


@examples
@given(SHAPES, st.data())
def test_a_slice_is_right_and_only_its_bytes_are_read(shape, data):
    bound = st.none() | st.integers(-6, 6)
    index = tuple(data.draw(st.lists(st.builds(slice, bound, bound), max_size=len(shape))))
    tensor = torch.arange(float(torch.Size(shape).numel())).view(shape)
    with tempfile.TemporaryDirectory() as folder:
        save_file({"a": torch.ones(3), "w": tensor}, f"{folder}/model.safetensors")
        reader = HuggingFaceReader(folder)
        assert reader.tensors["w"] == (torch.float32, tuple(shape))
        with mock.patch("os.preadv", wraps=os.preadv) as preadv:
            assert torch.equal(reader.read("w", index), tensor[index])
        assert sum(len(call.args[1][0]) for call in preadv.call_args_list) == tensor[index].nbytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_strided_target_of_any_dtype_is_filled_block_by_block(tmp_path, dtype):
    tensor = torch.arange(2e6).view(2, -1)
    save_file({"w": tensor}, tmp_path / "model.safetensors")
    out = torch.nn.Parameter(torch.empty(10**6 - 3, 2, dtype=dtype).T)
    with mock.patch("os.preadv", wraps=os.preadv) as preadv:
        HuggingFaceReader(tmp_path).read_into("w", out, (slice(None), slice(3, None)))
    assert torch.equal(out, tensor[:, 3:].to(dtype))
    assert max(len(call.args[1][0]) for call in preadv.call_args_list) <= 2**20


def test_the_links_of_the_hub_cache_are_followed(tmp_path):
    write_hugging_face(tmp_path / "blobs", weights(1), max_file_size=16)
    (snapshot := tmp_path / "snapshot").mkdir()
    for blob in (tmp_path / "blobs").iterdir():
        (snapshot / blob.name).symlink_to(f"../blobs/{blob.name}")
    assert HuggingFaceReader(snapshot).read("w2").tolist() == [1] * 4


SHARD = "model-00001-of-00003.safetensors"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({INDEX: None}, "has neither"),
        ({INDEX: None, "pytorch_model.bin": b""}, "pickled"),
        ({INDEX: b"{"}, "not JSON"),
        ({INDEX: b"[]"}, "weight_map"),
        ({INDEX: b'{"weight_map": {"w0": "../x.safetensors"}}'}, "not a file in its folder"),
        ({INDEX: b'{"weight_map": {"w0": "/x.safetensors"}}'}, "not a file in its folder"),
        ({INDEX: b'{"weight_map": {"w1": "%s"}}' % SHARD.encode()}, "lacks it"),
        ({SHARD: None}, f"cannot read .*{SHARD}"),
        ({SHARD: b"version https"}, "LFS"),
        ({SHARD: slice(-1)}, f"{SHARD}: it is truncated"),
        ({SHARD: slice(20)}, f"{SHARD}: it is truncated"),
    ],
)
def test_a_bad_folder_is_refused_with_its_cause(tmp_path, files, message):
    write_hugging_face(tmp_path, weights(1), max_file_size=16)
    for name, change in files.items():
        path = tmp_path / name
        if change is None:
            path.unlink()
        else:
            path.write_bytes(path.read_bytes()[change] if isinstance(change, slice) else change)
    with pytest.raises(CheckpointError, match=message):
        HuggingFaceReader(tmp_path)


def test_bad_reads_are_refused(tmp_path):
    write_hugging_face(tmp_path, weights(1))
    reader = HuggingFaceReader(tmp_path)
    with pytest.raises(CheckpointError, match="no tensor x"):
        reader.read("x")
    with pytest.raises(CheckpointError, match="step of 1"):
        reader.read("w0", slice(0, 4, 2))
    with pytest.raises(CheckpointError, match=r"of shape \[3\]"):
        reader.read_into("w0", torch.empty(3))
    write_hugging_face(tmp_path, weights(2, count=4))
    with pytest.raises(CheckpointError, match="changed"):
        reader.read("w0")


def test_names_select_tensors_and_what_is_under_them(tmp_path):
    save(tmp_path, {"model": weights(1, 2), "model2": torch.ones(1), "betas": (1, 2)})
    assert read(tmp_path, "model").keys() == {"model.w0", "model.w1"}
    assert read(tmp_path, ["model.w1", "model2"]).keys() == {"model.w1", "model2"}
    assert contents(tmp_path).values == {"betas": (1, 2)}
    with pytest.raises(CheckpointError, match="'mod'"):
        read(tmp_path, ["model", "mod"])


def test_the_command_lists_verifies_and_exports(tmp_path, capsys):
    save(saved := str(tmp_path / "saved"), {"model": weights(1), "x": torch.ones(1), "step": 7})
    out = tmp_path / "out"
    assert main(["consolidate", saved, str(out), "--prefix=model", "--max-file-size=32B"]) == 0
    assert_close(stock_load(out), weights(1))
    assert main(["verify", saved]) == main(["list", saved]) == main(["list", str(out)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert {"model.w0  float32 [4]", "step      = 7", "w2  float32 [4]"} <= set(lines)


def test_the_command_fails_in_one_line(tmp_path):
    command = [sys.executable, "-m", "shardwise.checkpoint", "verify", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert line.startswith("shardwise-checkpoint: no complete checkpoint")


def test_the_memory_of_an_export_does_not_grow_with_the_number_of_tensors(tmp_path):
    def peak(count):
        # Tied names keep the checkpoint small, and each is still read and written apart.
        save(tmp_path, dict.fromkeys(map(str, range(count)), torch.ones(2**20)))
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            consolidate(tmp_path, tmp_path / "out")
        events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
        return max(itertools.accumulate(x.nbytes() for x in events if x.name() == "[memory]"))

    assert peak(32) == peak(64) == 4 * 2**20
