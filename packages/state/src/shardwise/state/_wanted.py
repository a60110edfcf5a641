"""Which gradients a backward pass wants of an autograd function. torch has no public way to ask."""

from typing import Any

import torch
from torch import Tensor


def askable(x: Tensor) -> Tensor:
    """`x`, as an input that `wanted_gradients` can ask about: torch refuses that of a leaf."""
    return x.view_as(x)


def wanted_gradients(ctx: Any) -> list[bool]:
    """In an autograd function's backward, whether each tensor input's gradient will be used.

    Zero-bubble schedules run a node twice: for the gradients of its inputs, and later for those of
    its weights. `ctx.needs_input_grad` asks for all of them both times. It can't be compiled, where
    the compiler drops what is unused by itself.
    """
    will_run = torch._C._will_engine_execute_node  # type: ignore[attr-defined, unused-ignore]
    return [node is not None and will_run(node) for node, _ in ctx.next_functions]
