"""What a user asks of a run."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from shardwise.train._errors import RunError

StrPath = str | os.PathLike[str]

DTYPES = ("float32", "bfloat16", "float64")
_MINIMUM = {
    "steps": 1,
    "stop_after": 1,
    "save_every": 1,
    "batch_rows": 1,
    "micro_rows": 1,
    "length": 2,
    "seed": 0,
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The flags of `shardwise train`, as plain data.

    Attributes:
        out: The run's folder. If it holds a checkpoint, the run resumes.
        data: Text, JSON and Parquet files. With none, the help topics that ship with Python.
        tokenizer: "bytes", a Hugging Face id, or the folder of a saved tokenizer.
        model: A `GPTConfig` preset.
        overrides: `GPTConfig` fields to change, as `--set` does.
        layout: How to split the job, such as "dp=2,ep=2".
        steps: Optimizer steps in the whole schedule.
        stop_after: Save and stop at this step, leaving the schedule as it is.
        save_every: Steps between checkpoints. The last step is always saved.
        batch_rows: Rows in a step, over all ranks.
        micro_rows: Rows in one forward pass of one rank. By default, all of that rank's.
        length: Tokens in a row.
        lr: The peak learning rate.
        seed: Fixes the initial weights and the order of the data.
        dtype: "float32", "float64", or "bfloat16" for autocast over float32 parameters.
    """

    out: StrPath
    data: Sequence[StrPath] = ()
    tokenizer: StrPath = "bytes"
    model: str = "tiny"
    overrides: Mapping[str, Any] = field(default_factory=dict)
    layout: str = "dp=1"
    steps: int = 200
    stop_after: int | None = None
    save_every: int | None = None
    batch_rows: int = 8
    micro_rows: int | None = None
    length: int = 256
    lr: float = 3e-3
    seed: int = 0
    dtype: str = "float32"

    def __post_init__(self) -> None:
        if isinstance(self.data, str | os.PathLike):
            raise RunError(f"data is a list of files: write data=[{os.fspath(self.data)!r}]")
        for name, minimum in _MINIMUM.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and minimum <= value < 2**63):
                raise RunError(
                    f"{flag(name)} must be a whole number from {minimum} to 2**63-1, not {value!r}"
                )
        if self.stop_after is not None and self.stop_after > self.steps:
            raise RunError(f"--stop-after {self.stop_after} is beyond --steps {self.steps}")
        if not 0 <= self.lr < math.inf:
            raise RunError(f"--lr must be finite and at least 0, not {self.lr}")
        if self.dtype == "float16":
            raise RunError("--dtype float16 underflows without loss scaling; use bfloat16")
        if self.dtype not in DTYPES:
            raise RunError(f"--dtype {self.dtype} is not one of {', '.join(DTYPES)}")

    @property
    def last_step(self) -> int:
        """The step at which this invocation ends."""
        return self.stop_after or self.steps

    def to_dict(self) -> dict[str, Any]:
        """The settings as JSON values, which the constructor takes back."""
        return asdict(self) | {
            "out": os.fspath(self.out),
            "tokenizer": os.fspath(self.tokenizer),
            "data": [os.fspath(path) for path in self.data],
        }


def parameter_dtype(dtype: str) -> str:
    """The name of the parameters' dtype under `--dtype`: bfloat16 is autocast over float32."""
    return "float32" if dtype == "bfloat16" else dtype


def flag(name: str) -> str:
    """The command's flag for a field of `Settings`."""
    return "--" + name.replace("_", "-")
