"""Models, optimizers and schedulers resume where they stopped, on any layout."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.optim import lr_scheduler

from shardwise.checkpoint import CheckpointError, load, read, save
from shardwise.testing import run


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 3), nn.Tanh()).double()


def train(state, steps):
    for _ in range(steps):
        generator = torch.Generator().manual_seed(state["step"])
        x = torch.randn(4, 5, dtype=torch.float64, generator=generator)
        state["optimizer"].zero_grad()
        state["model"](x).square().sum().backward()
        state["optimizer"].step()
        state["scheduler"].step()
        state["step"] += 1


def job(model, optimizer, schedule=None):
    schedule = schedule or (lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)))
    return {"model": model, "optimizer": optimizer, "scheduler": schedule(optimizer), "step": 0}


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "fused": lambda p: torch.optim.AdamW(p, fused=True),
    "foreach": lambda p: torch.optim.AdamW(p, foreach=True, amsgrad=True),
    "tensor-lr": lambda p: torch.optim.AdamW(p, lr=torch.tensor(0.01)),
    "sgd": lambda p: torch.optim.SGD(p, momentum=0.9),
    "nadam": torch.optim.NAdam,
    "adafactor": torch.optim.Adafactor,
}


@pytest.mark.parametrize("used", [False, True])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_the_next_steps_are_bit_identical(tmp_path, kind, used):
    first, second = (job(m, OPTIMIZERS[kind](m.parameters())) for m in (mlp(0), mlp(1)))
    train(first, 3)
    save(tmp_path, first)
    train(second, int(used))
    load(tmp_path, second)
    train(first, 2)
    train(second, 2)
    assert second["step"] == 5
    assert_same_weights(first["model"], second["model"])


SCHEDULES = {
    "lambda": None,
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 10),
    "milestones": lambda o: lr_scheduler.MultiStepLR(o, [2, 4]),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, 5)], [4]
    ),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_settings_follow_the_parameter_into_other_groups(tmp_path, schedule):
    def build(seed, order):
        model = mlp(seed)
        groups = [
            {"params": [model[0].weight, model[2].weight], "lr": 0.1, "weight_decay": 0.3},
            {"params": [model[2].bias, model[0].bias], "lr": 0.02, "weight_decay": 0.0},
            {"params": [], "lr": 0.1, "weight_decay": 0.3},
            {"params": [], "lr": 0.02, "weight_decay": 0.0},
        ]
        return job(model, torch.optim.AdamW([groups[i] for i in order]), SCHEDULES[schedule])

    first, second = build(0, [0, 1, 2, 3]), build(1, [3, 2, 1, 0])
    train(first, 3)
    save(tmp_path, first)
    load(tmp_path, second)
    assert second["scheduler"].get_last_lr() == first["scheduler"].get_last_lr()[::-1]
    train(first, 3)
    train(second, 3)
    assert_same_weights(first["model"], second["model"])


def test_a_checkpoint_from_before_the_first_step_clears_the_optimizer(tmp_path):
    state = job(model := mlp(), torch.optim.AdamW(model.parameters()))
    save(tmp_path, state)
    train(state, 1)
    load(tmp_path, state)
    assert not state["optimizer"].state


def test_loaded_bfloat16_weights_survive_a_step_with_no_learning_rate(tmp_path):
    first, second = mlp(0).bfloat16(), mlp(1).bfloat16()
    optimizer = torch.optim.AdamW(second.parameters(), lr=0.0)
    save(tmp_path, {"model": first})
    load(tmp_path, {"model": second})
    second(torch.ones(5, dtype=torch.bfloat16)).sum().backward()
    optimizer.step()
    assert_same_weights(first, second)


def test_optimizers_that_cannot_take_the_checkpoint_are_refused(tmp_path):
    model = mlp()
    groups = [{"params": model[0].parameters(), "lr": 0.5}, {"params": model[2].parameters()}]
    save(tmp_path, {"model": model, "optimizer": torch.optim.AdamW(groups)})
    with pytest.raises(CheckpointError, match="share group 0.*lr 0.5 and 0.001"):
        load(tmp_path, {"model": model, "optimizer": torch.optim.AdamW(model.parameters())})
    with pytest.raises(CheckpointError, match="without the settings.*momentum.*SGD"):
        load(tmp_path, {"model": model, "optimizer": torch.optim.SGD(model.parameters())})
    with pytest.raises(CheckpointError, match="has no name; add its module"):
        save(tmp_path, {"optimizer": torch.optim.AdamW(model.parameters())})


def test_tied_weights_are_stored_once(tmp_path):
    def build(tied):
        model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False))
        if tied:
            model[1].weight = model[0].weight
        return model

    tied, untied = build(True), build(False)
    save(tmp_path / "untied", {"model": untied})
    with pytest.raises(CheckpointError, match="model.1.weight is tied to model.0.weight"):
        load(tmp_path / "untied", {"model": tied})
    save(tmp_path / "tied", {"model": tied})
    (file,) = (tmp_path / "tied").glob("*.safetensors")
    assert file.stat().st_size < 2 * tied[0].weight.nbytes
    for target in (untied, build(True)):
        load(tmp_path / "tied", {"model": target})
        assert_same_weights(tied, target)


def test_wrappers_leave_no_trace_in_names(tmp_path):
    def wrapped():
        def wrap(seed):
            model = mlp(seed)
            model[0] = checkpoint_wrapper(model[0])
            return torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager")

        first, second = wrap(0), wrap(1)
        own = nn.ModuleDict({"module": nn.Linear(1, 1, bias=False)})
        save(tmp_path, {"model": first, "own": own})
        load(tmp_path, {"model": second, "own": own})
        assert_same_weights(first, second)

    run(wrapped, 2)
    assert set(read(tmp_path)) == {"own.module.weight", *(f"model.{k}" for k in mlp().state_dict())}


def test_extra_state_of_a_module_comes_back(tmp_path):
    class Tagged(nn.Module):
        tag = None

        def get_extra_state(self):
            return self.tag

        def set_extra_state(self, tag):
            self.tag = tag

    first, second = Tagged(), Tagged()
    first.tag = {"scale": 2.0}
    save(tmp_path, {"model": first})
    load(tmp_path, {"model": second})
    assert second.tag == {"scale": 2.0}


def staged(stage_layers, fill):
    """Stages that each hold some layers and a copy of the embedding, with one group a layer."""
    stages, groups = [], []
    for layers in stage_layers:
        numbers = {"embedding": 9, **{f"layer{index}": index + 1 for index in layers}}
        stage = nn.ParameterDict({name: torch.full((2,), fill * n) for name, n in numbers.items()})
        stages.append(stage)
        groups += [{"params": [stage[name]], "lr": fill * n} for name, n in numbers.items()]
    return {"model": stages, "optimizer": torch.optim.AdamW(groups)}


@pytest.mark.parametrize("layout", [[[[0, 1, 2, 3]]], [[[2], [1]], [[0, 3]]]])
def test_stages_and_their_tied_copies_load_under_another_split(tmp_path, layout):
    run(lambda: save(tmp_path, staged([[[0], [3]], [[2], [1]]][dist.get_rank()], 1.0)), 2)

    def check():
        state, expected = (staged(layout[dist.get_rank()], fill) for fill in (0.0, 1.0))
        load(tmp_path, state)
        for stage, other in zip(state["model"], expected["model"], strict=True):
            assert_same_weights(stage, other)
        assert state["optimizer"].state_dict() == expected["optimizer"].state_dict()

    run(check, len(layout))


def parallel_job(seed, fsdp, tp):
    model = mlp(seed)
    mesh = init_device_mesh("cpu", (fsdp, tp), mesh_dim_names=("fsdp", "tp"))
    if tp > 1:
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if fsdp > 1:
        fully_shard(model, mesh=mesh["fsdp"])
    return job(model, torch.optim.AdamW(model.parameters(), lr=0.1, fused=True))


@pytest.mark.parametrize(
    ("before", "after"), [((2, 2), (4, 1)), ((1, 2), (2, 2)), ((2, 2), (1, 1))]
)
def test_torchs_own_fsdp_and_tensor_parallelism_resume_on_another_mesh(tmp_path, before, after):
    def first():
        state = parallel_job(0, *before)
        train(state, 3)
        save(tmp_path, state)

    def second():
        state = parallel_job(1, *after)
        load(tmp_path, state)
        train(state, 3)
        weights = state["model"].state_dict()
        return {k: w.full_tensor() if isinstance(w, DTensor) else w for k, w in weights.items()}

    reference = job(model := mlp(0), torch.optim.AdamW(model.parameters(), lr=0.1))
    train(reference, 3)
    halfway = copy.deepcopy(model.state_dict())
    train(reference, 3)

    run(first, before[0] * before[1])
    stored = read(tmp_path)
    torch.testing.assert_close(
        {k: stored[f"model.{k}"] for k in halfway}, halfway, rtol=0, atol=1e-9
    )
    for weights in run(second, after[0] * after[1]):
        torch.testing.assert_close(weights, model.state_dict(), rtol=0, atol=1e-9)
