from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardwise.packing import PackedBatch

PADDING = (0, 0, 0, -100)
corpora = st.lists(st.lists(st.integers(0, 9), max_size=6), max_size=10)


def cells(batch):
    """`[batch][seq]` tuples of token, segment, position and target."""
    tensors = batch.input_ids, batch.segment_ids, batch.position_ids, batch.targets
    assert all(tensor.dtype == torch.int64 for tensor in (*tensors, batch.rows))
    return [list(map(tuple, row)) for row in torch.stack(tensors, dim=-1).tolist()]


@given(corpora, st.integers(6, 12))
def test_rows_are_filled_in_order_and_targets_stay_in_their_document(documents, length):
    rows = []
    for tokens in filter(None, documents):
        if not rows or len(rows[-1]) + len(tokens) > length:
            rows.append([])
        segment = rows[-1][-1][1] + 1 if rows[-1] else 1
        targets = [*tokens[1:], -100]
        rows[-1] += [(token, segment, i, targets[i]) for i, token in enumerate(tokens)]

    batch = PackedBatch.from_documents(documents, length)
    assert cells(batch) == [row + [PADDING] * (length - len(row)) for row in rows]
    assert batch.rows.tolist() == list(range(len(rows)))


def test_two_documents_in_a_row_of_six():
    batch = PackedBatch.from_documents([[11, 12, 13], [21, 22]], 6)
    assert batch.position_ids.tolist() == [[0, 1, 2, 0, 1, 0]]
    assert batch.targets.tolist() == [[12, 13, -100, 22, -100, -100]]


@pytest.mark.parametrize("last", [2, 0])
def test_an_end_marker_is_a_target_even_if_it_is_also_the_pad_token(last):
    batch = PackedBatch.from_documents([[7, 8, last]], 5)
    assert batch.targets.tolist() == [[8, last, -100, -100, -100]]
    assert batch.segment_ids.tolist() == [[1, 1, 1, 0, 0]]


@pytest.mark.parametrize(
    "tokens", [(1, 200), b"\x01\xc8", np.array([1, 200], np.uint8), torch.tensor([1, 200])]
)
def test_tokens_come_in_any_flat_container(tokens):
    assert cells(PackedBatch.from_documents([tokens], 2)) == [[(1, 1, 0, 200), (200, 1, 1, -100)]]


@given(corpora, st.integers(1, 4))
def test_micro_batches_keep_their_rows_and_global_indices(documents, micro_rows):
    batch = PackedBatch.from_documents(documents, 6)
    parts = batch.split(micro_rows)
    assert [row for part in parts for row in cells(part)] == cells(batch)
    assert torch.equal(torch.cat([part.rows for part in parts]), batch.rows)
    assert all(len(part) == micro_rows for part in parts[:-1])
    assert len(parts[-1]) <= micro_rows


def test_every_tensor_moves():
    moved = PackedBatch.from_documents([[1, 2]], 3).to("meta")
    assert all(tensor.is_meta for tensor in vars(moved).values())


@pytest.mark.parametrize(
    ("documents", "message"),
    [
        ([[1], [1, 2, 3, 4]], "Document 1 has 4 tokens but a row holds 3"),
        (["abc"], "document 0 must be a flat sequence of integers, got str"),
        ([1, 2], "document 0 must be a flat sequence of integers, got int"),
        ([[0.5]], "dtype float64"),
        ([[1, -100]], "must not be negative"),
    ],
)
def test_bad_documents_are_refused(documents, message):
    with pytest.raises(ValueError, match=message):
        PackedBatch.from_documents(documents, 3)


def test_bad_shapes_are_refused():
    batch = PackedBatch.from_documents([[1, 2]], 3)
    with pytest.raises(ValueError, match=r"targets \[1, 2\]"):
        replace(batch, targets=batch.targets[:, :2])
    with pytest.raises(ValueError, match="micro_rows must be an integer of at least 1"):
        batch.split(0)
