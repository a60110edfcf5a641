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
from shardwise.state import collectives, keyed_uniform, shared_seed, together, token_keys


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
    rows: Sequence[int] | None = None,
) -> list[list[int]]:
    """The continuation of each prompt, without the prompt or the token that stopped it.

    Every rank calls this, and the model runs in evaluation mode. Ranks that share a row pass the
    same prompts, and get the same result. Data ranks may pass others or none, with equal options.

    There is no KV cache under cp, sp or an expert capacity, or where rotary frequencies would
    change with the text's length. Each step then computes the whole text again.

    Args:
        prompts: token ids, of any lengths from one.
        temperature: divides the logits. By default 0, which is greedy; with top-k or top-p, 1.
        top_k: sample among so many of the likeliest tokens.
        top_p: and among the fewest of those that together have this probability.
        seed: makes sampling repeatable, in any layout. By default from torch's generator.
        rows: each prompt's index in the whole batch, from which its samples follow. By default
            every data rank counts from 0, so those with the same prompts agree.
    """
    sampled = top_k is not None or top_p is not None
    choose = _Choice(float(sampled) if temperature is None else temperature, top_k, top_p)
    grid, device = model.grid, next(model.parameters()).device
    rows = range(len(prompts)) if rows is None else rows
    with together(grid):  # data ranks have their own prompts
        if mistake := _mistake(model, prompts, rows, max_new_tokens, stop_tokens):
            raise ValueError(mistake)
    if seed is None:
        seed = shared_seed(grid, "world") if choose.temperature else 0

    new: list[list[int]] = [[] for _ in prompts]
    running, stops = set(range(len(prompts))), set(map(int, stop_tokens))
    if not running:
        # This rank only serves the others with its experts and shards.
        prompts, rows = [[0]], [0]
    texts = [torch.tensor([*map(int, prompt)], device=device) for prompt in prompts]
    ids = pad_sequence(texts, batch_first=True, padding_side="left")
    real = pad_sequence([*map(torch.ones_like, texts)], batch_first=True, padding_side="left")
    cacheable = _cacheable(model, ids.shape[1] + max_new_tokens - 1)
    options = {"cache": KVCache()} if cacheable else {}
    with _evaluating(model):
        for step in range(max_new_tokens):
            key = token_keys(seed, step, rows, 1 + real.shape[1]).to(device)
            logits = model(ids, real, key=key[:, 1:], last_positions=1, **options).logits
            tokens = choose(logits[:, 0], key[:, 0])
            for row, token in enumerate(tokens.tolist()):
                if token in stops:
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


def _cacheable(model: GPT, length: int) -> bool:
    """Whether a cache gives what the whole text would, and one token at a time can be split."""
    scaling = model.config.rotary.scaling
    if scaling and scaling.uses_length and length > getattr(scaling, "original_length", 0):
        return False
    return model.grid.layout.length_multiple == 1 and model.config.moe.capacity is None


def _mistake(
    model: GPT, prompts: Sequence[Sequence[int]], rows: Sequence[int], new: int, stops: object
) -> str:
    config = model.config
    if model.stage.count > 1:
        return "generate needs a whole model, not a pipeline's stage."
    if not all(hasattr(prompt, "__len__") and len(prompt) for prompt in prompts):
        return "generate needs a list of prompts, each of at least one token id."
    if any(isinstance(prompt, str) for prompt in prompts):
        return "generate takes token ids, not text: tokenize the prompts first."
    for token in (token for prompt in prompts for token in prompt):
        if token != int(token) or not 0 <= token < config.vocab_size:
            return f"The prompts have {token}, but token ids are 0 to {config.vocab_size - 1}."
    if len(rows) != len(prompts):
        return f"rows has {len(rows)} indices for {len(prompts)} prompts."
    if isinstance(stops, str) or not isinstance(stops, Collection):
        return f"stop_tokens takes a list of token ids, not {stops!r}."
    if new < 0:
        return f"max_new_tokens={new} must be at least 0."
    longest, limit = max(map(len, prompts), default=1), config.max_positions
    if config.positions == "learned" and limit and longest + new - 1 > limit:
        return (
            f"A prompt of {longest} tokens and max_new_tokens={new} need more than the model's "
            f"max_positions={limit}."
        )
    return ""


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
