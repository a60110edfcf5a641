"""Two torchrun nodes, each in a network namespace of this test's own. It needs root and `ip`."""

import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import pytest

from shardwise.checkpoint import Manager
from shardwise.train import read_metrics

STEPS = 60
TRAIN = (
    f"-m shardwise.train train --model tiny-moe --steps {STEPS} --length 32 --batch-rows 4 "
    "--set num_layers=2 --set dropout=0.1 --set mtp_depth=1 --dtype float64 --save-every 4"
)
# From a range that is reserved for documentation. The namespaces have no other link.
ADDRESSES = ["192.0.2.1", "192.0.2.2"]


def ip(arguments):
    return subprocess.run(
        ["ip", *arguments.split()], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


@pytest.fixture
def nodes():
    """The names of two namespaces that are joined by a cable."""
    names, made = [f"shardwise-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES], []
    try:
        for name in names:
            ip(f"netns add {name}")
            made.append(name)
        ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield names
    finally:
        for name in made:
            for pid in ip(f"netns pids {name}").split():
                with suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            ip(f"netns delete {name}")


def start(namespace, index, folder):
    command = (
        f"-m torch.distributed.run --nnodes 2 --nproc-per-node 2 --node-rank {index} "
        f"--master-addr {ADDRESSES[0]} --master-port 29500 --local-addr {ADDRESSES[index]} "
        f"{TRAIN} --out broken --layout pp=2,fsdp=2,ep=2"
    )
    with (folder / f"node-{index}.log").open("w") as log:
        return subprocess.Popen(
            ["ip", "netns", "exec", namespace, sys.executable, *command.split()],
            cwd=folder,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "cable"},
            stdout=log,
            stderr=log,
        )


@pytest.mark.soak
@pytest.mark.timeout(600)
def test_a_job_that_loses_a_rank_resumes_on_fewer_and_ends_on_the_same_curve(nodes, tmp_path):
    agents = [start(name, index, tmp_path) for index, name in enumerate(nodes)]
    run = tmp_path / "broken"
    while len(read_metrics(run)) < 10:
        assert all(agent.poll() is None for agent in agents), (tmp_path / "node-0.log").read_text()
        time.sleep(0.05)
    ranks = Path(f"/proc/{agents[1].pid}/task/{agents[1].pid}/children").read_text().split()
    os.kill(int(ranks[-1]), signal.SIGKILL)
    assert all(agent.wait(timeout=120) for agent in agents)
    assert 0 < Manager(run / "checkpoint").latest() < STEPS

    for arguments in ("--out broken --layout tp=2", "--out whole"):
        subprocess.run([sys.executable, *f"{TRAIN} {arguments}".split()], cwd=tmp_path, check=True)
    found, expected = read_metrics(run), read_metrics(tmp_path / "whole")
    assert [line["step"] for line in found] == list(range(1, STEPS + 1))
    for name in ("loss", "grad_norm"):
        curve = [line[name] for line in expected]
        assert [line[name] for line in found] == pytest.approx(curve, rel=0, abs=1e-9)
