"""The GPU's FlexAttention path, on torch's unfused version of that kernel."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from packing_dense import check, dense, dropping, inputs, results, rows_of, zigzag
from packing_stand_ins import flex

from shardwise.packing import document_attention
from shardwise.packing._attention.kernels import flex as _flex
from shardwise.packing._attention.kernels.flex import block_mask, has_flex_kernel, reach_of
from shardwise.packing._attention.kernels.pattern import Sight, patterns_of

PACKED = rows_of([-3, 140, 5, 12], [40, -2, 118])


@pytest.fixture(autouse=True)
def _room_for_graphs():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("queries", "options", "drops"),
    [
        (None, {"scale": 0.4}, False),
        (zigzag(160, 2, 1), {"window": 20, "soft_cap": 0.7}, True),
        (None, {"window": 1}, True),
    ],
    ids=["plain", "everything", "queries that lose all their keys"],
)
def test_it_equals_a_dense_mask(queries, options, drops):
    with flex():
        check(PACKED, queries=queries, **options, **dropping(PACKED, queries) if drops else {})


def test_a_compiled_caller_takes_it_into_one_graph_for_all_documents():
    compiled = torch.compile(document_attention, backend="aot_eager", fullgraph=True)
    for segment_ids, stance in ((PACKED, "default"), (PACKED.flip(1), "fail_on_recompile")):
        # In float32, because torch traces the kernel's log-sum-exp as that whatever it is given.
        tensors = inputs(segment_ids, dtype=torch.float32, padding=torch.nan)
        options = {"soft_cap": 0.7, **dropping(segment_ids)}
        with flex(), torch.compiler.set_stance(stance):
            found = results(compiled, tensors, segment_ids, **options)
        expected = results(dense, inputs(segment_ids, dtype=torch.float32), segment_ids, **options)
        torch.testing.assert_close(found, expected)


def test_a_compiled_caller_may_change_the_numbers_that_the_kernel_holds():
    compiled = torch.compile(document_attention, backend="aot_eager", fullgraph=True)
    tensors = inputs(PACKED, dtype=torch.float32)
    for number in (0.3, 0.6):
        options = {"scale": number, "soft_cap": number, **dropping(PACKED), "dropout": number}
        with flex():
            found = results(compiled, tensors, PACKED, **options)
        torch.testing.assert_close(found, results(dense, tensors, PACKED, **options))


@pytest.mark.parametrize(("keys", "values", "padded"), [(24, 16, [32, 16]), (16, 40, [64, 64])])
def test_the_kernel_gets_widths_that_are_powers_of_two(keys, values, padded):
    tensors = [*inputs(PACKED, head_dim=keys)[:2], inputs(PACKED, head_dim=values)[2]]
    with flex(), mock.patch.object(_flex, "flex_attention", wraps=_flex.flex_attention) as kernel:
        found = results(document_attention, tensors, PACKED)
    torch.testing.assert_close(found, results(dense, tensors, PACKED))
    assert [x.shape[3] for x in kernel.call_args.args[1:]] == padded


@given(
    st.lists(st.integers(-150, 500).filter(bool), min_size=1, max_size=4),
    st.sampled_from([1, 130, 300, 2000]),
    st.data(),
)
def test_the_blocks_cover_all_that_is_seen_and_the_full_ones_hide_nothing(lengths, window, data):
    segment_ids = rows_of(lengths, lengths[::-1])
    seq = segment_ids.shape[1]
    start = data.draw(st.integers(0, seq - 1))
    stop = data.draw(st.just(seq) | st.integers(1, seq))
    pattern = patterns_of(segment_ids, None)((range(start, seq),), range(stop), Sight(window, True))
    mask = block_mask(reach_of(pattern, segment_ids.device))

    mine, back = (
        segment_ids[:, start:, None],
        torch.arange(start, seq)[:, None] - torch.arange(stop),
    )
    seen = (mine == segment_ids[:, None, :stop]) & (mine != 0) & (back >= 0) & (back < window)
    for row in range(2):
        for i, queries in enumerate(seen[row].split(128)):
            partial = mask.kv_indices[row, 0, i, : mask.kv_num_blocks[row, 0, i]].tolist()
            full = mask.full_kv_indices[row, 0, i, : mask.full_kv_num_blocks[row, 0, i]].tolist()
            blocks = list(enumerate(queries.split(128, dim=1)))
            assert full == [j for j, block in blocks if block.sum() == 128**2]
            assert partial == [j for j, block in blocks if 0 < block.sum() < 128**2]


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [
        ((1, 128, 2, 64), torch.float32, True),
        ((1, 128, 2, 80), torch.bfloat16, True),
        ((1, 128, 2, 64), torch.float64, False),
        ((1, 128, 2, 8), torch.float32, False),
        ((8, 1, 2, 64), torch.float32, False),
    ],
)
def test_the_kernel_is_chosen_only_where_it_runs(shape, dtype, expected, monkeypatch):
    query = torch.empty(shape, dtype=dtype)
    assert not has_flex_kernel(query)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    assert has_flex_kernel(query) == expected
