"""What backward passes leave on a parameter for `sync_gradients`, which sees no loss."""

from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.utils.hooks import unserializable_hook

from shardwise.state._internals.autograd import walk

_ATTRIBUTE = "_shardwise_notes"
_MAX_LOSSES = 2**14  # in a program that never calls sync_gradients, they would pile up


@dataclass(eq=False)
class Notes:
    """A parameter and its casts share one.

    Attributes:
        used: whether a gradient has arrived in this step.
        losses: the declared losses of this step to which this parameter was the nearest.
        partial: whether the gradient is a part of a sum, by axis, once a step has shown it.
        traced: whether backward passes still leave the evidence for that, which is:
        graphs: each pass's graph, and this parameter's place in it;
        sample: a little of the gradient, before FSDP2 has summed it.
        account: where the gradient is summed, after `make_exact`.
    """

    used: bool = False
    losses: deque[Any] = field(default_factory=lambda: deque(maxlen=_MAX_LOSSES))
    partial: dict[str, bool] | None = None
    traced: bool = True
    graphs: list[tuple[Any, int]] = field(default_factory=list)
    sample: Tensor | None = None
    account: Any = None
    hooks: set[tuple[int, str]] = field(default_factory=set)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled parameter must load without us, and with `weights_only`."""
        return OrderedDict, ()


def notes(parameter: Tensor) -> Notes:
    found = vars(parameter).get(_ATTRIBUTE)
    if not isinstance(found, Notes):
        found = vars(parameter)[_ATTRIBUTE] = Notes()
    return found


def share_notes(parameter: Tensor, stand_in: Tensor) -> None:
    vars(stand_in)[_ATTRIBUTE] = notes(parameter)


def hook_once(leaf: Tensor, name: str, hook: Callable[[Tensor], None]) -> None:
    """Call `hook` on each gradient of `leaf`, unless it has a hook of that `name` already."""
    if leaf.requires_grad and (id(leaf), name) not in notes(leaf).hooks:
        notes(leaf).hooks.add((id(leaf), name))
        leaf.register_hook(unserializable_hook(hook))


def parameter_of(node: Node) -> nn.Parameter | None:
    variable = getattr(node, "variable", None)
    return variable if isinstance(variable, nn.Parameter) else None


def nearest_notes(node: Node) -> Notes | None:
    """Those of the first parameter that backward reaches from `node`."""
    return next((notes(x) for x in map(parameter_of, walk([node])) if x is not None), None)
