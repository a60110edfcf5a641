"""With 32 tensors of 4 MiB and with 64, a save, a load or an export needs the same extra memory."""

import tempfile
import tracemalloc
from itertools import accumulate

import pytest
import torch

from shardwise.checkpoint import HuggingFaceReader, load, save
from shardwise.gpt import GPT, GPTConfig, save_pretrained

MIB = 2**20


def peaks(action, *args):
    """The most that torch holds during the call, and the most that Python and numpy do."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        try:
            action(*args)
            in_python = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    sizes = (event.nbytes() for event in events if event.name() == "[memory]")
    return max(accumulate(sizes, initial=0)), in_python


def assert_no_growth(of_32, of_64):
    # Names, offsets and checksums do grow, by a small part of one tensor for 32 more.
    assert of_64[0] < of_32[0] + MIB / 16
    assert of_64[1] < of_32[1] + MIB / 4


@pytest.mark.parametrize("transposed", [False, True])
def test_the_extra_memory_of_a_save_and_of_a_load_does_not_grow(transposed):
    def measure(count):
        # A transposed tensor cannot go straight to and from the file.
        tensors = (torch.ones(1024, 1024) for _ in range(count))
        state = {str(index): x.T if transposed else x for index, x in enumerate(tensors)}
        # Unlike tmp_path, it does not leave the large files behind.
        with tempfile.TemporaryDirectory() as folder:
            return peaks(save, folder, state), peaks(load, folder, state)

    for of_32, of_64 in zip(measure(32), measure(64), strict=True):
        assert_no_growth(of_32, of_64)


def test_the_extra_memory_of_save_pretrained_does_not_grow():
    def measure(count):
        # A layer stores 31 matrices, the embedding one, and an untied head one more.
        config = GPTConfig(
            1024, 1024, count // 32, 8, 1024, num_experts=9, tie_embeddings=count == 32
        )
        model = GPT(config, device="meta").to_empty(device="cpu")
        for parameter in model.parameters():
            parameter.data.fill_(1)
        with tempfile.TemporaryDirectory() as folder:
            found = peaks(save_pretrained, model, folder)
            stored = HuggingFaceReader(folder).tensors.values()
        assert list(stored).count((torch.float32, (1024, 1024))) == count
        return found

    # One of Python's own tables may happen to grow during a call, but not during two in a row.
    of_32, of_64 = measure(32), [*map(min, measure(64), measure(64))]
    assert of_32[0] >= 4 * MIB  # The profiler does see the tensor that is being written.
    assert_no_growth(of_32, of_64)
