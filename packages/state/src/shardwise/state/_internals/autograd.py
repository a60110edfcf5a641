"""What torch has no public way to ask about a backward pass. All that we ask is here."""

import dataclasses
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, _engine_run_backward
from torch.utils._pytree import tree_leaves

# Their autograd functions hand gradients on, and exchange none with other ranks.
_TRANSPARENT = ("torch.distributed.fsdp.", "torch.nn.", "torch.utils.checkpoint._Noop")

running_node: Callable[[], Node] = torch._C._current_autograd_node


def backward_id() -> int | None:
    """A number for the backward pass that is running, if any is."""
    number: int = torch._C._current_graph_task_id()
    return None if number < 0 else number


def starts_backward(frame: FrameType) -> bool:
    return frame.f_code is _engine_run_backward.__code__


def backward_roots(*, only_losses: bool = False) -> Iterator[list[Node]]:
    """Where each running backward pass began, this thread's innermost first.

    Only the frame that started the engine knows, and a GPU's nodes run on a thread of their own.
    A loss is a scalar tensor, and not an inner edge, from which deferred weight gradients begin.
    """
    frame: FrameType | None
    for frame in [sys._getframe(), *sys._current_frames().values()]:
        while frame:
            if starts_backward(frame):
                outputs = frame.f_locals["t_outputs"]
                if only_losses:
                    outputs = [x for x in outputs if isinstance(x, Tensor) and not x.ndim]
                nodes = (x.node if isinstance(x, GradientEdge) else x.grad_fn for x in outputs)
                yield [node for node in nodes if node]
            frame = frame.f_back


def will_accumulate(leaf_node: Node) -> bool:
    """Whether the running pass adds to that leaf's `grad`. Of `autograd.grad`, torch won't say."""
    with suppress(RuntimeError):
        return bool(torch._C._will_engine_execute_node(leaf_node))  # type: ignore[attr-defined, unused-ignore]
    return False


def has_foreign_hooks(leaf: Any) -> bool:
    """Whether anybody but us has a hook on the gradient of `leaf`."""
    tables = leaf._backward_hooks, leaf._post_accumulate_grad_hooks
    functions = (
        getattr(hook, "func", hook) for hooks in tables if hooks for hook in hooks.values()
    )
    return not all(getattr(x, "__module__", "").startswith("shardwise.") for x in functions)


def is_compiled(node: Node) -> bool:
    return node.name() == "CompiledFunctionBackward"


def nodes_of(output: object) -> Iterator[Node]:
    """The nodes that made the tensors in a module's output."""
    for x in tree_leaves(output):
        if isinstance(x, Tensor) and x.grad_fn:
            yield x.grad_fn
        elif dataclasses.is_dataclass(x):
            yield from nodes_of([getattr(x, field.name) for field in dataclasses.fields(x)])


def inputs_of(node: Node) -> list[Node]:
    """The nodes that get a gradient from `node`, but for empty ones, which carry nothing."""
    edges = ((other, number) for other, number in node.next_functions if other)
    return [other for other, number in edges if 0 not in other._input_metadata[number].shape]


def all_inputs_of(node: Node) -> list[Node]:
    """With the empty ones, behind which a rank may have worked on other ranks' tokens."""
    return [other for other, _ in node.next_functions if other]


def walk(
    roots: Iterable[Node],
    stop: Callable[[Node], object] = lambda _: False,
    inputs: Callable[[Node], list[Node]] = inputs_of,
) -> Iterator[Node]:
    """Each node that backward reaches from `roots` without passing a `stop`, the nearest first."""
    queue = deque(dict.fromkeys(roots))
    seen = set(queue)
    while queue:
        yield (node := queue.popleft())
        for other in () if stop(node) else inputs(node):
            if other not in seen:
                seen.add(other)
                queue.append(other)


def may_hide_collective(node: Node) -> bool:
    """Whether `node` is compiled code, or an autograd function that we know nothing of."""
    function = getattr(node, "_forward_cls", None)
    if function is None:
        return "c10d" in node.name()
    name = f"{function.__module__}.{function.__name__}"
    return not (name.startswith(("shardwise.", *_TRANSPARENT)) or "For_shardwise_" in name)


def in_reentrant_checkpoint() -> bool:
    """Whether this is the forward of an autograd function, where no graph is recorded."""
    # Unlike no_grad, that turns off forward-mode differentiation too.
    return not (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or torch.is_inference_mode_enabled()
        or torch._C._is_fwd_grad_enabled()
    )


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
