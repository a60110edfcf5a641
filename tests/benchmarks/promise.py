"""The price of equal numbers in any layout: each part beside torch's, which promises less."""

import math
from functools import partial

import promise_steps
import promise_tp
import torch
import torch.nn.functional as F
from harness import OURS, compare, on_ranks
from torch import nn

from shardwise.gpt import GPT, GPTConfig
from shardwise.layers import ColumnParallelLinear, Dropout
from shardwise.state import TruncatedNormal, Uniform, initialize, token_keys


def measure(setup):
    for table in (dropout, initial_gpt, initial_uniform, initial_truncated):
        yield on_ranks(table, 1, setup)
    for table in (promise_steps.dp, promise_steps.fsdp, promise_tp.tp, promise_steps.pp):
        yield on_ranks(table, 2, setup)
    yield on_ranks(promise_steps.fsdp_accumulating, 2, setup)
    for table in (promise_steps.dense_speed_ups, promise_steps.sparse_speed_ups):
        yield on_ranks(table, 2, setup)


def compare_draws(title, sides, setup, repeats, **options):
    """The sides draw other numbers, so they agree in their statistics only."""
    return compare(title, sides, setup, repeats, tolerance=0.05, **options)


def dropout(setup):
    shape, rate = setup.pick((8, 512, 256), smoke=(2, 64, 128), cuda=(8, 4096, 2048)), 0.1
    x = torch.randn(shape, device=setup.device, dtype=setup.dtype, requires_grad=True)
    probe, layer = torch.randn_like(x), Dropout(rate, site="benchmark")
    # A step makes its keys once, for all layers.
    key = token_keys(0, 0, torch.arange(shape[0], device=setup.device), shape[1])

    def side(forward):
        y = forward(x)
        (gradient,) = torch.autograd.grad(y, x, probe)
        return lambda: {
            "share kept": (y != 0).float().mean(),
            "output's norm": y.float().norm(),
            "gradient's norm": gradient.float().norm(),
        }

    sides = {
        OURS: partial(side, partial(layer, key=key)),
        "F.dropout": partial(side, partial(F.dropout, p=rate)),
    }
    return compare_draws(f"dropout of {list(shape)}, forward and backward", sides, setup, 41)


def initial_values(title, model, fill, setup):
    """`initialize` beside `fill(name, parameter)`, on the same memory."""

    @torch.no_grad()
    def norms():
        """The two tell the distributions apart. Neither side may pass on the other's values."""
        found = {f"{n} {p}-norm": x.norm(p) for n, x in model.named_parameters() for p in (1, 4)}
        for weight in model.parameters():
            weight.zero_()
        return found

    def ours():
        initialize(model, seed=0)
        return norms

    def theirs():
        for name, weight in model.named_parameters():
            fill(name, weight)
        return norms

    count = sum(weight.numel() for weight in model.parameters())
    sides = {OURS: ours, "nn.init": theirs}
    theirs()()  # in place of a warm-up, which would leave its values behind
    return compare_draws(
        f"initial values: {title}, {count:,} parameters", sides, setup, 7, warm_up=False
    )


def initial_gpt(setup):
    cpu, cuda = GPTConfig(8192, 512, 6, 8, 1408), GPTConfig(32_000, 2048, 16, 16, 5632)
    config = setup.pick(cpu, smoke=GPTConfig(128, 128, 1, 2, 128), cuda=cuda)

    def fill(name, weight):
        if weight.ndim == 1:
            nn.init.ones_(weight)
        elif name.endswith(("output.weight", "down.weight")):
            nn.init.normal_(weight, std=config.init_std / math.sqrt(2 * config.num_layers))
        else:
            nn.init.normal_(weight, std=config.init_std)

    return initial_values("a GPT, normal", GPT(config, device=setup.device), fill, setup)


def linear_layers(setup, rule):
    side = setup.pick(1024, smoke=128, cuda=8192)
    layer = partial(ColumnParallelLinear, side, side, False, init=rule, device=setup.device)
    return nn.ModuleList(layer() for _ in range(8))


def initial_uniform(setup):
    def fill(name, weight):
        nn.init.uniform_(weight, -0.02, 0.02)

    return initial_values("uniform", linear_layers(setup, Uniform(0.02)), fill, setup)


def initial_truncated(setup):
    def fill(name, weight):
        nn.init.trunc_normal_(weight, std=0.02, a=-0.04, b=0.04)

    model = linear_layers(setup, TruncatedNormal(0.02))
    return initial_values("truncated normal", model, fill, setup)
