"""Continuing prompts."""

from collections.abc import Collection, Sequence

import torch
from torch.nn.utils.rnn import pad_sequence

from shardwise.gpt._model import GPT
from shardwise.state import collectives


@torch.no_grad()
def generate(
    model: GPT,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int = 64,
    *,
    stop_tokens: Collection[int] = (),
) -> list[list[int]]:
    """The greedy continuation of each prompt, without the prompt or the token that stopped it.

    Every rank calls this. Ranks that share a row pass the same prompts; data ranks may differ.
    """
    if not prompts or not all(len(prompt) for prompt in prompts):
        raise ValueError("generate needs at least one prompt, each of at least one token.")
    if max_new_tokens < 0:
        raise ValueError(f"max_new_tokens={max_new_tokens} must be at least 0.")
    device = model.embedding.weight.device
    rows = [torch.tensor([*map(int, prompt)], device=device) for prompt in prompts]
    new: list[list[int]] = [[] for _ in prompts]
    running = set(range(len(prompts)))
    for _ in range(max_new_tokens):
        ids = pad_sequence(rows, batch_first=True, padding_side="left")
        real = pad_sequence([*map(torch.ones_like, rows)], batch_first=True, padding_side="left")
        tokens = model(ids, real).logits[:, -1].argmax(-1)
        for index in sorted(running):
            if (token := int(tokens[index])) in stop_tokens:
                running.remove(index)
            else:
                new[index].append(token)
                rows[index] = torch.cat([rows[index], tokens[index, None]])
        # A rank that is done still serves the others with its experts.
        if not collectives.reduce(tokens.new_tensor(len(running)), model.grid.group("world")):
            break
    return new
