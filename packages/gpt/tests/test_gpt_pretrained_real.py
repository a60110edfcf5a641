"""Published models, against transformers."""

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardwise.gpt import generate, load_pretrained
from shardwise.state import Grid, Layout
from shardwise.testing import run

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
NEW = 8


@pytest.mark.parametrize(
    ("name", "layouts"),
    [
        ("distilbert/distilgpt2", [None, "tp=2"]),
        pytest.param("HuggingFaceTB/SmolLM2-135M", [None, "tp=2"], marks=pytest.mark.soak),
        pytest.param(GRANITE, ["dp=2,ep=2"], marks=[pytest.mark.soak, pytest.mark.timeout(900)]),
    ],
)
def test_a_published_model_gives_transformers_logits_and_greedy_text(name, layouts):
    ids = AutoTokenizer.from_pretrained(name)(
        "The three primary colours are", return_tensors="pt"
    ).input_ids
    theirs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        expected = theirs(ids).logits
    text = theirs.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW, do_sample=False
    )
    text = text[:, ids.shape[1] :].tolist()
    del theirs

    def ours(layout):
        model = load_pretrained(name, layout and Grid(Layout.parse(layout)))
        with torch.no_grad():
            return model(ids).logits, generate(model, ids.tolist(), len(text[0]))

    for layout in layouts:
        for logits, tokens in run(ours, 2, layout, timeout=600) if layout else [ours(None)]:
            assert_close(logits, expected, rtol=0, atol=1e-3)
            assert tokens == text
