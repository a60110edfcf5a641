"""Saving and loading 512 MiB in 32 tensors, sharded by rows. TMPDIR chooses the disk.

Every save is fsynced and goes to a new folder, 10 GiB in all. Loads come from the page cache. The
limit is a raw write or read of the same bytes, in one file a rank.
"""

import itertools
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import LIMIT, OURS, compare, on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from shardwise import checkpoint

TORCH, TENSORS = "torch.distributed.checkpoint", 32


def sharded_state(setup):
    ranks, side = dist.get_world_size(), setup.pick(2048, smoke=64)
    mesh = init_device_mesh(setup.device, (ranks,))
    shards = (torch.randn(side // ranks, side, device=setup.device) for _ in range(TENSORS))
    return {
        f"weight{number}": DTensor.from_local(shard, mesh, [Shard(0)])
        for number, shard in enumerate(shards)
    }


def title(state):
    size, ranks = sum(t.numel() * t.element_size() for t in state.values()), dist.get_world_size()
    return f"{ranks} rank{'s' * (ranks > 1)}, {size / 2**20:g} MiB in {len(state)} tensors"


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
            file.write(tensor.to_local().cpu().numpy())
        file.flush()
        os.fsync(file.fileno())


def read_raw(folder, state):
    with (folder / f"rank-{dist.get_rank()}").open("rb") as file:
        for tensor in state.values():
            local = tensor.to_local()
            host = local if local.is_cpu else torch.empty_like(local, device="cpu", pin_memory=True)
            file.readinto(host.numpy())
            if host is not local:
                local.copy_(host)


def save_torch(folder, state):
    dcp.save(state, checkpoint_id=folder)


def load_torch(folder, state):
    dcp.load(state, checkpoint_id=folder)


SAVES = {OURS: checkpoint.save, TORCH: save_torch, LIMIT: write_raw}
LOADS = {OURS: checkpoint.load, TORCH: load_torch, LIMIT: read_raw}


def round_trips(folder, state):
    """Save under each side's name, and check that its load gives back every bit. Return what
    was loaded into. This is also the warm-up."""
    target = {name: torch.empty_like(tensor) for name, tensor in state.items()}
    for side in SAVES:
        for tensor in target.values():
            tensor.zero_()
        SAVES[side](folder / side, state)
        LOADS[side](folder / side, target)
        if not all(torch.equal(target[name].to_local(), state[name].to_local()) for name in state):
            raise AssertionError(f"{side} did not load what it saved.")
    return target


def measure_save(setup):
    for ranks in (1, 2):
        yield on_ranks(save_table, ranks, setup)


def measure_load(setup):
    for ranks in (1, 2):
        yield on_ranks(load_table, ranks, setup)


def save_table(setup):
    state = sharded_state(setup)
    with shared_folder() as folder:
        round_trips(folder, state)
        fresh = (folder / str(number) for number in itertools.count())
        sides = {side: lambda save=save: save(next(fresh), state) for side, save in SAVES.items()}
        return compare(title(state), sides, setup, repeats=5, warm_up=False)


def load_table(setup):
    state = sharded_state(setup)
    with shared_folder() as folder:
        target = round_trips(folder, state)

        def side(name):
            def call():
                LOADS[name](folder / name, target)

            return call

        sides = {name: side(name) for name in LOADS}
        return compare(title(state), sides, setup, repeats=9, warm_up=False)
