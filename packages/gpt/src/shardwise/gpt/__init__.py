"""Decoder models that give the same numbers in any layout."""

from shardwise.gpt._block import Block
from shardwise.gpt._config import GPTConfig
from shardwise.gpt._generate import generate
from shardwise.gpt._groups import (
    AttentionConfig,
    Biases,
    BlockConfig,
    EmbeddingConfig,
    HeadConfig,
    MoEConfig,
    RotaryConfig,
)
from shardwise.gpt._model import GPT
from shardwise.gpt._output import GPTOutput
from shardwise.gpt._pretrained import load_pretrained, pretrained_config, save_pretrained

__all__ = [
    "GPT",
    "AttentionConfig",
    "Biases",
    "Block",
    "BlockConfig",
    "EmbeddingConfig",
    "GPTConfig",
    "GPTOutput",
    "HeadConfig",
    "MoEConfig",
    "RotaryConfig",
    "generate",
    "load_pretrained",
    "pretrained_config",
    "save_pretrained",
]
