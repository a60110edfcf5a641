"""The promise: any layout gives one process's numbers, and one process a plain reference's."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from shardwise.gpt import GPT, GPTConfig, generate
from shardwise.packing import PackedBatch
from shardwise.state import Grid, Layout, initialize
from shardwise.testing import all_layouts, assert_same_as_one_process, layouts, run

EXACT = {"rtol": 1e-9, "atol": 1e-9}


@st.composite
def configs(draw, layout):
    kv_heads = draw(st.integers(1, 3))
    heads = kv_heads * draw(st.integers(-(-layout.tp // kv_heads), 4))
    experts = layout.ep * draw(st.integers(1 if layout.ep * layout.etp > 1 else 0, 3))
    return GPTConfig(
        vocab_size=draw(st.integers(13, 19)),
        d_model=heads * draw(st.sampled_from([2, 4])),
        num_layers=draw(st.integers(1, 2)),
        num_heads=heads,
        num_kv_heads=kv_heads,
        d_ff=draw(st.integers(10, 13)),
        tie_embeddings=draw(st.booleans()),
        num_experts=experts,
        top_k=min(draw(st.sampled_from([2, 3, 1])), experts or 2),
        moe={"balance_weight": 0.3} if experts else {},
        init_std=0.3,
    )


documents = st.lists(st.lists(st.integers(0, 12), min_size=1, max_size=9), min_size=1, max_size=6)


def loss_of(model, batch):
    return model(batch.input_ids, batch.segment_ids, batch.position_ids, batch.targets).loss


@settings(max_examples=2 * settings().max_examples)
@given(st.data(), layouts(max_world=4, min_world=2), documents, st.integers(9, 14))
def test_any_layout_gives_the_loss_and_gradients_of_one_process(data, layout, documents, length):
    config = data.draw(configs(layout))
    batch = PackedBatch.from_documents(documents, length)
    assert_same_as_one_process(lambda grid: GPT(config, grid), loss_of, batch, layout)


@pytest.mark.parametrize("layout", all_layouts(min_world=2), ids=str)
def test_every_layout_gives_one_processs_numbers_on_awkward_sizes(layout):
    config = GPTConfig(13, 12, 1, 6, 11, num_kv_heads=2, num_experts=12, init_std=0.3)
    batch = PackedBatch.from_documents([range(n) for n in (3, 5, 1, 11, 7, 2)], 11)
    assert_same_as_one_process(lambda grid: GPT(config, grid), loss_of, batch, layout)


def reference(config, weights, tokens):
    """One document's logits, and its balance loss in each layer."""
    length, width = len(tokens), config.d_model // config.num_heads

    def norm(x, name):
        return x / (x.square().mean(-1, keepdim=True) + config.norm_eps).sqrt() * weights[name]

    def heads(x, name):
        x = (x @ weights[name].T).view(length, -1, width).transpose(0, 1)
        return x.repeat_interleave(config.num_heads // len(x), 0)

    def rotate(x):
        speeds = config.rotary.base ** -(torch.arange(0, width, 2).double() / width)
        turns = torch.exp(1j * torch.arange(length)[:, None] * speeds)
        z = torch.complex(*x.chunk(2, -1)) * turns
        return torch.cat([z.real, z.imag], -1)

    def swiglu(x, gate, up, down):
        return (F.silu(x @ gate.T) * (x @ up.T)) @ down.T

    x, balances = weights["embedding.weight"][tokens], []
    for at in (f"blocks.{layer}" for layer in range(config.num_layers)):
        h = norm(x, f"{at}.attention_norm.weight")
        q, k, v = (heads(h, f"{at}.attention.{n}.weight") for n in ("query", "key", "value"))
        scores = rotate(q) @ rotate(k).mT / width**0.5
        scores = scores + torch.full((length, length), -torch.inf).triu(1)
        mixed = (scores.softmax(-1) @ v).transpose(0, 1).flatten(1)
        x = x + mixed @ weights[f"{at}.attention.output.weight"].T

        h = norm(x, f"{at}.mlp_norm.weight")
        if not config.num_experts:
            x = x + swiglu(h, *(weights[f"{at}.mlp.{n}.weight"] for n in ("gate", "up", "down")))
            continue
        scores = (h @ weights[f"{at}.mlp.router.weight"].T).softmax(-1)
        chosen = F.one_hot(scores.topk(config.top_k).indices, config.num_experts).sum(1).double()
        gates = scores * chosen
        gates = gates / gates.sum(-1, keepdim=True) if config.top_k > 1 else gates
        for e in range(config.num_experts):
            matrices = (weights[f"{at}.mlp.experts.{n}"][e] for n in ("gate", "up", "down"))
            x = x + gates[:, e, None] * swiglu(h, *matrices)
        balances.append(config.num_experts * chosen.mean(0) @ scores.mean(0) / config.top_k)
    head = weights["embedding.weight" if config.tie_embeddings else "head.weight"]
    return norm(x, "norm.weight") @ head.T, balances


@given(configs(Layout()), documents, st.integers(9, 14))
def test_one_process_equals_a_plain_reference_of_each_document_alone(config, documents, length):
    model = GPT(config, dtype=torch.float64)
    initialize(model, 1)
    weights = {name: p.detach().clone().requires_grad_() for name, p in model.named_parameters()}
    batch = PackedBatch.from_documents(documents, length)

    expected, all_logits = 0, []
    tokens = sum(map(len, documents))
    for document in map(torch.tensor, documents):
        logits, balances = reference(config, weights, document)
        all_logits.append(logits)
        summed = F.cross_entropy(logits[:-1], document[1:], reduction="sum")
        expected += summed / max(tokens - len(documents), 1)
        expected += sum(balances) / config.num_layers * 0.3 * len(document) / tokens
    expected.backward()
    loss = loss_of(model, batch)
    loss.backward()

    assert_close(loss, expected, **EXACT)
    for name, parameter in model.named_parameters():
        assert_close(parameter.grad, weights[name].grad, **EXACT, msg=name)
    logits = model(batch.input_ids, batch.segment_ids).logits
    assert_close(logits[batch.segment_ids != 0], torch.cat(all_logits), **EXACT)


@pytest.mark.parametrize("layout", ["dp=1", "tp=2,sp,ep=2", "dp=2,ep=2"])
def test_generation_follows_the_references_best_token(layout):
    config = GPTConfig.preset("tiny-moe", num_layers=1, num_kv_heads=2, init_std=0.3)
    prompts = [[1, 2, 3], [4]]

    def continuations(grid):
        model = GPT(config, grid, dtype=torch.float64)
        initialize(model, 2)
        return model, generate(model, prompts, max_new_tokens=4)

    weights = dict(continuations(None)[0].named_parameters())
    expected = [list(prompt) for prompt in prompts]
    for tokens in expected * 4:
        tokens.append(int(reference(config, weights, torch.tensor(tokens))[0][-1].argmax()))
    layout = Layout.parse(layout)
    for result in run(lambda: continuations(Grid(layout))[1], layout.world_size):
        assert result == [tokens[-4:] for tokens in expected]


def test_an_unknown_field_is_refused_with_the_nearest_name():
    with pytest.raises(ValueError, match="'num_layer'; the nearest is 'num_layers'"):
        GPTConfig.preset("tiny", num_layer=2)
