"""Hugging Face models in and out."""

from shardwise.gpt._pretrained._load import load_pretrained
from shardwise.gpt._pretrained._save import save_pretrained
from shardwise.gpt._pretrained._source import pretrained_config

__all__ = ["load_pretrained", "pretrained_config", "save_pretrained"]
