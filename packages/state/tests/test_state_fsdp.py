"""The guards around FSDP2, and life inside the calling code's own mesh."""

import pytest
import torch
import torch.distributed as dist
from state_models import Model, gradients, mine, plain_gradients, rows
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.testing import assert_close

from shardwise.state import (
    Grid,
    Layout,
    Normal,
    add_parameter,
    clip_grad_norm_,
    collectives,
    full_state_dict,
    fully_shard,
    initialize,
    load_full_state_dict,
    local_tensor,
    shard_experts,
    sync_gradients,
)
from shardwise.testing import assert_same_as_one_process, run, shut_down

EXACT = {"rtol": 1e-9, "atol": 1e-9}


@pytest.mark.parametrize("layout", ["fsdp=4", "fsdp=2,cp=2,ep=2", "fsdp=2,tp=2,ep=4"])
def test_a_rank_keeps_only_its_share_of_the_weights(layout):
    def share():
        grid = Grid(Layout.parse(layout))
        model = Model(grid)
        fully_shard(model, grid, model.blocks)
        return sum(local_tensor(p).numel() for p in model.parameters())

    assert max(run(share, 4)) < 0.27 * sum(p.numel() for p in Model(Grid.alone()).parameters())


def test_a_short_first_dimension_is_not_the_one_sharded():
    def shape():
        grid, model = Grid(Layout(fsdp=4)), nn.Linear(8, 2)
        fully_shard(model, grid)
        return local_tensor(model.weight).shape

    assert run(shape, 4) == [(2, 2)] * 4


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.low, self.high = nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, x):
        return sum((self.high if row[0] > 0 else self.low)(row).square().sum() for row in x)


@pytest.mark.parametrize("as_on_torch_2_11", [False, True])
def test_a_parameter_that_only_some_ranks_use_gets_its_own_gradient(as_on_torch_2_11):
    def build(grid):
        model = Branches()
        with pytest.MonkeyPatch.context() as patch:
            if as_on_torch_2_11:
                patch.delattr(fsdp.FSDPModule, "set_reduce_scatter_unused_params", raising=False)
            fully_shard(model, grid)
        return model

    x = torch.tensor([[-1.0, 2.0], [3.0, 4.0]])
    assert_same_as_one_process(build, lambda model, x: model(x), x, "fsdp=2")


def test_a_weight_that_two_units_share_stays_tied():
    def build(grid):
        model = Model(grid)
        fully_shard(model, grid, [model.first, *model.blocks, model.last])
        assert model.first.weight is model.last.weight
        return model

    assert_same_as_one_process(build, lambda model, x: model(x), rows(), "fsdp=2")


def test_a_units_output_may_be_changed_in_place():
    def build(grid):
        model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 2))
        fully_shard(model, grid, [model[0], model[2]])
        return model

    assert_same_as_one_process(build, lambda model, x: model(x).mul_(2).sum(), rows(), "fsdp=2")


def test_weights_loaded_after_an_evaluation_are_not_lost():
    def load():
        grid, model = Grid(Layout(fsdp=2)), nn.Linear(2, 2, bias=False)
        fully_shard(model, grid)
        with torch.no_grad():
            model(torch.ones(2))
        load_full_state_dict(model, {"weight": torch.eye(2)})
        model(torch.ones(2)).sum().backward()
        return full_state_dict(model)["weight"].tolist()

    assert run(load, 2) == [[[1, 0], [0, 1]]] * 2


def test_an_evaluation_before_the_optimizers_step_does_not_hide_the_update():
    def output():
        grid, model, x = Grid(Layout(fsdp=2)), nn.Linear(2, 2, bias=False), torch.ones(2)
        fully_shard(model, grid)
        load_full_state_dict(model, {"weight": torch.eye(2)})
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        model(x).sum().backward()
        with torch.no_grad():
            model(x)
            optimizer.step()
            return model(x).tolist()

    assert run(output, 2) == [[-3, -3]] * 2


def test_a_low_precision_gather_spares_precise_parameters_and_inputs():
    class Probe(nn.Module):
        def __init__(self, grid, precise):
            super().__init__()
            add_parameter(self, "weight", (2,), Normal(), grid, precise=precise)

        def forward(self, x):
            self.seen = (self.weight.dtype, x.dtype)
            return x * self.weight

    def dtypes():
        grid = Grid(Layout(fsdp=2))
        model = nn.Sequential(Probe(grid, False), Probe(grid, True))
        fully_shard(model, grid, gather_dtype=torch.bfloat16)
        model(torch.ones(2)).sum().backward()
        return [(*probe.seen, probe.weight.grad.dtype) for probe in model]

    full = torch.float32
    assert run(dtypes, 2) == [[(torch.bfloat16, full, full), (full, full, full)]] * 2


def test_mistakes_in_sharding_are_refused_on_every_rank():
    def mistakes():
        grid = Grid(Layout(fsdp=2))
        model = Model(grid)
        with pytest.raises(ValueError, match="unit Linear is not part of the model"):
            fully_shard(model, grid, [nn.Linear(2, 2)])
        with pytest.raises(ValueError, match="Two stages share the parameter weight"):
            fully_shard([model.first, model.last], grid)
        with pytest.raises(ValueError, match="reduce='avg' must be"):
            fully_shard(model, grid, reduce="avg")
        fully_shard(model, grid, reduce="mean")
        with pytest.raises(ValueError, match="sharded already"):
            fully_shard(model, grid)
        with pytest.raises(ValueError, match="sharded with reduce='mean', but .* reduce='sum'"):
            sync_gradients(model, grid, "sum")

    run(mistakes, 2)


def plain_step(model, grid, reduce):
    initialize(model, 1)
    loss = model(mine(rows(), grid))
    (loss * grid.data_size if reduce == "mean" else loss).backward()
    sync_gradients(model, grid, reduce)
    return full_state_dict(model), gradients(model), clip_grad_norm_(model, torch.inf, grid)


def assert_plain(results):
    for weights, found, norm in results:
        expected = plain_gradients(weights, rows())
        assert_close(found, expected, **EXACT)
        assert_close(norm, torch.cat([g.flatten() for g in expected.values()]).norm(), **EXACT)


MESHES = [
    ({"data": 2, "model": 2}, {"fsdp": "data", "tp": "model", "ep": 4}, ("data",)),
    ({"data": 2, "model": 2}, {"fsdp": "data", "tp": "model", "ep": 2}, ("data",)),
    ({"data": 2, "model": 2}, {"fsdp": "data", "tp": "model"}, ("data",)),
    ({"model": 2, "data": 2}, {"fsdp": "data", "tp": "model", "etp": 2}, ("data",)),
    ({"node": 2, "gpu": 2}, {"dp": "node", "fsdp": "gpu", "ep": 2}, ("node", "gpu")),
    ({"data": 2, "seq": 2}, {"fsdp": "data", "cp": "seq", "ep": 2}, ("data",)),
    ({"data": 2, "seq": 2}, {"dp": "data", "cp": "seq"}, ("data", "seq")),
    ({"other": 2, "data": 2}, {"fsdp": "data", "ep": 2}, ("data",)),
]
QUICK = {"torch": [0, 3, 4, 6, 7], "ours": [1, 2, 5]}


@pytest.mark.parametrize(
    ("sizes", "axes", "sharded_over", "sharder"),
    [
        pytest.param(*mesh, sharder, marks=() if i in QUICK[sharder] else pytest.mark.soak)
        for i, mesh in enumerate(MESHES)
        for sharder in QUICK
    ],
)
def test_an_adopted_mesh_gives_the_gradients_of_plain_pytorch(sizes, axes, sharded_over, sharder):
    def step():
        mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        grid = Grid.from_mesh(mesh["data"] if "other" in sizes else mesh, **axes)
        model = Model(grid).double()
        if sharder == "ours":
            fully_shard(model, grid, model.blocks, "mean")
            return plain_step(model, grid, "mean")
        if grid.size("experts") > 1:
            shard_experts(model, grid)
        for module in [*model.blocks, model]:
            fsdp.fully_shard(module, mesh=mesh[sharded_over], ignored_params={model.scale})
        return plain_step(model, grid, "mean")

    assert_plain(run(step, 4))


def test_a_mesh_that_cannot_be_adopted_is_refused():
    def adopt():
        mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "model"))
        with pytest.raises(ValueError, match="no dimension 'tensor'; it has data, model"):
            Grid.from_mesh(mesh, tp="tensor")
        with pytest.raises(ValueError, match="Nothing says what the mesh's dimension 'model' is"):
            Grid.from_mesh(mesh, fsdp="data")
        with pytest.raises(ValueError, match="can't be two axes"):
            Grid.from_mesh(mesh, dp="model", tp="model")
        with pytest.raises(ValueError, match="no names"):
            Grid.from_mesh(DeviceMesh("cpu", [0, 1]))

    run(adopt, 2)


def test_models_on_two_grids_run_in_turn_in_one_job():
    def steps():
        grids = [Grid(Layout(dp=2, tp=2)), Grid(Layout(tp=4))]
        models = [Model(grid).double() for grid in grids]
        return [plain_step(*pair, "sum") for pair in zip(models, grids, strict=True)]

    for results in run(steps, 4):
        assert_plain(results)


def test_the_timeout_reaches_a_subgroup():
    def wait_for_an_absent_rank():
        grid = Grid(Layout(dp=2, tp=2), timeout=2)
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match="Timed out"):
                collectives.reduce(torch.ones(1), grid.group("tp"))

    run(lambda: None, 4)
    run(wait_for_an_absent_rank, 4, timeout=10, check_nccl=False)
    shut_down()  # that group is beyond use


def test_one_autocast_around_several_micro_batches_loses_no_gradient():
    def found(cached):
        grid = Grid(Layout(fsdp=2))
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
        fully_shard(model, grid, list(model), "sum")
        initialize(model, 0)
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=cached):
            for x in mine(rows(), grid).float():
                model(x).float().square().sum().backward()
        sync_gradients(model, grid)
        return gradients(model)

    assert_close(run(found, 2, True), run(found, 2, False), rtol=0, atol=0)
