"""What is to be trained, and on what."""

import math
from dataclasses import dataclass

from shardwise.gpt import GPTConfig
from shardwise.state import Layout


@dataclass(frozen=True)
class Workload:
    """A model and its step, with the meanings of the trainer's flags."""

    config: GPTConfig
    length: int
    batch_rows: int
    micro_rows: int = 1
    dtype: str = "bfloat16"
    schedule: str = "1f1b"
    recompute: str | None = None

    @property
    def stored(self) -> int:
        """The bytes of a parameter, a gradient or a logit."""
        return 8 if self.dtype == "float64" else 4

    @property
    def computed(self) -> int:
        """The bytes of an operand of a matmul, and of an element of the residual stream."""
        return 2 if self.dtype == "bfloat16" else self.stored

    def micro_batches(self, layout: Layout) -> int:
        """How many a rank runs in a step."""
        return self.batch_rows // (layout.data_size * self.micro_rows)

    def tokens(self, layout: Layout) -> int:
        """A micro-batch's tokens on one rank, inside a layer."""
        return self.micro_rows * self.length // layout.cp

    def stream(self, layout: Layout) -> int:
        """The elements of a micro-batch's activations on one rank, between layers."""
        return self.micro_rows * self.length // layout.token_shards * self.config.d_model


@dataclass(frozen=True)
class Cluster:
    """The devices. Figures are a device's own: operations or bytes a second, and bytes."""

    devices: int
    node_devices: int = 8
    flops: float = 400e12
    node_bandwidth: float = 300e9
    network_bandwidth: float = 40e9
    memory: float = math.inf
