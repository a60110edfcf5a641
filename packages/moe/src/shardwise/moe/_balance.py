"""The balance loss: for a document, `experts * sum(f * P) / top_k`, which is 1 for an even load.

f is an expert's choices per token of the document, and P its mean probability there. Weighted by
the document's tokens, that is a sum over tokens of `experts * sum(f * p) / top_k` with each token's
own p, so a rank that has part of a document needs only the others' choices.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def document_numbers(segment_ids: Tensor) -> Tensor:
    """`[batch, seq]`, a number below `batch * seq` for each run of one value in a row."""
    batch, length = segment_ids.shape
    begins = F.pad(segment_ids[:, 1:] != segment_ids[:, :-1], (1, 0), value=True)[:, :length]
    return begins.flatten().cumsum(0).view(batch, length) - 1


def count_choices(choices: Tensor, groups: Tensor, num_groups: int, num_experts: int) -> Tensor:
    """`[num_groups, experts]`: how often the tokens of each group chose each expert.

    Args:
        choices: `[batch, seq, top_k]`, with -1 for none.
        groups: `[batch, seq]`, each token's group.
    """
    # Not bincount, which waits for the device to learn the size of its result.
    cells = groups[..., None] * num_experts + choices.clamp(min=0)
    counts = choices.new_zeros(num_groups * num_experts, dtype=torch.int32)
    counts.index_add_(0, cells.flatten(), (choices >= 0).flatten().int())
    return counts.view(num_groups, num_experts)


def balance_per_token(probabilities: Tensor, counts: Tensor) -> Tensor:
    """Each token's part of the sum, from its `[..., experts]` probabilities and group's counts."""
    counts = counts.to(probabilities.dtype)
    load = counts * (counts.shape[-1] / counts.sum(-1, keepdim=True).clamp(min=1))
    return (probabilities * load).sum(-1)
