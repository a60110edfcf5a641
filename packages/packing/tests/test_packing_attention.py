from itertools import groupby

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from shardwise.packing import Documents, document_attention


@st.composite
def segments(draw):
    """Rows with padding anywhere, ids that come back, and both short and long documents."""
    lengths = st.integers(1, 9) | st.integers(10, 80) | st.just(70)
    runs = st.lists(st.tuples(st.integers(0, 3), lengths), min_size=1, max_size=6)
    rows = draw(st.lists(runs, min_size=1, max_size=3))
    rows = [[value for value, n in row for _ in range(n)] for row in rows]
    seq = max(map(len, rows))
    return torch.tensor([row + [0] * (seq - len(row)) for row in rows])


def inputs(segment_ids, heads=4, kv_heads=2, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(*segment_ids.shape, n, 3, dtype=dtype, generator=generator, requires_grad=True)
        for n in (heads, kv_heads, kv_heads)
    ]


def masked_attention(query, key, value, segment_ids, scale=None):
    runs = (segment_ids != segment_ids.roll(1, dims=1)).cumsum(dim=1)
    allowed = (runs[:, :, None] == runs[:, None, :]).tril()
    key, value = (x.repeat_interleave(query.shape[2] // x.shape[2], dim=2) for x in (key, value))
    scale = query.shape[3] ** -0.5 if scale is None else scale
    scores = torch.einsum("bqhd,bkhd->bhqk", query, key) * scale
    weights = scores.masked_fill(~allowed[:, None], -torch.inf).softmax(dim=-1)
    return torch.einsum("bhqk,bkhd->bqhd", weights, value) * (segment_ids != 0)[..., None, None]


def output_and_gradients(attention, tensors, segment_ids, **options):
    output = attention(*tensors, segment_ids, **options)
    upstream = torch.arange(output.numel()).view(output.shape).sin().to(output.dtype)
    return output, *torch.autograd.grad(output, tensors, upstream)


@given(segments())
def test_lengths_and_positions_follow_the_runs(segment_ids):
    runs = [[(v, len(list(run))) for v, run in groupby(row)] for row in segment_ids.tolist()]
    documents = Documents(segment_ids)
    assert documents.lengths == [n for row in runs for value, n in row if value]
    assert documents.position_ids.tolist() == [
        [i if value else 0 for value, n in row for i in range(n)] for row in runs
    ]


def test_lengths_keep_the_order_of_the_rows_and_never_cross_them():
    assert Documents(torch.tensor([[2, 2, 1, 1, 1, 0]])).lengths == [2, 3]
    assert Documents(torch.tensor([[1, 1], [1, 1]])).lengths == [2, 2]


def test_positions_need_no_values_on_the_host():
    segment_ids = torch.ones(2, 3, dtype=torch.int64, device="meta")
    assert Documents(segment_ids).position_ids.is_meta


@settings(max_examples=60)
@given(
    segments(),
    st.sampled_from([(1, 1), (3, 3), (4, 2), (3, 1)]),
    st.sampled_from([None, 0.3, 2.0]),
)
def test_output_and_gradients_equal_masked_attention(segment_ids, heads, scale):
    tensors = inputs(segment_ids, *heads)
    torch.testing.assert_close(
        output_and_gradients(document_attention, tensors, segment_ids, scale=scale),
        output_and_gradients(masked_attention, tensors, segment_ids, scale=scale),
        rtol=0,
        atol=1e-12,
    )


def test_not_even_nan_leaves_a_document_or_the_padding():
    # Lengths 3 and 4 share a kernel call.
    segment_ids = torch.tensor([[0, 1, 1, 1, 2, 2, 2, 2, 0, 3, 3]])
    documents, clean = Documents(segment_ids), inputs(segment_ids)
    poisoned = (segment_ids == 0) | (segment_ids == 2)
    dirty = [x.detach().masked_fill(poisoned[..., None, None], torch.nan) for x in clean]
    expected = output_and_gradients(document_attention, clean, documents)
    actual = output_and_gradients(
        document_attention, [x.requires_grad_() for x in dirty], documents
    )
    for got, want in zip(actual, expected, strict=True):
        assert torch.equal(got[segment_ids != 2], want[segment_ids != 2])


@pytest.mark.parametrize("shape", [(2, 5), (0, 5), (2, 0)])
def test_a_batch_without_documents_stays_in_the_graph(shape):
    segment_ids = torch.zeros(shape, dtype=torch.int64)
    tensors = inputs(segment_ids)
    output, *gradients = output_and_gradients(document_attention, tensors, segment_ids)
    assert torch.equal(output, torch.zeros_like(tensors[0]))
    assert all(torch.equal(g, torch.zeros_like(x)) for g, x in zip(gradients, tensors, strict=True))
    assert Documents(segment_ids).lengths == []


@pytest.mark.parametrize("row", [[1, 1, 1, 2, 2, 0], [0, 0]])
def test_autocast_computes_in_its_own_dtype(row):
    segment_ids = torch.tensor([row])
    tensors = inputs(segment_ids, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        output, *gradients = output_and_gradients(document_attention, tensors, segment_ids)
    expected = output_and_gradients(masked_attention, tensors, segment_ids)
    assert output.dtype == torch.bfloat16
    torch.testing.assert_close((output.float(), *gradients), expected, rtol=0, atol=0.03)


class Allocations(TorchDispatchMode):
    """The number of elements in every tensor that an operator makes."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view:
            tensors = result if isinstance(result, list | tuple) else [result]
            self.sizes += [t.numel() for t in tensors if isinstance(t, torch.Tensor)]
        return result


def allocations(lengths):
    segment_ids = torch.arange(1, len(lengths) + 1).repeat_interleave(torch.tensor(lengths))[None]
    tensors = inputs(segment_ids)
    with Allocations() as log:
        document_attention(*tensors, segment_ids).sum().backward()
    return log.sizes


def test_memory_traffic_per_token_grows_with_neither_the_count_nor_the_length_of_documents():
    def per_token(lengths):
        return sum(allocations(lengths)) / sum(lengths)

    baseline = per_token([65, 66])
    assert per_token(list(range(65, 105))) < 1.1 * baseline
    assert per_token([1000]) < 1.1 * baseline


def test_short_documents_share_their_kernel_calls():
    assert len(allocations([5, 6, 7, 8] * 50)) == len(allocations([5, 6]))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(1, 4, 3, 2), (1, 4, 2, 2), (1, 4, 2, 2)], "heads=3 .* multiple of kv_heads=2"),
        ([(1, 2, 4, 2)] * 3, r"query \[1, 2, 4, 2\].*segment_ids \[1, 4\]"),
        ([(1, 4, 2, 2), (1, 4, 2, 2), (1, 4, 1, 2)], r"value \[1, 4, 1, 2\]"),
        ([(1, 4, 2)] * 3, r"query \[1, 4, 2\]"),
    ],
)
def test_bad_shapes_are_refused(shapes, message):
    with pytest.raises(ValueError, match=message):
        document_attention(*map(torch.zeros, shapes), torch.tensor([[1, 1, 2, 2]]))


@pytest.mark.parametrize("scale", [0.0, -0.5])
def test_a_scale_that_breaks_the_causal_mask_is_refused(scale):
    segment_ids = torch.tensor([[1, 1]])
    with pytest.raises(ValueError, match=f"scale must be positive, got {scale}"):
        document_attention(*inputs(segment_ids), segment_ids, scale=scale)


@pytest.mark.parametrize("segment_ids", [torch.tensor([1, 1]), torch.ones(1, 2)])
def test_bad_segment_ids_are_refused(segment_ids):
    with pytest.raises(ValueError, match=r"integers of shape \[batch, seq\]"):
        Documents(segment_ids)
