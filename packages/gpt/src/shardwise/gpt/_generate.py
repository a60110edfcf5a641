"""Continuing prompts."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from shardwise.gpt._model import GPT
from shardwise.layers import KVCache
from shardwise.state import collectives, keyed_uniform, shared_seed, token_keys


@torch.no_grad()
def generate(
    model: GPT,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int = 64,
    *,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    stop_tokens: Collection[int] = (),
    seed: int | None = None,
) -> list[list[int]]:
    """The continuation of each prompt, without the prompt or the token that stopped it.

    Every rank calls this, and the model runs in evaluation mode. Ranks that share a row pass the
    same prompts, and get the same result. Data ranks may pass others, but the same options. Under
    cp, sp or an expert capacity there is no KV cache, so each step computes the whole text again.

    Args:
        prompts: token ids, of any lengths from one.
        temperature: divides the logits. By default 0, which is greedy; with top-k or top-p, 1.
        top_k: sample among so many of the likeliest tokens.
        top_p: and among the fewest of those that together have this probability.
        seed: makes sampling repeatable, in any layout. By default from torch's generator.
    """
    sampled = top_k is not None or top_p is not None
    choose = _Choice(float(sampled) if temperature is None else temperature, top_k, top_p)
    _check(model, prompts, max_new_tokens)
    grid, device = model.grid, next(model.parameters()).device
    if seed is None:
        seed = shared_seed(grid, "world") if choose.temperature else 0

    rows = [torch.tensor([*map(int, prompt)], device=device) for prompt in prompts]
    ids = pad_sequence(rows, batch_first=True, padding_side="left")
    real = pad_sequence([*map(torch.ones_like, rows)], batch_first=True, padding_side="left")
    cacheable = grid.layout.length_multiple == 1 and model.config.moe.capacity is None
    options = {"cache": KVCache()} if cacheable else {}
    new: list[list[int]] = [[] for _ in rows]
    running = set(range(len(rows)))
    with _evaluating(model):
        for step in range(max_new_tokens):
            key = token_keys(seed, step, range(len(rows)), 1 + real.shape[1]).to(device)
            logits = model(ids, real, key=key[:, 1:], last_positions=1, **options).logits
            tokens = choose(logits[:, 0], key[:, 0])
            for row, token in enumerate(tokens.tolist()):
                if token in stop_tokens:
                    running.discard(row)
                elif row in running:
                    new[row].append(token)
            # A rank that is done still serves the others with its experts.
            if not collectives.reduce(tokens.new_tensor(len(running)), grid.group("world")):
                break
            ids = tokens[:, None] if cacheable else torch.cat([ids, tokens[:, None]], dim=1)
            real = F.pad(real, (0, 1), value=1)
    return new


@dataclass(frozen=True)
class _Choice:
    temperature: float
    top_k: int | None
    top_p: float | None

    def __post_init__(self) -> None:
        if not self.temperature >= 0:
            raise ValueError(f"temperature={self.temperature} must be at least 0.")
        if self.top_k is not None and self.top_k < 1:
            raise ValueError(f"top_k={self.top_k} must be at least 1.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise ValueError(f"top_p={self.top_p} must be above 0 and at most 1.")

    def __call__(self, logits: Tensor, key: Tensor) -> Tensor:
        """A token for each of `[batch, vocab]`, by its row's `key`."""
        if logits.isnan().any():
            raise FloatingPointError("The model's logits are NaN.")
        if not self.temperature:
            return logits.argmax(-1)
        ranked, tokens = (x[:, : self.top_k] for x in logits.sort(descending=True, stable=True))
        probabilities = (ranked.double() / self.temperature).softmax(-1)
        if self.top_p is not None:
            probabilities *= probabilities.cumsum(-1) - probabilities < self.top_p
        bounds = probabilities.cumsum(-1)
        point = (keyed_uniform(key, range(1)).double() + 1) / 2 * bounds[:, -1:]
        return tokens.gather(1, torch.searchsorted(bounds, point))[:, 0]


def _check(model: GPT, prompts: Sequence[Sequence[int]], max_new_tokens: int) -> None:
    if model.stage.count > 1:
        raise ValueError("generate needs a whole model, not a pipeline's stage.")
    if not len(prompts) or not all(hasattr(p, "__len__") and len(p) for p in prompts):
        raise ValueError("generate needs a list of prompts, each of at least one token id.")
    if any(isinstance(prompt, str) for prompt in prompts):
        raise ValueError("generate takes token ids, not text: tokenize the prompts first.")
    if max_new_tokens < 0:
        raise ValueError(f"max_new_tokens={max_new_tokens} must be at least 0.")
    longest, limit = max(map(len, prompts)), model.config.max_positions
    if model.config.positions == "learned" and limit and longest + max_new_tokens - 1 > limit:
        raise ValueError(
            f"A prompt of {longest} tokens and max_new_tokens={max_new_tokens} need more than the "
            f"model's max_positions={limit}."
        )


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
