"""Learning-rate schedulers, whose state has lists in the order of the optimizer's groups."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

# Entries of a scheduler's state_dict that repeat a setting of each group.
_REPEATED = {"base_lrs": "initial_lr", "_last_lr": "lr"}
# Length alone does not tell: a list of milestones may be as long as the list of groups.
_PER_GROUP_ENDINGS = ("lr", "lrs", "momentums", "lambdas")
_IN_SETTINGS = "$settings"


class PortableScheduler:
    """A scheduler whose per-group lists are left to its optimizer, to follow the parameters.

    Another layout may have other groups, so a list by position would give them the wrong rates.
    The optimizer must be loaded first. It saves `lists`, and puts what it loads into them.
    """

    def __init__(self, scheduler: LRScheduler) -> None:
        self._scheduler = scheduler
        self.optimizer = scheduler.optimizer
        self.lists = {
            path + key: [x.tolist() if isinstance(x, torch.Tensor) else x for x in item]
            for path, state in _nested(scheduler.state_dict())
            for key, item in state.items()
            if key.endswith(_PER_GROUP_ENDINGS)
            and isinstance(item, list | tuple)
            and len(item) == len(self.optimizer.param_groups)
        }

    def state_dict(self) -> dict[str, Any]:
        return self._without_lists(self._scheduler.state_dict(), "")

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scheduler.load_state_dict(self._with_lists(state, ""))

    def _rates(self, key: str) -> list[Any]:
        # Adding 0 copies a tensor, which the scheduler would otherwise change in place.
        return [group.get(_REPEATED[key], 0) + 0 for group in self.optimizer.param_groups]

    def _without_lists(self, state: dict[str, Any], path: str) -> dict[str, Any]:
        edits: dict[str, Any] = {key: _IN_SETTINGS for key in state if path + key in self.lists}
        edits |= {key: None for key in _REPEATED if state.get(key) == self._rates(key)}
        if "_schedulers" in state:
            edits["_schedulers"] = [self._without_lists(*inner) for inner in _inner(state, path)]
        return state | edits

    def _with_lists(self, state: dict[str, Any], path: str) -> dict[str, Any]:
        edits = {key: self._rates(key) for key in _REPEATED if key in state and state[key] is None}
        for key, item in state.items():
            if isinstance(item, str) and item == _IN_SETTINGS:
                edits[key] = self.lists[path + key]
        if "_schedulers" in state:
            edits["_schedulers"] = [self._with_lists(*inner) for inner in _inner(state, path)]
        return state | edits


def _inner(state: dict[str, Any], path: str) -> list[tuple[dict[str, Any], str]]:
    return [(inner, f"{path}{n}.") for n, inner in enumerate(state.get("_schedulers", ()))]


def _nested(state: dict[str, Any], path: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    yield path, state
    for inner in _inner(state, path):
        yield from _nested(*inner)
