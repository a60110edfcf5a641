"""Generation, with and without its cache."""

import pytest
import torch
from gpt_reference import Reference, configs
from hypothesis import given
from hypothesis import strategies as st

from shardwise.gpt import GPT, GPTConfig, generate
from shardwise.state import Grid, Layout, fully_shard, initialize
from shardwise.testing import run

prompts = st.lists(st.lists(st.integers(0, 12), min_size=1, max_size=5), min_size=1, max_size=3)


def model_of(config, grid=None):
    model = GPT(config, grid, dtype=torch.float64)
    if grid:
        fully_shard(model, grid, model.units())
    initialize(model, 2)
    return model


@given(configs(Layout()), prompts)
def test_greedy_text_follows_the_references_best_token(config, prompts):
    model = model_of(config.replace(dropout=0.5, embedding={"token_types": 0}))
    reference = Reference(model.config, dict(model.named_parameters()))
    expected = [list(prompt) for prompt in prompts]
    for tokens in expected * 5:
        tokens.append(int(reference.logits(torch.tensor(tokens), False)[0][-1].argmax()))
    assert generate(model, prompts, max_new_tokens=5) == [tokens[-5:] for tokens in expected]
    assert all(module.training for module in model.modules())


CONFIG = GPTConfig.preset("tiny-moe", num_layers=2, num_kv_heads=1, init_std=0.3)
PROMPTS = [[1, 2, 3], [4]]


@pytest.mark.parametrize("layout", ["tp=2", "dp=2,ep=2", "tp=2,sp,etp=2", "fsdp=2,cp=2,ep=2"])
@pytest.mark.parametrize("options", [{}, {"temperature": 2.0, "top_p": 0.9, "seed": 1}], ids=str)
def test_every_rank_gives_one_processs_text(layout, options):
    layout, expected = Layout.parse(layout), generate(model_of(CONFIG), PROMPTS, 5, **options)
    found = run(
        lambda: generate(model_of(CONFIG, Grid(layout)), PROMPTS, 5, **options), layout.world_size
    )
    assert found == [expected] * layout.world_size


def test_without_a_seed_ranks_still_agree_and_calls_differ():
    def twice():
        model = model_of(CONFIG, Grid(Layout(tp=2, ep=2)))
        return [generate(model, PROMPTS, 5, temperature=5.0) for _ in range(2)]

    first, second = run(twice, 2)
    assert first == second
    assert first[0] != first[1]


def test_a_rank_whose_prompts_have_stopped_still_serves_its_experts():
    whole = generate(model_of(CONFIG), PROMPTS, 6)
    stop = next(token for token in whole[0] if token not in whole[1])

    def text():
        grid = Grid(Layout(dp=2, ep=2))
        return generate(model_of(CONFIG, grid), [PROMPTS[grid.data_rank]], 6, stop_tokens=[stop])

    assert run(text, 2) == [[whole[0][: whole[0].index(stop)]], [whole[1]]]


def test_after_the_prompt_each_step_computes_one_token():
    model, lengths = model_of(CONFIG), []
    model.embedding.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    generate(model, PROMPTS, 3)
    assert lengths == [3, 1, 1]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1.0}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),
        ({"temperature": 0.0, "top_k": 3}, [0, 1, 0, 0]),
    ],
)
def test_samples_have_the_right_distribution(options, weights):
    model = GPT(GPTConfig(4, 2, 1, 1, biases={"head": True}, init_std=0.0))
    model.head.bias.data = torch.tensor([1.0, 4, 2, 3]).log()
    tokens = torch.tensor(generate(model, [[0]] * 1000, 4, seed=0, **options)).flatten()
    shares = (tokens.bincount(minlength=4) / len(tokens)).tolist()
    assert shares == pytest.approx([weight / sum(weights) for weight in weights], abs=0.025)
    assert [share > 0 for share in shares] == [weight > 0 for weight in weights]


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[]], {}, "at least one token"),
        ([1, 2], {}, "a list of prompts"),
        (["text"], {}, "not text"),
        ([[1]], {"top_p": 0.0}, "top_p=0.0 must be"),
        ([[1]], {"stop_tokens": 2}, "stop_tokens takes a list"),
        ([[1, 2]], {"max_new_tokens": 8}, "max_positions=8"),
    ],
)
def test_what_cannot_be_generated_is_refused(prompts, options, message):
    with pytest.raises(ValueError, match=message):
        generate(GPT(GPTConfig(positions="learned", max_positions=8)), prompts, **options)


def test_text_is_that_of_the_whole_row_when_rotary_frequencies_change():
    scaling = {"type": "dynamic", "factor": 4.0, "original_length": 4}
    model, text = model_of(CONFIG.replace(rotary={"scaling": scaling})), [5, 6, 7]
    for _ in range(8):
        text.append(int(model(torch.tensor([text])).logits[0, -1].argmax()))
    assert generate(model, [text[:3]], 8) == [text[3:]]


def test_a_batch_spread_unevenly_over_data_ranks_has_one_processs_samples():
    prompts, options = [[1, 2]] * 3, {"max_new_tokens": 4, "temperature": 3.0, "seed": 0}

    def share():
        grid = Grid(Layout(dp=4, ep=2))
        model, rows = model_of(CONFIG, grid), range(3)[grid.data_rank :: 4]
        with pytest.raises(ValueError, match="The prompts have 1.5"):
            generate(model, [[1.5 if grid.data_rank == 2 else 1]])
        return generate(model, [prompts[row] for row in rows], rows=rows, **options)

    expected = generate(model_of(CONFIG), prompts, **options)
    assert expected[0] != expected[1]
    assert run(share, 4) == [*([text] for text in expected), []]
