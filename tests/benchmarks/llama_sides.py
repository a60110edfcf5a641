"""A training step of our GPT and of transformers' Llama on the same documents.

Under `setup.compile`, all sides are compiled.
"""

import peer_training
import torch
from harness import bare_products, take_gradients
from peer_training import llama_name
from torch.nn.utils.rnn import pad_sequence

from shardwise.packing import PackedBatch


def _step(setup, model, forwards, optimizer):
    def call():
        total = 0
        # Autocast keeps its casts of the weights until the outermost context ends.
        with setup.autocast():
            for forward in forwards:
                loss = forward()
                with torch.autocast(setup.device, enabled=False):
                    loss.backward()
                total += loss.detach()
        if optimizer:
            optimizer.step()
        gradients = take_gradients(model)
        return lambda: {"loss": total} | {llama_name(n): g for n, g in gradients.items()}

    return call


def _peer_step(setup, model, attention, forwards, optimizer):
    """Sides may share a model, so each call chooses its own attention."""
    if setup.compile:
        peer_training.compile_parts(model)
    step = _step(setup, model, forwards, optimizer)

    def call():
        if model.config._attn_implementation != attention:
            model.set_attn_implementation(attention)
        return step()

    return call


def _one_row(documents):
    return PackedBatch.from_documents(documents, sum(map(len, documents)))


def shardwise(setup, model, documents, optimizer=None, micro_batches=1):
    """Each micro-batch is one packed row."""
    if setup.compile:
        model.compile_parts()
    rows = [_one_row(documents[i::micro_batches]) for i in range(micro_batches)]
    totals = model.count(rows)

    def forward(row):
        inputs = row.input_ids, row.segment_ids, row.position_ids, row.targets
        return lambda: model(*inputs, totals=totals).loss

    return _step(setup, model, [*map(forward, rows)], optimizer)


def packed(setup, model, documents, optimizer=None):
    """transformers on one packed row, with FlashAttention on a GPU."""
    attention = peer_training.packed_attention(setup.device)
    inputs = peer_training.packed_inputs(_one_row(documents), attention, setup.device)
    return _peer_step(setup, model, attention, [lambda: model(**inputs).loss], optimizer)


def padded(setup, model, micro_batches, optimizer=None):
    """transformers on lists of documents. Padding on the right needs no mask, which is faster."""
    count = sum(len(document) - 1 for documents in micro_batches for document in documents)
    count = torch.tensor(count, device=setup.device)

    def forward(documents):
        rows = [torch.as_tensor(document, device=setup.device) for document in documents]
        labels = pad_sequence(rows, batch_first=True, padding_value=-100)
        ids = labels.clamp(min=0)
        return lambda: model(ids, labels=labels, num_items_in_batch=count, use_cache=False).loss

    return _peer_step(setup, model, "sdpa", [*map(forward, micro_batches)], optimizer)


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
