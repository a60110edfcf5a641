"""Latent attention, sinks, convolutions, the delta rule and Mamba-2, against loops over tokens."""

import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layers_check import EXACT, check, dense_layouts, lengths, noise, segment_ids, soak
from layers_mixers import D_MODEL, MIXERS, latent
from torch.testing import assert_close

from shardwise import layers, state
from shardwise.layers import KVCache
from shardwise.layers._recurrent import kernels
from shardwise.layers._recurrent.chunked import Recurrence, recur
from shardwise.layers._recurrent.runs import Runs
from shardwise.packing import Documents
from shardwise.state import Grid, Layout
from shardwise.state.costs import Call
from shardwise.testing import assert_same_as_one_process, perturb_, run

CONTEXTS = ["gather", "ulysses", "ring"]
SEGMENTS = torch.tensor([[0] * 2 + [1] * 13 + [2] * 9, [2] + [1] * 7 + [2] * 13 + [0] * 3])


def built(kind, grid=None, **options):
    mixer = MIXERS[kind][0](grid or Grid.alone(), **options).double()
    state.initialize(mixer, 0)
    perturb_(mixer, 0)
    return mixer


@pytest.mark.parametrize("kind", MIXERS)
@given(data=st.data(), layout=dense_layouts, context=st.sampled_from(CONTEXTS), flag=st.booleans())
def test_a_mixer_equals_a_loop_over_tokens(kind, data, layout, context, flag):
    least = layout.tp * (layout.cp if context == "ulysses" else 1)
    groups, kernel = data.draw(st.integers(1, 3)), data.draw(st.sampled_from([4, 1, 2, 7]))
    heads = groups * (-(-least // groups) + data.draw(st.integers(0, 2)))
    segments = data.draw(segment_ids(data.draw(st.integers(1, 3)), data.draw(lengths(layout))))
    build, reference = MIXERS[kind]
    build = partial(build, heads=heads, groups=groups, context=context, flag=flag, kernel=kernel)
    check(layout, build, reference, noise(*segments.shape, D_MODEL), segments)


@pytest.mark.parametrize("kind", ["delta", "mamba"])
@pytest.mark.parametrize(
    ("layout", "heads"), [("", 4), ("cp=2", 1), soak("cp=4", 1), soak("tp=2,sp,cp=2", 3)]
)
def test_the_state_crosses_chunks_and_ranks_but_no_boundary(kind, layout, heads):
    """Documents end within chunks, on their edges and on the ranks', and decay is slow."""
    rows = [[300, 4], [64, 12, 1, 127, 76, 24]]
    segments = torch.stack(
        [torch.arange(1, len(x) + 1).repeat_interleave(torch.tensor(x)) for x in rows]
    )
    build, reference = MIXERS[kind]

    def slowed(w, *inputs):
        return reference(w | {"log_speed": w["log_speed"] - 4}, *inputs)

    def call(layer, grid, x, ids):
        slow = {"log_speed": layer.log_speed - 4}
        return grid.gather_tokens(
            torch.func.functional_call(layer, slow, (grid.split_tokens(x), ids))
        )

    build = partial(build, heads=heads, groups=1)
    check(Layout.parse(layout), build, slowed, noise(2, 304, D_MODEL), segments, call=call)


@pytest.mark.parametrize("kind", MIXERS)
@pytest.mark.parametrize(
    ("layout", "context"), [("", "gather"), ("cp=2", "ring"), soak("tp=2,cp=2", "ulysses")]
)
def test_a_cache_continues_the_rows(kind, layout, context):
    layout, x = Layout.parse(layout), noise(2, 24, D_MODEL)
    with torch.no_grad():
        expected = built(kind)(x, SEGMENTS)

    @torch.no_grad()
    def on_rank():
        grid, cache, parts, size = Grid(layout), KVCache(), [], layout.length_multiple
        mixer = built(kind, grid, context=context)
        for start, stop in [(0, 8), *((n, n + size) for n in range(8, 24, size))]:
            y = mixer(grid.split_tokens(x[:, start:stop]), SEGMENTS[:, :stop], cache=cache)
            parts.append(grid.gather_tokens(y))
        assert_close(torch.cat(parts, 1), expected, **EXACT)
        return sum(tensor[0].numel() for tensor in cache.state(mixer))

    sizes = run(on_rank, layout.world_size)
    if layout.world_size == 1 and kind != "attention":
        # Latents for each token, or else two tokens of the convolution and the state.
        assert sizes == [{"latent": 24 * (4 + 2), "conv": 2 * D_MODEL}.get(kind, 2 * 20 + 4 * 6)]


@pytest.mark.parametrize("kind", MIXERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_document_moves_no_bit_of_another(kind, dtype):
    mixer, x = built(kind).to(dtype), noise(2, 24, D_MODEL).to(dtype)
    changed = torch.where(SEGMENTS[..., None] == 1, -3 * x, x)
    before, after = mixer(x, SEGMENTS), mixer(changed, SEGMENTS)
    assert before.dtype == dtype
    assert torch.equal(before[SEGMENTS == 2], after[SEGMENTS == 2])
    with torch.autocast("cpu", dtype=torch.bfloat16):
        rounded = mixer.float()(x.float(), SEGMENTS)
    rounded.sum().backward()
    exact = mixer.double()(x.double(), SEGMENTS)
    assert (rounded - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize("kind", MIXERS)
def test_it_compiles_into_one_graph_for_any_documents(kind):
    mixer, x = built(kind), noise(2, 24, D_MODEL)
    torch.compiler.reset()
    compiled = layers.compile_module(built(kind), backend="aot_eager", fullgraph=True)
    for call, segments in enumerate((SEGMENTS, SEGMENTS.flip(1))):
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            for each in (mixer, compiled):
                each(x, Documents(segments)).sin().sum().backward()
    assert_close(*([p.grad for p in each.parameters()] for each in (compiled, mixer)), **EXACT)


@settings(max_examples=4)
@given(dense_layouts, st.sampled_from(["gather", "ring"]))
def test_latent_attentions_dropout_and_hooks_are_alike_in_every_layout(layout, context):
    def build(grid):
        mixer = layers.recompute(latent(grid, context=context, dropout=0.3))
        for linear in (mixer.kv_down, mixer.key_value):
            linear.register_forward_hook(lambda _, args, y: 2 * y)
        return mixer

    def loss(mixer, rows):
        y = mixer(mixer.grid.split_tokens(rows["x"]), rows["ids"], key=rows["key"])
        return mixer.grid.gather_tokens(y).sin().sum()

    rows = {"x": noise(2, 24, D_MODEL), "ids": SEGMENTS, "key": state.token_keys(0, 0, [0, 1], 24)}
    assert_same_as_one_process(build, loss, rows, layout)


SIZED = {
    "conv": lambda: layers.ShortConv(64),
    "delta": lambda: layers.GatedDeltaNet(64, 4, 2, key_dim=32, value_dim=48),
    "mamba": lambda: layers.Mamba2(64, 8, head_dim=16, state_dim=32, groups=2),
    "latent": lambda: layers.LatentAttention(
        64, 4, kv_rank=32, query_rank=48, rotary=layers.Rotary(8)
    ),
}


@pytest.mark.parametrize("kind", SIZED)
def test_its_cost_is_near_what_it_saves(kind):
    mixer, saved = SIZED[kind](), {}
    weights = {x.untyped_storage().data_ptr() for x in mixer.parameters()}

    def note(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        y = mixer(torch.ones(2, 256, 64, requires_grad=True))
    found = sum(size for pointer, size in saved.items() if pointer not in weights)
    assert y.shape == (2, 256, 64)
    assert mixer.cost(Call(2, 256, 4, 4)).saved == pytest.approx(found, rel=0.1)


@pytest.mark.parametrize("kind", ["delta", "mamba"])
def test_flash_linear_attention_is_given_each_document(kind, monkeypatch):
    """Against a stand-in with its signature and its documented recurrence."""

    def kernel(q, k, v, g, scale, cu_seqlens, beta=None):
        outputs = []
        for t in range(q.shape[1]):
            if t in cu_seqlens:
                memory = q.new_zeros(*k.shape[2:], v.shape[3])
            memory, new = memory * g[0, t, :, None, None].exp(), v[0, t]
            if beta is not None:
                new = beta[0, t, :, None] * (new - (k[0, t, :, :, None] * memory).sum(1))
            memory = memory + k[0, t, :, :, None] * new[:, None]
            outputs.append(scale * (q[0, t, :, :, None] * memory).sum(1))
        assert cu_seqlens[-1] == len(outputs)
        return torch.stack(outputs)[None], None

    mixer, x = built(kind).float(), noise(2, 24, D_MODEL).float()
    expected = mixer(x, SEGMENTS)
    library = SimpleNamespace(chunk_simple_gla=kernel, chunk_gated_delta_rule=kernel)
    for name in ("simple_gla", "gated_delta_rule"):
        monkeypatch.setitem(sys.modules, f"fla.ops.{name}", library)
    monkeypatch.setattr(kernels, "has_kernels", lambda v: True)
    assert_close(mixer(x, SEGMENTS), expected)


def test_asking_for_the_kernels_on_a_gpu_breaks_no_graph():
    v = SimpleNamespace(is_cuda=True, itemsize=2)
    torch.compile(lambda x: x + kernels.has_kernels(v), fullgraph=True, backend="eager")(noise(1))


def test_the_clamped_swiglu_and_the_squared_relu():
    x = 3 * noise(2, 5, 4)
    mlp = layers.MLP(4, 6, state.ClampedSwiGLU(limit=0.8, alpha=1.5), dtype=torch.float64)
    gate, up = (x @ mlp.gate.weight.T).clamp(max=0.8), (x @ mlp.up.weight.T).clamp(-0.8, 0.8)
    assert_close(mlp(x), (gate / (1 + (-1.5 * gate).exp()) * (up + 1)) @ mlp.down.weight.T)
    mlp = layers.MLP(4, 6, "relu2", dtype=torch.float64)
    assert_close(mlp(x), (x @ mlp.up.weight.T).clamp(min=0) ** 2 @ mlp.down.weight.T)


@pytest.mark.parametrize("delta", [False, True])
def test_a_steep_decay_does_not_drown_the_gentle_ones_in_float32(delta):
    q, k, v = noise(3, 1, 64, 1, 4).double() / 2
    log_decay = torch.full((1, 64, 1), -0.05, dtype=torch.float64)
    log_decay[:, 1] = -1e7
    inputs = [q, k, v, log_decay, *[torch.full_like(log_decay, 0.5)] * delta]
    begins, runs = (torch.arange(64) == 0)[None], Runs(Grid.alone())
    found, expected = (
        recur(Recurrence(*(x.to(dtype) for x in inputs)), begins, None, runs)[0].float()
        for dtype in (torch.float32, torch.float64)
    )
    assert_close(found, expected, rtol=1e-4, atol=1e-4)
