"""The parts of a fast step, for a loop that must not wait for the device."""

from shardwise.state._exact.setup import is_exact
from shardwise.state._loss.declaration import declare_loss
from shardwise.state._loss.reduction import declare_reduce
from shardwise.state._step.casts import WeightCasts, cast_frozen
from shardwise.state._step.gradients import GradientSum
from shardwise.state._step.norm import GradientNorm

__all__ = [
    "GradientNorm",
    "GradientSum",
    "WeightCasts",
    "cast_frozen",
    "declare_loss",
    "declare_reduce",
    "is_exact",
]
