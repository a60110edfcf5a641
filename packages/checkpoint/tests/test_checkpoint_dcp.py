"""Our format under torch.distributed.checkpoint."""

import errno
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing import assert_close

from shardwise.checkpoint import (
    HuggingFaceReader,
    StorageReader,
    StorageWriter,
    consolidate,
    load,
    read,
    save,
    verify,
)
from shardwise.testing import run

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is .*single process")


def version(number, place=lambda tensor: tensor):
    tensors = {
        "uneven": place(torch.arange(35.0).view(5, 7) * number),
        "row": place(torch.full((1, 3), number, dtype=torch.bfloat16)),
        "scalar": torch.tensor(number),
        "empty": torch.empty(0, 2),
    }
    return {"model": tensors, "step": number, "betas": (0.9, float(number))}


def across_layouts(folder):
    mesh = init_device_mesh("cpu", (2,))

    def placed(number, placement):
        return version(number, lambda tensor: distribute_tensor(tensor, mesh, [placement]))

    saves = [
        lambda state: dcp.save(state, storage_writer=StorageWriter(folder)),
        lambda state: save(folder, state),
    ]
    loads = [
        lambda state: dcp.load(state, storage_reader=StorageReader(folder)),
        lambda state: load(folder, state),
    ]
    for source, target in [(Shard(0), Shard(1)), (Shard(1), Replicate()), (Replicate(), Shard(0))]:
        for number, write in enumerate(saves, 1):
            write(placed(number, source))
            for fill in loads:
                fill(state := placed(0, target))
                for name in ("uneven", "row"):
                    state["model"][name] = state["model"][name].full_tensor()
                assert_close(state, version(number), rtol=0, atol=0)

    consolidate(folder, export := folder / f"export-{mesh.get_rank()}", prefix="model")
    HuggingFaceReader(export).read_into("uneven", out := placed(0, Shard(1))["model"]["uneven"])
    assert torch.equal(out.full_tensor(), version(2)["model"]["uneven"])


def test_either_way_of_saving_loads_either_way_on_another_layout(tmp_path):
    run(across_layouts, 2, tmp_path)


def test_a_caching_planner_replaces_the_checkpoint_and_writes_no_pickle(tmp_path):
    class Planner(dcp.DefaultSavePlanner):
        """The cache is global, by class name."""

    writer, planner = StorageWriter(tmp_path), Planner(enable_plan_caching=True)
    for number in (1, 2, 3):
        dcp.save(version(number), storage_writer=writer, planner=planner)
        verify(tmp_path)
        assert read(tmp_path)["model.scalar"] == number
        assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".safetensors"]


def test_async_save_works(tmp_path):
    dcp.async_save(version(1), storage_writer=StorageWriter(tmp_path), no_dist=True).result()
    assert read(tmp_path)["model.scalar"] == 1


@pytest.mark.parametrize(("call", "count"), [("fsync", 4), ("replace", 2)])
def test_a_failed_save_leaves_the_old_checkpoint_or_the_new(tmp_path, call, count):
    for failing in range(count):
        save(tmp_path, version(1))
        effects = [mock.DEFAULT] * failing + [OSError(errno.ENOSPC, "full")]
        with (
            mock.patch.object(os, call, wraps=getattr(os, call), side_effect=effects),
            pytest.raises(dcp.CheckpointException, match="full"),
        ):
            dcp.save(version(2), storage_writer=StorageWriter(tmp_path))
        load(tmp_path, state := version(0))
        assert_close(state, version(state["step"]))


@pytest.mark.parametrize("value", [Path("data"), {1, 2}])
def test_a_value_that_needs_pickle_is_refused_by_name(tmp_path, value):
    with pytest.raises(dcp.CheckpointException, match=r"odd .*cannot be saved"):
        dcp.save({"odd": value}, storage_writer=StorageWriter(tmp_path))


def test_another_dtype_and_damage_are_refused(tmp_path):
    save(tmp_path, {"w": torch.ones(4)})
    with pytest.raises(dcp.CheckpointException, match="float64 in the state"):
        dcp.load({"w": torch.ones(4).double()}, storage_reader=StorageReader(tmp_path))
    (file,) = tmp_path.glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"x")
    with pytest.raises(dcp.CheckpointException, match=f"{file.name} is damaged"):
        dcp.load({"w": torch.ones(4)}, storage_reader=StorageReader(tmp_path))
