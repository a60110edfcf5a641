"""The arithmetic that a model does for a token."""

from torch import nn

from shardwise.gpt._config import GPTConfig
from shardwise.layers import Attention, LMHead
from shardwise.moe import Experts
from shardwise.state import named_modules

_TABLES = ("embedding", "positions", "token_types")


def flops_per_token(model: nn.Module, config: GPTConfig, length: int) -> int:
    """A multiply and an add for each product: once in forward, and twice in backward."""
    products = 0.0
    for path, module in named_modules(model):
        own = module.named_parameters(recurse=False)
        matrices = sum(p.numel() for name, p in own if p.ndim > 1 and not name.endswith("bias"))
        if isinstance(module, LMHead):
            products += config.d_model * config.vocab_size * (1 + config.mtp_depth)
        elif isinstance(module, Experts):
            products += matrices * config.top_k / config.num_experts
        elif isinstance(module, Attention):
            reach = min(module.window or length, length)
            keys = reach - reach * (reach - 1) / (2 * length)
            products += 2 * module.query.out_features * keys
        elif path not in _TABLES:
            products += matrices
    return round(6 * products)
