"""A mixture of experts that routes tokens to experts and back."""

from shardwise.moe._dispatch import Assignments, Delivery, Dispatcher, local_experts
from shardwise.moe._experts import Experts
from shardwise.moe._moe import MoE, Routing
from shardwise.moe._router import Route, Router

__all__ = [
    "Assignments",
    "Delivery",
    "Dispatcher",
    "Experts",
    "MoE",
    "Route",
    "Router",
    "Routing",
    "local_experts",
]
