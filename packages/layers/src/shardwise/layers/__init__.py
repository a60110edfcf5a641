"""Tensor-, sequence- and context-parallel transformer layers."""

from shardwise.layers._attention import Attention
from shardwise.layers._cache import KVCache
from shardwise.layers._dropout import Dropout
from shardwise.layers._embedding import VocabParallelEmbedding
from shardwise.layers._head import LMHead
from shardwise.layers._linear import ColumnParallelLinear, RowParallelLinear
from shardwise.layers._loss import cross_entropy, linear_cross_entropy
from shardwise.layers._mlp import MLP
from shardwise.layers._norms import LayerNorm, RMSNorm
from shardwise.layers._rotary import Rotary
from shardwise.layers._rotary_scaling import (
    DynamicNTKScaling,
    LinearScaling,
    Llama3Scaling,
    LongRopeScaling,
    RotaryScaling,
    YarnScaling,
)
from shardwise.layers._shared_input import SharedInput

__all__ = [
    "MLP",
    "Attention",
    "ColumnParallelLinear",
    "Dropout",
    "DynamicNTKScaling",
    "KVCache",
    "LMHead",
    "LayerNorm",
    "LinearScaling",
    "Llama3Scaling",
    "LongRopeScaling",
    "RMSNorm",
    "Rotary",
    "RotaryScaling",
    "RowParallelLinear",
    "SharedInput",
    "VocabParallelEmbedding",
    "YarnScaling",
    "cross_entropy",
    "linear_cross_entropy",
]
