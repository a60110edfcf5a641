"""Small inputs on which other libraries have been silently wrong, against plain PyTorch."""

import math

import pytest
import torch
from gpt_reference import Reference
from torch.testing import assert_close

from shardwise.gpt import GPT, GPTConfig
from shardwise.layers import KVCache
from shardwise.packing import PackedBatch
from shardwise.pipeline import Pipeline
from shardwise.state import (
    Grid,
    Layout,
    full_state_dict,
    full_tensor,
    fully_shard,
    initialize,
    load_full_state_dict,
    named_parameters,
    sync_gradients,
)
from shardwise.testing import run

EXACT = {"rtol": 1e-9, "atol": 1e-9}
SMALL = GPTConfig(27, 8, 2, 2, 11, head_dim=4)


def on(spec, job):
    layout = Layout.parse(spec)
    return run(lambda: job(Grid(layout)), layout.world_size, timeout=60)


def weights_of(config):
    """Random throughout, so that biases are not zero and norms not one."""
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.randn(p.shape, generator=generator, dtype=torch.float64) / 2
        for name, p in GPT(config, device="meta").named_parameters()
    }


def leaves_of(config):
    return {name: weight.requires_grad_() for name, weight in weights_of(config).items()}


def model_of(config, grid=None):
    model = GPT(config, grid, dtype=torch.float64)
    if grid and grid.size("fsdp") > 1:
        fully_shard(model, grid, model.units())
    load_full_state_dict(model, weights_of(config))
    return model


def gradients(model):
    return {name: full_tensor(p.grad) for name, p in named_parameters(model)}


def logits_alone(config, weights, documents):
    reference = Reference(config, weights)
    return torch.cat([reference.logits(torch.tensor(tokens))[0] for tokens in documents])


@pytest.mark.parametrize("layout", ["tp=2", "tp=2,sp"])
def test_norms_and_row_biases_get_the_gradients_of_two_micro_batches_on_both_ranks(layout):
    config = SMALL.replace(attention={"qk_norm": True}, biases={"output": True, "mlp": True})
    documents, leaves = [[1, 2, 3], [4, 5], [6, 7, 8, 9]], leaves_of(config)
    Reference(config, leaves).loss(documents).backward()

    def step(grid):
        model, batches = model_of(config, grid), PackedBatch.from_documents(documents, 6).split(1)
        assert len(batches) == 2
        Pipeline(model, grid).step(batches, model.count(batches))
        sync_gradients(model, grid)
        return gradients(model)

    assert_close(on(layout, step), [{name: w.grad for name, w in leaves.items()}] * 2, **EXACT)


@pytest.mark.parametrize("depth", [0, 1])
def test_both_sharded_copies_of_a_tied_head_follow_plain_pytorch_for_three_steps(depth):
    config = SMALL.replace(tie_embeddings=True, mtp_depth=depth)
    documents = [[1, 2, 3], [4, 5, 6, 7, 8], [9, 10, 11, 12], [13, 14, 15]]

    def train(grid):
        model, history = model_of(config, grid), []
        pipeline, optimizer = Pipeline(model, grid), torch.optim.AdamW(model.parameters(), lr=0.01)
        batches = PackedBatch.from_documents(documents, 5).split(1)[grid.data_rank :: 2]
        for _ in range(3):
            pipeline.step(batches, model.count(batches))
            sync_gradients(model, grid)
            history.append(gradients(model))
            optimizer.step()
            optimizer.zero_grad()
        return [*history, {name: full_tensor(p) for name, p in named_parameters(model)}]

    leaves, expected = leaves_of(config), []
    optimizer = torch.optim.AdamW(leaves.values(), lr=0.01)
    for _ in range(3):
        Reference(config, leaves).loss(documents).backward()
        expected.append({name: w.grad.clone() for name, w in leaves.items()})
        optimizer.step()
        optimizer.zero_grad()

    ranks = on("pp=2,fsdp=2", train)
    assert set().union(*(history[-1] for history in ranks)) == leaves.keys()
    for history in ranks:
        for found, plain in zip(history, [*expected, leaves], strict=True):
            assert_close(found, {name: plain[name] for name in found}, **EXACT)
        assert torch.equal(history[-1]["embedding.weight"], ranks[0][-1]["embedding.weight"])


@pytest.mark.parametrize("attention", [{}, {"window": 2}, {"soft_cap": 1.0}], ids=str)
@pytest.mark.parametrize("form", ["segment_ids", "attention_mask"])
@pytest.mark.parametrize("steps", [[5], [2, 3], [1] * 5], ids=str)
def test_a_changed_token_moves_no_logit_of_the_next_document(attention, form, steps):
    model, segments = model_of(SMALL.replace(attention=attention)), torch.tensor([[1, 1, 1, 2, 2]])

    @torch.no_grad()
    def logits(tokens):
        cache, parts, seen = KVCache() if len(steps) > 1 else None, [], 0
        for part in torch.tensor([tokens]).split(steps, 1):
            seen += part.shape[1]
            parts.append(model(part, **{form: segments[:, :seen]}, cache=cache).logits[0])
        return torch.cat(parts)

    before, after = logits([11, 12, 13, 21, 22]), logits([11, 5, 13, 21, 22])
    assert not torch.equal(before[2], after[2])
    assert torch.equal(before[3:], after[3:])


@pytest.mark.parametrize("window", [None, 2])
def test_documents_of_3_and_5_have_their_own_logits_and_gradients_at_cp_2(window):
    config, documents = SMALL.replace(attention={"window": window}), [[1, 2, 3], [4, 5, 6, 7, 8]]
    expected = logits_alone(config, leaves := leaves_of(config), documents)
    expected.sin().sum().backward()

    def step(grid):
        model, batch = model_of(config, grid), PackedBatch.from_documents(documents, 8)
        logits = model(batch.input_ids, batch.segment_ids).logits[0]
        logits.sin().sum().backward()
        sync_gradients(model, grid)
        return logits.detach(), gradients(model)

    for found in [step(Grid.alone()), *on("cp=2", step)]:
        assert_close(found, (expected, {name: w.grad for name, w in leaves.items()}), **EXACT)


@pytest.mark.parametrize("given", [False, True])
def test_learned_positions_restart_with_each_document(given):
    # Rotary attention sees only distances, so it would hide positions that run on.
    config, documents = (
        SMALL.replace(positions="learned", max_positions=6),
        [[11, 12, 13], [21, 22]],
    )
    model, batch = model_of(config), PackedBatch.from_documents(documents, 6)
    rows = (batch.input_ids, batch.segment_ids, batch.position_ids if given else None)
    leaves = leaves_of(config)
    loss, expected = model(*rows, batch.targets).loss, Reference(config, leaves).loss(documents)
    (loss + expected).backward()

    assert_close(model(*rows).logits[0, :5], logits_alone(config, leaves, documents), **EXACT)
    assert_close(loss, expected, **EXACT)
    assert_close(gradients(model), {name: w.grad for name, w in leaves.items()}, **EXACT)


def test_six_tokens_over_two_context_ranks_have_five_targets():
    def term(grid):
        ids = torch.arange(10, 16)[None]
        out = model_of(SMALL, grid)(ids, labels=ids)
        return int(out.terms["cross_entropy"].count), out.loss.item()

    expected = Reference(SMALL, weights_of(SMALL)).loss([list(range(10, 16))]).item()
    assert on("cp=2", term) == [(5, pytest.approx(expected, abs=1e-9))] * 2


@pytest.mark.parametrize(("second", "loss", "count"), [([0, 1], 2, 2), ([-100, -100], 0, 0)])
def test_rank_0_has_no_targets_and_rank_1_has_losses_of_1_and_3_or_none(second, loss, count):
    def step(grid):
        config = SMALL.replace(vocab_size=3, tie_embeddings=False, biases={"head": True})
        model = model_of(config, grid)
        model.head.weight.data.zero_()
        rest = math.log(1 - math.exp(-1) - math.exp(-3))
        model.head.bias.data.copy_(torch.tensor([-1, -3, rest], dtype=torch.float64))
        targets = torch.tensor([second if grid.data_rank else [-100, -100]])
        batches = [{"input_ids": torch.tensor([[1, 2]]), "targets": targets}]
        result = Pipeline(model, grid).step(batches, model.count(batches))
        sync_gradients(model, grid)
        assert all(grad.isfinite().all() for grad in gradients(model).values())
        return float(result.loss), int(result["cross_entropy"].count)

    assert on("dp=2", step) == [(pytest.approx(loss, abs=1e-9), count)] * 2


@pytest.mark.parametrize("times", [1, 2, 4])
def test_a_micro_batch_repeated_in_a_step_gives_the_same_balance_gradient(times):
    config, documents = SMALL.replace(num_experts=3, moe={"balance_weight": 0.3}), [[1, 2, 3, 4, 5]]
    model, batches = model_of(config), [PackedBatch.from_documents(documents, 5)] * times
    Pipeline(model).step(batches, model.count(batches))

    def plain(weight):
        leaves = leaves_of(config)
        Reference(config.replace(moe={"balance_weight": weight}), leaves).loss(documents).backward()
        return {name: w.grad for name, w in leaves.items()}

    expected, router = plain(0.3), "blocks.1.mlp.router.weight"
    assert (expected[router] - plain(0.0)[router]).norm() > 1e-4
    assert_close(gradients(model), expected, **EXACT)


@pytest.mark.parametrize("layout", ["tp=2", "pp=2", "dp=2,ep=2"])
def test_seed_7_gives_the_same_bits_in_a_layout_and_leaves_torchs_generator_alone(layout):
    def weights(grid):
        model = GPT(SMALL.replace(num_experts=2), grid)
        state = torch.get_rng_state()
        initialize(model, 7)
        assert torch.equal(torch.get_rng_state(), state)
        return full_state_dict(model)

    expected = weights(Grid.alone())
    assert_close(on(layout, weights), [expected] * 2, rtol=0, atol=0)
    experts = torch.cat([expected[f"blocks.{layer}.mlp.experts.up"] for layer in range(2)])
    assert len(experts.unique(dim=0)) == 4
