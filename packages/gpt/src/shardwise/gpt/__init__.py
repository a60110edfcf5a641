"""Decoder models that give the same numbers in any layout."""

from shardwise.gpt._config import GPTConfig
from shardwise.gpt._generate import generate
from shardwise.gpt._model import GPT, GPTOutput

__all__ = ["GPT", "GPTConfig", "GPTOutput", "generate"]
