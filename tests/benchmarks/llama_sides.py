"""A training step of our GPT and of transformers' Llama on the same documents."""

import torch
from harness import bare_products, take_gradients
from torch.nn.utils.rnn import pad_sequence

from shardwise.packing import PackedBatch

LLAMA_WORDS = {
    "embedding": "embed_tokens",
    "blocks": "layers",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "attention": "self_attn",
    **{name: f"{name[0]}_proj" for name in ("query", "key", "value", "output")},
    **{name: f"{name}_proj" for name in ("gate", "up", "down")},
}


def llama_name(name):
    """What `LlamaModel` calls our tensor of this name. Its own names stay as they are."""
    words = name.removeprefix("model.").split(".")
    return ".".join(LLAMA_WORDS.get(word, word) for word in words)


def _step(setup, model, forwards, optimizer):
    def call():
        total = 0
        for forward in forwards:
            with setup.autocast():
                loss = forward()
            loss.backward()
            total += loss.detach()
        if optimizer:
            optimizer.step()
        gradients = take_gradients(model)
        return lambda: {"loss": total} | {llama_name(n): g for n, g in gradients.items()}

    return call


def _one_row(setup, documents):
    return PackedBatch.from_documents(documents, sum(map(len, documents))).to(setup.device)


def shardwise(setup, model, documents, optimizer=None):
    batch = _one_row(setup, documents)
    inputs = batch.input_ids, batch.segment_ids, batch.position_ids, batch.targets
    return _step(setup, model, [lambda: model(*inputs).loss], optimizer)


def packed(setup, model, documents, optimizer=None):
    """transformers finds the documents in `position_ids`, if it has no mask and no cache."""
    batch = _one_row(setup, documents)
    inputs = {"position_ids": batch.position_ids, "labels": batch.labels, "use_cache": False}
    return _step(setup, model, [lambda: model(batch.input_ids, **inputs).loss], optimizer)


def padded(setup, model, micro_batches, optimizer=None):
    """transformers on lists of documents. Padding on the right needs no mask, which is faster."""
    count = sum(len(document) - 1 for documents in micro_batches for document in documents)

    def forward(documents):
        rows = [torch.as_tensor(document, device=setup.device) for document in documents]
        labels = pad_sequence(rows, batch_first=True, padding_value=-100)
        ids = labels.clamp(min=0)
        return lambda: model(ids, labels=labels, num_items_in_batch=count, use_cache=False).loss

    return _step(setup, model, [forward(documents) for documents in micro_batches], optimizer)


def limit(setup, config, tokens):
    """The products of the linear layers and the head of a `LlamaConfig`, but not attention's."""
    d_model, d_ff, layers = config.hidden_size, config.intermediate_size, config.num_hidden_layers
    d_queries = config.num_attention_heads * config.head_dim
    d_keys = config.num_key_value_heads * config.head_dim
    products = [
        (tokens, d_model, d_queries, 2 * layers),
        (tokens, d_model, d_keys, 2 * layers),
        (tokens, d_model, d_ff, 3 * layers),
        (tokens // 4, d_model, config.vocab_size, 4),
    ]
    return bare_products(setup, products)
