"""What a GPT is made of."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from shardwise.gpt._fields import build, check_names, check_types
from shardwise.state import Grid, Layout

_TINY = {"vocab_size": 257, "d_model": 64, "num_layers": 4, "num_heads": 4, "d_ff": 192}
_PRESETS: dict[str, dict[str, Any]] = {
    "tiny": _TINY,
    "tiny-moe": _TINY | {"d_ff": 96, "num_experts": 8, "top_k": 2},
}


@dataclass(frozen=True)
class GPTConfig:
    """The sizes of a decoder with RMSNorm, rotary attention and SwiGLU.

    Attributes:
        d_ff: the width of the MLP, or of each expert.
        num_kv_heads: fewer than `num_heads` for grouped attention; by default as many.
        head_dim: by default `d_model / num_heads`.
        num_experts: 0 for dense MLPs.
        balance_weight: the factor on the MoE layers' mean balance loss.
        init_std: of the initial weights. Those that write to the residual stream start smaller by
            `sqrt(2 * num_layers)`.
    """

    vocab_size: int = 257
    d_model: int = 64
    num_layers: int = 4
    num_heads: int = 4
    d_ff: int = 192
    num_kv_heads: int | None = None
    head_dim: int | None = None
    rotary_base: float = 10_000.0
    norm_eps: float = 1e-5
    tie_embeddings: bool = True
    num_experts: int = 0
    top_k: int = 2
    balance_weight: float = 0.01
    init_std: float = 0.02

    def __post_init__(self) -> None:
        check_types(self)
        for name in ("vocab_size", "d_model", "num_layers", "num_heads", "d_ff", "rotary_base"):
            if not getattr(self, name) > 0:
                raise ValueError(f"{name}={getattr(self, name)} must be above 0.")
        for name in ("norm_eps", "num_experts", "balance_weight", "init_std"):
            if not getattr(self, name) >= 0:
                raise ValueError(f"{name}={getattr(self, name)} must be at least 0.")

    @classmethod
    def preset(cls, name: str, /, **changes: Any) -> Self:
        """A named configuration, `"tiny"` or `"tiny-moe"`, with `changes` to its fields."""
        check_names([name], _PRESETS, "preset")
        return cls.from_dict(_PRESETS[name] | changes)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`. An unknown field is refused, with the nearest name."""
        config: Self = build(cls, values)
        return config

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON values."""
        return dataclasses.asdict(self)

    def check_layout(self, layout: Layout) -> None:
        """Raise what building this model under `layout` would raise. It needs no job."""
        from shardwise.gpt._model import GPT

        GPT(self, Grid.preview(layout))
