"""Saving and loading 512 MiB in 32 tensors, sharded by rows. TMPDIR chooses the disk.

Every save is fsynced and goes to a new folder, 9 GiB in all. Loads come from the page cache.
"""

import itertools
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import OURS, time_in_turn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from shardwise import checkpoint

TORCH, RAW = "torch.distributed.checkpoint", "raw write with fsync"


def sharded_state(side):
    ranks = dist.get_world_size()
    mesh = init_device_mesh("cpu", (ranks,))
    torch.manual_seed(dist.get_rank())
    return {
        f"weight{number}": DTensor.from_local(torch.randn(side // ranks, side), mesh, [Shard(0)])
        for number in range(32)
    }


@contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as mine:
        dist.broadcast_object_list(names := [mine])
        yield Path(names[0])
        dist.barrier()


def write_raw(folder, state):
    folder.mkdir(exist_ok=True)
    with (folder / f"rank-{dist.get_rank()}").open("wb") as file:
        for tensor in state.values():
            file.write(tensor.to_local().numpy())
        file.flush()
        os.fsync(file.fileno())


def checked_loads(state, ours, theirs):
    """The sides that load the two folders, once each has given back every bit of `state`."""
    target = {name: torch.empty_like(tensor) for name, tensor in state.items()}
    sides = {
        OURS: lambda: checkpoint.load(ours, target),
        TORCH: lambda: dcp.load(target, checkpoint_id=theirs),
    }
    for peer, side in sides.items():
        for tensor in target.values():
            tensor.zero_()
        side()
        if not all(torch.equal(target[name].to_local(), state[name].to_local()) for name in state):
            raise AssertionError(f"{peer} did not load what it saved.")
    return sides


def measure_save(repeats=5, side=2048):
    state = sharded_state(side)
    with shared_folder() as folder:
        fresh = (folder / str(number) for number in itertools.count())
        sides = {
            OURS: lambda: checkpoint.save(next(fresh), state),
            TORCH: lambda: dcp.save(state, checkpoint_id=next(fresh)),
            RAW: lambda: write_raw(next(fresh), state),
        }
        time_in_turn(sides, 1)
        checked_loads(state, folder / "0", folder / "1")
        return time_in_turn(sides, repeats)


def measure_load(repeats=5, side=2048):
    state = sharded_state(side)
    with shared_folder() as folder:
        checkpoint.save(folder / "ours", state)
        dcp.save(state, checkpoint_id=folder / "theirs")
        return time_in_turn(checked_loads(state, folder / "ours", folder / "theirs"), repeats)
