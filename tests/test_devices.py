"""No tensor is made on the wrong device, as far as that shows without a GPU."""

from functools import cache, partial

import pytest
import torch
from device_steps import MODELS, train_and_generate
from pretend_device import on_pretend_device
from torch.testing import assert_close

from shardwise.state import Layout
from shardwise.testing import run, shut_down

EXACT = {"rtol": 1e-9, "atol": 1e-9}
soak = partial(pytest.param, marks=pytest.mark.soak)


@pytest.fixture(scope="module", autouse=True)
def _ranks_of_their_own():
    shut_down()
    yield
    shut_down()


@cache
def on_the_cpu(model):
    return train_and_generate("cpu", MODELS[model])


@pytest.mark.parametrize(
    ("model", "layout", "options"),
    [
        ("fused", "fsdp=2", {"offload": True, "save": True}),
        ("blockwise", "cp=2,ep=2", {}),
        ("fused", "tp=2,sp,etp=2", {}),
        soak("fused", "", {"save": True}),
        soak("blockwise", "", {"recompute": "block"}),
        soak("fused", "cp=2,ep=2", {"save": True}),
        soak("blockwise", "cp=2,etp=2", {"context": "ulysses"}),
        soak("blockwise", "cp=2", {"context": "ring"}),
        soak("blockwise", "tp=2,sp,ep=2", {"save": True}),
        soak("fused", "tp=2", {}),
        soak("fused", "dp=2", {}),
        soak("fused", "pp=2", {"save": True}),
    ],
    ids=str,
)
def test_another_device_gives_the_numbers_of_the_cpu(model, layout, options, tmp_path):
    options = dict(options)
    folder = tmp_path / "saved" if options.pop("save", False) else None
    arguments = (train_and_generate, MODELS[model], layout)
    step = partial(on_pretend_device, *arguments, folder=folder, **options)
    expected, results = on_the_cpu(model), run(step, Layout.parse(layout).world_size)
    for result in results:
        # A stage has some of the parameters, and generates nothing.
        names = result if "pp" in layout else expected
        assert_close(result, {name: expected[name] for name in names}, **EXACT)


@pytest.mark.parametrize("model", MODELS)
def test_nothing_is_made_on_the_default_device(model):
    expected = on_the_cpu(model)
    with torch.device("meta"):
        result = train_and_generate("cpu", MODELS[model])
    assert_close(result, expected, **EXACT)


class WrongInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sum()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.ones(3)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(3),
        lambda x: x.index_select(0, torch.arange(2, device="cpu")),
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: WrongInBackward.apply(x).backward(),
    ],
    ids=["sum", "index", "in place", "backward"],
)
def test_the_pretend_device_shows_mistakes(mistake):
    def attempt(device):
        with pytest.raises(RuntimeError, match="on cpu, not pretend"):
            mistake(torch.ones(3, device=device, requires_grad=True))

    run(on_pretend_device, 2, attempt)
