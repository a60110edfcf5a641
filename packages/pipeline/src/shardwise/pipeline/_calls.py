"""How a stage is called, and what it must return."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise.state import Stage

Keywords = dict[str, Any]


def keywords_of(micro_batch: object) -> Keywords:
    if isinstance(micro_batch, Mapping):
        return dict(micro_batch)
    if dataclasses.is_dataclass(micro_batch):
        return {f.name: getattr(micro_batch, f.name) for f in dataclasses.fields(micro_batch)}
    raise ValueError(
        "A micro-batch must be a mapping of keywords or a dataclass, not a "
        f"{type(micro_batch).__name__}."
    )


def describe(values: Mapping[Any, object]) -> str:
    """What decides the size of a message: shapes and dtypes."""

    def one(x: object) -> str:
        return f"{list(x.shape)} {x.dtype}" if isinstance(x, Tensor) else type(x).__name__

    return ", ".join(f"{name}: {one(values[name])}" for name in sorted(values))


class Chunk:
    """A module at its place in the pipeline."""

    def __init__(self, module: nn.Module, stage: Stage) -> None:
        self.module, self.stage = module, stage
        uncompiled: Any = getattr(module, "_orig_mod", module)
        rows = inspect.signature(uncompiled.forward).parameters.get("rows")
        self._names_rows = rows is not None and rows.kind is not rows.VAR_KEYWORD

    def __call__(self, carried: Sequence[Tensor], keywords: Keywords, totals: object) -> Any:
        """The tensors to carry on, as a tuple, or else the last stage's output."""
        given = {k: v for k, v in keywords.items() if k != "rows" or self._names_rows}
        if self.stage.is_last and totals is not None:
            given["totals"] = totals
        output = self.module(*carried, **given)
        return output if self.stage.is_last else self._carried(output)

    def _carried(self, output: object) -> tuple[Tensor, ...]:
        values = tuple(output) if isinstance(output, tuple | list) else (output,)
        if not values or any(not isinstance(x, Tensor) or isinstance(x, DTensor) for x in values):
            raise ValueError(
                f"Stage {self.stage.index} of {self.stage.count} must return one or more plain "
                f"tensors to carry, not {[type(x).__name__ for x in values]}."
            )
        return values


def without_autocast(device: torch.device) -> torch.autocast:
    """The context for backward, where autocast would round what forward kept precise."""
    return torch.autocast(device.type, enabled=False)


def loss_of(output: object) -> Tensor:
    loss = output if isinstance(output, Tensor) else getattr(output, "loss", None)
    if not isinstance(loss, Tensor) or loss.ndim:
        found = f"the shape {list(loss.shape)}" if isinstance(loss, Tensor) else "no loss"
        raise ValueError(
            "The last stage must return a scalar loss, or an object with one as .loss, but its "
            f"{type(output).__name__} has {found}."
        )
    return loss
