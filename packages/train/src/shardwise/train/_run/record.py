"""`run.json`: what a run was asked to do."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from shardwise.state import Layout
from shardwise.train._errors import blame
from shardwise.train._settings import CURVE_SETTINGS, Settings, dotted, flag, parameter_dtype
from shardwise.train._spec.batches import Rule

FORMAT = 1
# What stored runs did before a setting existed, for each whose default does something else.
FORMER_SETTINGS: dict[str, Any] = {}
# These decide which rows a step holds, so a checkpoint's place in the data needs them.
_ROW_SETTINGS = ("length", "batch_rows", "seed")
_FIXED_SETTINGS = (
    *("model", "objective", "lora_rank", "lora_alpha", "lora_targets"),
    *("init_from", "init_step", "carry", "freeze", "optimizer"),
    *_ROW_SETTINGS,
)
_BIT_SETTINGS = (*CURVE_SETTINGS, "exact", "layout", "micro_rows", "context")


@dataclass(frozen=True)
class RunRecord:
    """The content of `run.json`: the settings, and the model and data that they came to.

    Attributes:
        stores: The folders with the tokens of "data", "eval_data", "sources/NAME" and
            "eval_sources/NAME". Early releases had none.
        sources: What `corpus` says of `--data`, for each `--source`.
        overflow: The rule by which the rows were planned. Early releases split every record.
        own: The parts of the `TrainSpec` that were not the default.
        pace: How changes of `--steps` have stretched the learning rate's schedule.
        id: What tells this run's checkpoints from another's. Early releases had none.
        rewound: The `--step` that the last command had, and has gone back to.
        first_batch: The batches that earlier runs trained on, under `--carry data`.
        earlier: For `replay`, each stretch of exact steps whose settings a resume then changed:
            its `last` step, its `pace`, its `own`, and those of its `settings` that decide bits.
    """

    settings: dict[str, Any]
    config: dict[str, Any]
    tokenizer: str
    corpus: str
    pretrained: str | None = None
    stores: dict[str, str] = field(default_factory=dict)
    pace: Sequence[Sequence[float]] = field(default_factory=list)
    own: Sequence[str] = field(default_factory=list)
    id: str = ""
    rewound: int | None = None
    sources: dict[str, str] = field(default_factory=dict)
    overflow: Rule | None = None
    first_batch: int = 0
    earlier: Sequence[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def from_json(cls, text: bytes) -> Self:
        """A record of any release, with every setting of this one."""
        fields = json.loads(text)
        if not (isinstance(fields, dict) and "format" in fields):
            raise ValueError("it is another program's; move it, or choose another folder")
        if (version := fields.pop("format")) != FORMAT:
            raise ValueError(f"it has format {version}, and this version reads {FORMAT}")
        fields.pop("predates", None)
        record = cls(**fields)
        tables = (record.settings, record.config, record.stores, record.sources)
        if not all(isinstance(x, dict) for x in tables):
            raise ValueError("its sources, settings, config and stores must be JSON objects")
        return replace(record, settings=Settings(**FORMER_SETTINGS | record.settings).to_dict())

    def to_json(self) -> bytes:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=2).encode() + b"\n"

    def at(self, step: int) -> Self:
        """The record with the settings that an exact `step` ran with."""
        for stretch in (x for x in self.earlier if x["last"] >= step):
            settings = self.settings | stretch["settings"]
            return replace(self, settings=settings, pace=stretch["pace"], own=stretch["own"])
        return self

    def following(self, saved: "RunRecord", done: int) -> Self:
        """This record for the steps after `done`, which remembers what `saved` knows up to it."""
        earlier, before = [x for x in saved.earlier if x["last"] < done], saved.at(done)
        ours, theirs = ({name: x.settings[name] for name in _BIT_SETTINGS} for x in (self, before))
        if theirs["exact"] and (ours != theirs or self.own != before.own):
            stretch = {"last": done, "pace": before.pace, "own": before.own, "settings": theirs}
            earlier.append(stretch)
        return replace(self, earlier=earlier)

    def conflicts(self, saved: "RunRecord") -> list[str]:
        """The differences that forbid resuming `saved` as this run."""
        return self._mixture_changes(saved) + _differences(saved._identity(), self._identity())

    def obstacles(self, parent: "RunRecord", part: str) -> list[str]:
        """The differences that forbid `--carry` of the "optimizer" or the "data" from `parent`."""
        if part == "optimizer":
            if any(x.settings["lora_rank"] for x in (parent, self)):
                return ["a LoRA run's adapters begin and end with that run"]
            if self.settings["objective"] == parent.settings["objective"] == "dpo":
                return ["a new DPO run has a new reference, where more --steps would keep it"]
            return _differences(*(x._flags(("optimizer", "objective")) for x in (parent, self)))
        old, new = (
            x._data() | x._flags(_ROW_SETTINGS) | {"the rule for long chats": x.overflow}
            for x in (parent, self)
        )
        return self._mixture_changes(parent) + _differences(old, new)

    def data_changes(self, parent: "RunRecord") -> list[str]:
        """How the training tokens differ from those of `parent`."""
        return _differences(parent._data(), self._data())

    def adjustments(self, saved: "RunRecord") -> list[str]:
        """The differences that allow it, but change the rest of the curve."""
        old, new = (
            x._flags(CURVE_SETTINGS) | {"the spec's own part": ", ".join(x.own) or "none"}
            for x in (saved, self)
        )
        return _differences(old, new)

    def inexact_changes(self, saved: "RunRecord") -> list[str]:
        """The differences, besides the `adjustments`, that give an exact run other bits."""
        return _differences(saved._rounding(), self._rounding())

    def _rounding(self) -> dict[str, Any]:
        settings = self.settings
        with blame(f"--layout {settings['layout']}", ValueError):
            layout = Layout.parse(settings["layout"])
        return {axis: getattr(layout, axis) for axis in ("tp", "sp", "cp", "etp")} | {
            "--micro-rows": min(settings["micro_rows"] or 1, settings["batch_rows"]),
            "--context": settings["context"],
        }

    def _weights(self) -> dict[str, str]:
        rows = self.settings["sources"]
        return {f"--source {name}": f"at weight {weight:.15g}" for name, weight, _ in rows}

    def _mixture_changes(self, saved: "RunRecord") -> list[str]:
        old, new = saved._weights(), self._weights()
        absent = dict.fromkeys(old | new, "absent")
        return _differences(absent | old, absent | new)

    def _data(self) -> dict[str, str]:
        named = {f"the data of --source {name}": x for name, x in self.sources.items()}
        return named | {"the data": self.corpus}

    def _identity(self) -> dict[str, Any]:
        data = self._data() | {"the tokenizer": self.tokenizer}
        dtype = {"the parameters' dtype": parameter_dtype(self.settings["dtype"])}
        return data | self._flags(_FIXED_SETTINGS) | dotted(self.config) | dtype

    def _flags(self, names: tuple[str, ...]) -> dict[str, Any]:
        return {flag(name): self.settings[name] for name in names}


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [
        f"{name} was {old.get(name)} and is now {new.get(name)}"
        for name in {**old, **new}
        if old.get(name) != new.get(name)
    ]
