"""The checker passes a sound pipelined model, and catches planted faults."""

import pytest
import torch
from torch import nn

from shardwise.testing import all_layouts, assert_same_as_one_process

BATCH = {"x": torch.linspace(-1, 1, 8 * 3).view(8, 3)}


class Chunk(nn.Module):
    def __init__(self, stage, fault):
        super().__init__()
        self.stage, self.fault = stage, fault if stage.count > 1 else None
        mine = torch.arange(4).tensor_split(stage.count)[stage.index].tolist()
        mine = [i for i in mine if (i, self.fault) != (2, "lost layer")]
        self.layers = nn.ModuleDict({str(i): nn.Linear(3, 3) for i in mine})

    def forward(self, *carried, x, totals=None):
        x = carried[0] if carried else x
        x = x.detach() if self.fault == "cut graph" else x
        for layer in self.layers.values():
            x = layer(x).tanh()
        if not self.stage.is_last:
            return (x,)
        return x.square().sum() / (len(x) if self.fault == "own mean" else totals["rows"])


def check(layout, fault=None, compute_loss=None, chunks=1, **options):
    def build(grid):
        return [Chunk(s, fault) for s in grid.stages(chunks if grid.size("pp") > 1 else 1)]

    options["count"] = lambda stage, batches: {"rows": 8}
    assert_same_as_one_process(build, compute_loss, BATCH, layout, **options)


def test_pp_is_drawn_only_on_request():
    assert {layout.pp for layout in all_layouts()} == {1}
    assert {layout.pp for layout in all_layouts(axes=["pp", "dp"])} == {1, 2, 3, 4}


@pytest.mark.parametrize("layout", ["dp=2", "pp=2", "pp=2,fsdp=2"])
def test_a_sound_pipelined_model_passes(layout):
    check(layout, micro_batches=2)
    check(layout, None, lambda m, b: m(**b, totals={"rows": 8}), 2, schedule="interleaved")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("cut graph", "gradient of layers.0.weight on rank 0 is off"),
        ("own mean", "the loss on rank 0 is off .* 2 times the norm"),
        ("lost layer", "layers.2.weight is on no rank"),
    ],
)
def test_a_fault_in_the_stages_is_caught(fault, message):
    with pytest.raises(AssertionError, match=message):
        check("pp=2", fault)
