"""Find out by experiment whether a model keeps the documents of a row apart."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.packing._documents import Documents
from shardwise.packing.hf._wrap import accepted

_SEGMENTS = [1, 1, 1, 1, 2, 2, 2, 2, 2, 3, 3, 3, 0]


@dataclass(frozen=True)
class ProbeResult:
    """What `probe` measured. Both figures are relative to the norm of the outputs.

    Attributes:
        leak: How far the other documents' outputs moved when the tokens of one changed.
        mismatch: How far the packed outputs are from those of each document alone.
        ok: Whether rounding explains both.
    """

    leak: float
    mismatch: float
    ok: bool


def probe(model: nn.Module) -> ProbeResult:
    """Test a model, with or without `enable_packing`, on one short row of three documents.

    It takes five small forward passes in eval mode without gradients, and leaves the model's mode
    and torch's random state as they were. It cannot see what happens only in long sequences.
    """
    embedding = input_embedding(model)
    if embedding.weight.is_meta:
        raise ValueError("A model on the meta device cannot be probed: load its weights first.")
    segments = torch.tensor([_SEGMENTS], device=embedding.weight.device)
    vocabulary = getattr(embedding, "num_embeddings", len(embedding.weight))
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(vocabulary, segments.shape, generator=generator, device="cpu")
    tokens = tokens.to(segments.device)
    changed = torch.where(segments == 2, (tokens + 1) % vocabulary, tokens)
    layout = {"attention_mask": segments, "position_ids": Documents(segments).position_ids}

    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad(), torch.autocast(segments.device.type, enabled=False):
            packed, moved = (_outputs(model, ids, **layout) for ids in (tokens, changed))
            alone = torch.cat([_outputs(model, tokens[segments == n][None]) for n in (1, 2, 3)])
    finally:
        for module, training in modes:
            module.training = training

    numbers = segments[0].to(packed.device)
    others = (numbers == 1) | (numbers == 3)
    leak = _distance(moved[others], packed[others])
    mismatch = _distance(packed[numbers != 0], alone)
    rounding = _rounding(model)
    # An expert's rounding depends on how many tokens it gets; nothing else may move at all.
    has_experts = any("expert" in name for name, _ in model.named_modules())
    return ProbeResult(leak, mismatch, leak <= has_experts * rounding and mismatch <= 4 * rounding)


def input_embedding(model: nn.Module) -> Any:
    """The module that embeds the tokens."""
    if not hasattr(model, "get_input_embeddings"):
        raise TypeError(f"Expected a transformers model, got {type(model).__name__}.")
    getter: Any = model.get_input_embeddings
    return getter()


def _outputs(model: nn.Module, tokens: Tensor, **layout: Tensor) -> Tensor:
    """`[seq, features]`, the logits or last hidden states of one row."""
    output = model(input_ids=tokens, **accepted(model.forward, use_cache=False, **layout))
    if isinstance(output, Mapping):
        output = output.get("logits", output.get("last_hidden_state"))
    elif isinstance(output, tuple):
        output = output[0]
    if not isinstance(output, Tensor) or output.shape[:-1] != tokens.shape:
        raise ValueError(
            f"{type(model).__name__} gives no output per token, so it would pool the documents "
            "of a row. Pack its base model instead."
        )
    return output[0].float()


def _distance(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


def _rounding(model: nn.Module) -> float:
    """The relative error that the model's least precise arithmetic explains."""
    dtypes = {p.dtype for p in model.parameters() if p.is_floating_point() and p.itemsize > 1}
    if any(p.is_cuda for p in model.parameters()):
        dtypes.add(torch.float16)  # TF32 has the same precision.
    return max([2.5e-5, *(2 * torch.finfo(dtype).eps for dtype in dtypes)])
