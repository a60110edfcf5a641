"""What a new run takes over from the one that `--init-from` names."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

from shardwise.train._errors import RunError, blame
from shardwise.train._run.folder import RunFolder
from shardwise.train._run.record import RunRecord
from shardwise.train._settings import READING_SETTINGS, Settings
from shardwise.train._step.learning_rate import LearningRate

_OF_THE_STEP = (
    *("length", "batch_rows", "seed", "dtype"),
    *("optimizer", "betas", "eps", "weight_decay", "clip_norm", "bias_rate"),
)
_OF_THE_TOKENS = ("data", "sources", "objective", *READING_SETTINGS)
# These describe the data, and say nothing of any other.
_OF_THE_DATA = (*_OF_THE_TOKENS, "eval_data", "eval_sources", "dpo_beta", "overflow")


@dataclass(frozen=True)
class Parent:
    """A saved step of the earlier run, in the folder `name`."""

    name: str
    record: RunRecord
    step: int

    @classmethod
    def of(cls, folder: str, step: int | None) -> Self:
        """The run's `step`, by default its last, or `RunError`."""
        with blame(f"--init-from {folder}", RunError):
            if (record := RunFolder(folder).saved_run()) is None:
                raise RunError("it is no run's folder, or the run has saved nothing yet")
            return cls(folder, record, RunFolder(folder).saved_step(step, record, "--init-step"))

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The settings that the new run has unless its command, which has `given`, says others."""
        theirs = self.record.settings
        names = _OF_THE_STEP + _OF_THE_DATA * (not (given.get("data") or given.get("sources")))
        names += ("exact", "micro_rows") if theirs["exact"] else ()
        values = {name: theirs[name] for name in names}
        if "optimizer" in given.get("carry", ()):
            # Warm moments need no warm-up, and suit the learning rate that they were at.
            factor = LearningRate.of(Settings(**theirs), self.record.pace).factor(self.step)
            values |= {"lr": theirs["lr"] * factor, "warmup": 0}
            if not (values["lr"] or "lr" in given):
                raise RunError(f"the learning rate of {self.name} is 0 at that step: give --lr")
        return values

    def check(self, new: RunRecord, given: Collection[str]) -> None:
        """Raise `RunError` unless the run of `new` can go on with all that it takes over."""
        same = all(new.settings[x] == self.record.settings[x] for x in _OF_THE_TOKENS)
        same &= new.tokenizer == self.record.tokenizer
        if (
            same
            and not {*given} & {"data", "sources"}
            and (changes := new.data_changes(self.record))
        ):
            raise RunError(
                f"the paths that {self.name} trained on hold other data now, or from this "
                f"directory: {'; '.join(changes)}. Give --data or --source"
            )
        for part in new.settings["carry"]:
            if differences := new.obstacles(self.record, part):
                raise RunError(
                    f"cannot carry the {part} over from {self.name}: {'; '.join(differences)}. "
                    f"Change that, or leave {part} out of --carry"
                )


def as_model(folder: str) -> str:
    """The `--model` that names this run's folder, and can't be taken for a preset."""
    return folder if os.sep in folder else os.curdir + os.sep + folder
