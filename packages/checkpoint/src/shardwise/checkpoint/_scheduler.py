"""Learning-rate schedulers, whose state lists rates in the order of the optimizer's groups."""

from typing import Any

from torch.optim.lr_scheduler import LRScheduler

# Entries of a scheduler's state_dict that repeat a setting of each group.
_REPEATED = {"base_lrs": "initial_lr", "_last_lr": "lr"}


class PortableScheduler:
    """A scheduler whose rates are left to its optimizer, where they follow the parameters.

    Another layout may have other groups, so a list by position would give them the wrong rates.
    The optimizer must be loaded first.
    """

    def __init__(self, scheduler: LRScheduler) -> None:
        self._scheduler = scheduler

    def state_dict(self) -> dict[str, Any]:
        return self._without_rates(self._scheduler.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scheduler.load_state_dict(self._with_rates(state))

    def _rates(self, key: str) -> list[Any]:
        # Adding 0 copies a tensor, which the scheduler would otherwise change in place.
        return [
            group.get(_REPEATED[key], 0) + 0 for group in self._scheduler.optimizer.param_groups
        ]

    def _without_rates(self, state: dict[str, Any]) -> dict[str, Any]:
        edits: dict[str, Any] = {
            key: None for key in _REPEATED if state.get(key) == self._rates(key)
        }
        if "_schedulers" in state:
            edits["_schedulers"] = [self._without_rates(inner) for inner in state["_schedulers"]]
        return state | edits

    def _with_rates(self, state: dict[str, Any]) -> dict[str, Any]:
        edits = {key: self._rates(key) for key in _REPEATED if key in state and state[key] is None}
        if "_schedulers" in state:
            edits["_schedulers"] = [self._with_rates(inner) for inner in state["_schedulers"]]
        return state | edits
