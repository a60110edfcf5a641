"""Small inputs on which other packers have leaked between documents or lost their place."""

import json
from itertools import islice

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from shardwise.packing import PackedLoader, hf


@pytest.mark.parametrize("method", ["attention", "mask", "per_document"])
@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("ones", [False, True])
def test_no_method_lets_a_changed_token_move_a_logit_of_the_next_document(method, use_cache, ones):
    torch.manual_seed(0)
    sizes = {"vocab_size": 40, "hidden_size": 8, "intermediate_size": 11, "num_hidden_layers": 1}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, initializer_range=0.3))
    hf.enable_packing(model.double(), method=method)
    options = {"position_ids": torch.tensor([[0, 1, 2, 0, 1]]), "use_cache": use_cache}
    options["attention_mask"] = torch.ones(1, 5, dtype=torch.long) if ones else None
    before, after = (model(torch.tensor([[5, t, 7, 8, 9]]), **options).logits[0] for t in (6, 30))
    assert not torch.equal(before[2], after[2])
    assert torch.equal(before[3:], after[3:])


@pytest.mark.parametrize("done", range(10))
def test_three_shuffled_epochs_stopped_after_any_batch_go_on_to_the_same_end(done):
    documents = [[10 * index + i for i in range(n)] for index, n in enumerate([3, 3, 2, 4, 1])]

    def values(batches):
        return [[tensor.tolist() for tensor in vars(batch).values()] for batch in batches]

    whole, stopped, resumed = (
        PackedLoader(documents, 5, 1, shuffle=True, epochs=3) for _ in range(3)
    )
    expected = values(whole)
    assert len(expected) == 9
    assert values(islice(stopped, done)) == expected[:done]
    resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    assert values(resumed) == expected[done:]
