"""Whether torch can take a graph's weight gradients apart from those of its inputs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn


def deferrable_weights(
    module: nn.Module, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> list[Tensor] | None:
    """The graph's weights, if each joins the inputs' path at exactly one operation, or else None.

    torch resumes backward from those operations. It silently drops the gradient of a weight that
    has none, or is not the module's, and one that has several makes it run through freed parts of
    the graph. A compiled backward is one operation, which would compute all its gradients twice.
    """
    users: dict[Any, list[Any]] = defaultdict(list)
    pending = [x.grad_fn for x in outputs if x.grad_fn is not None]
    roots = set(pending)
    while pending:
        node = pending.pop()
        if node.name() == "CompiledFunctionBackward":
            return None
        for source, _ in node.next_functions:
            if source is not None:
                if source not in users and source not in roots:
                    pending.append(source)
                users[source].append(node)

    def reached(starts: Iterable[Any], stops: set[Any]) -> set[Any]:
        found = set(starts)
        queue = list(found)
        while queue:
            fresh = set(users.get(queue.pop(), ())) - found
            found |= fresh
            queue += fresh - stops
        return found

    leaves = [node for node in users if hasattr(node, "variable")]
    carried = {node for node in leaves if any(node.variable is x for x in inputs)}
    path = reached(carried, set())
    weights = [node for node in leaves if node not in carried]
    if not {weight.variable for weight in weights} <= set(module.parameters()):
        return None
    for weight in weights:
        nodes = reached([weight], path)
        if len(nodes & path) != 1 or (nodes - path) & roots:
            return None
    return [weight.variable for weight in weights]
