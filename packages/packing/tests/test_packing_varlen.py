"""The GPU's variable-length path, with a plain kernel in place of the real one."""

import inspect
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import varlen
from torch.testing import assert_close

from shardwise.packing import _attention, _varlen, document_attention


def plain_kernel(
    q, k, v, q_bounds, k_bounds, max_q, max_k, *, scale, window_size, enable_gqa=False
):
    """What FlashAttention documents: each run's last query lines up with its last key."""
    assert q_bounds.dtype == k_bounds.dtype == torch.int32
    assert (max_q, max_k) == (q_bounds.diff().max(), k_bounds.diff().max())
    assert enable_gqa or q.shape[1] == k.shape[1]
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    left, right = window_size
    outputs = []
    for (a, b), (c, d) in zip(
        pairwise(q_bounds.tolist()), pairwise(k_bounds.tolist()), strict=True
    ):
        back = torch.arange(a - b, 0)[:, None] - torch.arange(c - d, 0)
        hidden = (back < -right) | ((back > left) & (left >= 0))
        scores = torch.einsum("qhd,khd->hqk", q[a:b], k[c:d]) * scale
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, v[c:d]))
    return torch.cat(outputs)


def results(segments, queries, window):
    generator = torch.Generator().manual_seed(0)
    batch, seq = segments.shape
    shapes = [(batch, len(queries), 4, 8), (batch, seq, 2, 8), (batch, seq, 2, 8)]
    *inputs, probe = (
        torch.randn(shape, generator=generator).double().requires_grad_()
        for shape in (*shapes, shapes[0])
    )
    out = document_attention(*inputs, segments, queries=queries, window=window, scale=0.3)
    return [out, *torch.autograd.grad(out, inputs, probe)]


SUBSETS = [
    range(12),
    [0, 1, 2, 9, 10, 11],
    range(3, 9),
    [9, 10, 11, 3, 4],
    [10, 11],
    range(0, 12, 2),
]


@given(
    st.lists(
        st.lists(st.sampled_from([1, 1, 1, 1, 2, 0]), min_size=12, max_size=12),
        min_size=1,
        max_size=3,
    ),
    st.sampled_from([None, 1, 3]),
    st.booleans(),
)
@pytest.mark.parametrize("subset", SUBSETS, ids=str)
def test_the_runs_give_what_the_cpu_path_gives(subset, segments, window, takes_gqa):
    case = (torch.tensor(segments), torch.tensor(subset), window)
    expected = results(*case)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_attention, "has_varlen_kernel", lambda query: True)
        patch.setattr(_varlen, "_TAKES_GQA", takes_gqa)
        patch.setattr(varlen, "varlen_attn", plain_kernel)
        assert_close(results(*case), expected, rtol=1e-9, atol=1e-9)


def test_all_documents_take_one_call_that_fits_torchs_signature(monkeypatch):
    calls, signature = [], inspect.signature(varlen.varlen_attn)

    def kernel(*args, **options):
        calls.append(signature.bind(*args, **options))
        return plain_kernel(*args, **options)

    monkeypatch.setattr(_attention, "has_varlen_kernel", lambda query: True)
    monkeypatch.setattr(varlen, "varlen_attn", kernel)
    results(torch.tensor([[1] * 7 + [2] * 5, [0] * 3 + [1] * 9]), torch.tensor(SUBSETS[1]), None)
    assert [call.arguments["cu_seq_k"].tolist() for call in calls] == [[0, 3, 8, 17]]


@pytest.mark.parametrize(
    ("capability", "dtype", "head_dim", "expected"),
    [
        ((9, 0), torch.bfloat16, 256, True),
        ((8, 0), torch.float16, 64, True),
        ((8, 6), torch.bfloat16, 192, True),
        ((8, 6), torch.bfloat16, 256, False),
        ((7, 5), torch.float16, 64, False),
        ((9, 0), torch.float32, 64, False),
        ((9, 0), torch.bfloat16, 20, False),
    ],
)
def test_the_kernel_is_chosen_only_where_it_runs(
    capability, dtype, head_dim, expected, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    query = torch.empty(1, 1, 1, head_dim, dtype=dtype)
    assert not _varlen.has_varlen_kernel(query)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    assert _varlen.has_varlen_kernel(query) == expected
