"""What a user asks of a run. Each setting's type, bounds, default and flag are declared once."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from decimal import Decimal
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_args, get_origin

from pydantic import Field, TypeAdapter, ValidationError

from shardwise.train._errors import RunError

StrPath = str | os.PathLike[str]
Count = Annotated[int, Field(ge=1, lt=2**63)]
Natural = Annotated[int, Field(ge=0, lt=2**63)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Beta = Annotated[float, Field(ge=0, lt=1)]
_Class = TypeVar("_Class")

PRETRAINED_LR = 2e-5
DPO_LR = 1e-6
LORA_LR_FACTOR = 10  # on either default
# A resume may change these, and with them the rest of the curve.
CURVE_SETTINGS = (
    *("steps", "lr", "dtype", "warmup", "decay", "decay_steps", "min_lr", "skip_steps"),
    *("betas", "eps"),
    *("weight_decay", "clip_norm", "bias_rate", "dpo_beta"),
)
# Three ways to say how long a run is.
DURATION_SETTINGS = ("steps", "epochs", "tokens")
# These say how files become documents.
READING_SETTINGS = (
    *("format", "encoding", "text_field", "fields"),
    *("drop_fields", "on_error", "special_tokens"),
)
# These hold for one command, and a resume does not take them from the run.
FLEETING_SETTINGS = ("stop_after", "step", "time_limit")
# Each entry of these is a row, with these columns.
COLUMNS = {"sources": ("name", "weight", "path"), "eval_sources": ("name", "path")}
# A flag that is repeated for each entry is in the singular.
_FLAGS = {"overrides": "set"} | {
    name: name.removesuffix("s") for name in (*COLUMNS, "fields", "drop_fields", "ignore_fields")
}
_NUMBER = r"(\d+(?:\.\d+)?)"
# Each gives days, hours, minutes and seconds. All but the first are Slurm's.
_DURATIONS = (
    rf"(?:{_NUMBER}d)?(?:{_NUMBER}h)?(?:{_NUMBER}m)?(?:{_NUMBER}s)?",
    r"(\d+)-(\d+)(?::(\d+))?(?::(\d+))?",
    r"()(?:(\d+):)?(\d+):(\d+)",
)


class Flag(NamedTuple):
    """A setting on the command line. A switch has no `metavar`."""

    metavar: str | tuple[str, ...] | None
    help: str


# A default equals the same value given by hand, but is of one of these types. So a setting that was
# left out is known as such, even after `dataclasses.replace` or a pickle.
class _Int(int): ...


class _Float(float): ...


class _Str(str): ...


class _Tuple(tuple[Any, ...]): ...


_DEFAULTS: dict[type, type] = {int: _Int, float: _Float, str: _Str, tuple: _Tuple}
_PLAIN = {marked: plain for plain, marked in _DEFAULTS.items()}


def _marking_defaults(cls: type[_Class]) -> type[_Class]:
    for name in cls.__annotations__:
        if marked := _DEFAULTS.get(type(default := getattr(cls, name, None))):
            setattr(cls, name, marked(default))
    return cls


def _left_out(value: object) -> bool:
    return type(value) in _PLAIN


@dataclass(frozen=True, kw_only=True)
@_marking_defaults
class Settings:
    """The flags of `shardwise train`, as plain data.

    `overrides` is `--set`. `sources` has a `(name, weight, path)` for each `--source`,
    `eval_sources` a `(name, path)` for each `--eval-source`, and `fields` maps ours to theirs.

    A run that resumes keeps its own value of each that is left out or None, but for
    `stop_after`, `step` and `time_limit`.
    """

    out: Annotated[StrPath, Flag("DIR", "the run's folder; one with a checkpoint resumes")]
    spec: Annotated[
        str | None,
        Flag("FILE.py:NAME", "a TrainSpec with your own model, optimizer, objective or batches"),
    ] = None
    data: Annotated[
        Sequence[StrPath],
        Flag("PATH", "files, folders, globs, URLs or token stores (default: Python's help topics)"),
    ] = ()
    sources: Annotated[
        Sequence[Sequence[StrPath | float]],
        Flag(("NAME", "WEIGHT", "PATH"), "data with its share of the tokens; may be repeated"),
    ] = ()
    format: Annotated[str | None, Flag("NAME", "of the files (default: from their names)")] = None
    text_field: Annotated[str | None, Flag("NAME", "the column of plain text")] = None
    fields: Annotated[
        Mapping[str, str],
        Flag("OURS=THEIRS", "read a column as a field, such as prompt=question; may be repeated"),
    ] = field(default_factory=dict)
    drop_fields: Annotated[
        Sequence[str], Flag("NAME", "fields of a record that may go untrained")
    ] = ()
    on_error: Annotated[Literal["stop", "skip"], Flag("HOW", "what a bad record does")] = "stop"
    workers: Annotated[Count, Flag("N", "processes that tokenize")] = 1
    overflow: Annotated[
        Literal["stop", "drop", "truncate"],
        Flag("HOW", "what happens to a chat or completion longer than --length"),
    ] = "stop"
    encoding: Annotated[
        str | None, Flag("NAME", "of files without a byte-order mark (default: UTF-8)")
    ] = None
    tokenizer: Annotated[
        StrPath | None,
        Flag("NAME", "bytes, a hub id or a folder (default: the model's, a store's, or bytes)"),
    ] = None
    chat_template: Annotated[
        StrPath | None,
        Flag("FILE|MODEL", "a Jinja file, or a model whose template to take"),
    ] = None
    add_tokens: Annotated[
        Sequence[str], Flag("TOKEN", "new tokens, for which the embedding and the head grow")
    ] = ()
    special_tokens: Annotated[
        Literal["text", "parse"] | None,
        Flag("HOW", "how to read a special token's characters in plain text"),
    ] = None
    model: Annotated[
        str,
        Flag(
            "NAME",
            "a preset such as tiny-moe, a pretrained model's hub id or folder, a run's folder, "
            "or a config.json to train from scratch",
        ),
    ] = "tiny"
    init_from: Annotated[
        StrPath | None, Flag("RUN", "begin a new phase: that run's weights, data and batch")
    ] = None
    init_step: Annotated[
        Count | None, Flag("N", "the checkpoint of --init-from (default: its last)")
    ] = None
    carry: Annotated[
        Sequence[Literal["optimizer", "data"]],
        Flag("PART", "also go on with that run's optimizer state, or its place in the data"),
    ] = ()
    freeze: Annotated[
        Sequence[str], Flag("PATTERN", "parameters or modules to leave as they are")
    ] = ()
    ignore_fields: Annotated[
        Sequence[str], Flag("NAME", "fields of a pretrained model's config to do without")
    ] = ()
    overrides: Annotated[
        Mapping[str, Any],
        Flag("FIELD=VALUE", "change a field of the model, such as num_layers=2; may be repeated"),
    ] = field(default_factory=dict)
    lora_rank: Annotated[
        Count | None, Flag("N", "freeze the model, and train LoRA adapters of this rank")
    ] = None
    lora_alpha: Annotated[
        Positive | None, Flag("X", "an adapter's output is scaled by X / rank (default: the rank)")
    ] = None
    lora_targets: Annotated[
        Sequence[str], Flag("PATTERN", "the modules to adapt (default: all linears and experts)")
    ] = ()
    objective: Annotated[
        Literal["lm", "dpo"], Flag("NAME", "learn the next token, or preferences from pairs")
    ] = "lm"
    dpo_beta: Annotated[Positive, Flag("X", "how closely DPO keeps to the first model")] = 0.1
    layout: Annotated[str, Flag("SPEC", "the parallelism, such as dp=2,tp=2,sp,ep=4")] = "dp=1"
    steps: Annotated[Count, Flag("N", "optimizer steps in the whole schedule")] = 200
    epochs: Annotated[Positive | None, Flag("N", "passes over the data, in place of --steps")] = (
        None
    )
    tokens: Annotated[
        Count | None, Flag("N", "tokens to train on, such as 10B or 1e10, in place of --steps")
    ] = None
    stop_after: Annotated[
        Count | None, Flag("N", "save and stop at this step, leaving the schedule as it is")
    ] = None
    save_every: Annotated[
        Count | None, Flag("N", "steps between checkpoints (default: one every five minutes)")
    ] = None
    batch_rows: Annotated[Count, Flag("N", "rows in a step, over all ranks")] = 8
    micro_rows: Annotated[
        Count | None,
        Flag("N", "rows in a micro-batch (default: a rank's; fewer under pp; 1 if exact)"),
    ] = None
    length: Annotated[int, Field(ge=2, lt=2**63), Flag("N", "tokens in a row")] = 256
    lr: Annotated[
        Amount,
        Flag(
            "X",
            f"peak learning rate; {PRETRAINED_LR:g} for trained weights, {DPO_LR:g} for DPO, "
            f"and {LORA_LR_FACTOR} times those with LoRA",
        ),
    ] = 3e-3
    seed: Annotated[Natural, Flag("N", "fixes the weights, data order and dropout")] = 0
    dtype: Annotated[Literal["float32", "bfloat16", "float64"], Flag("NAME", "the arithmetic")] = (
        "float32"
    )
    schedule: Annotated[
        Literal["gpipe", "1f1b", "interleaved", "zero-bubble", "zbv", "dualpipev"],
        Flag("NAME", "the pipeline's schedule, under pp"),
    ] = "1f1b"
    context: Annotated[
        Literal["gather", "ulysses", "ring"], Flag("NAME", "how attention spans the cp ranks")
    ] = "gather"
    recompute: Annotated[
        Literal["block", "attention"] | None,
        Flag("PART", "what to run again in backward, to save memory"),
    ] = None
    compile: Annotated[
        bool | None, Flag(None, "use torch.compile (default: on a GPU, unless --exact)")
    ] = None
    exact: Annotated[
        bool | None, Flag(None, "the same bits under any dp, fsdp, ep, pp, schedule and resume")
    ] = None
    keep: Annotated[Count, Flag("N", "checkpoints to keep")] = 2
    keep_every: Annotated[
        Count | None, Flag("N", "also keep the checkpoint of every Nth step, for good")
    ] = None
    checkpoints: Annotated[
        StrPath | None,
        Flag("URL", "where checkpoints go, such as s3://bucket/run (default: in --out)"),
    ] = None
    step: Annotated[Count | None, Flag("N", "the checkpoint to use (default: the last saved)")] = (
        None
    )
    time_limit: Annotated[
        str | None, Flag("DURATION", "save and stop within this time, such as 3h50m or 3:50:00")
    ] = None
    timeout: Annotated[Positive, Flag("SECONDS", "how long a rank waits for the others")] = 600.0
    warmup: Annotated[
        Natural | None, Flag("N", "steps of learning rate warm-up (default: a tenth of them)")
    ] = None
    decay: Annotated[
        Literal["cosine", "linear", "wsd", "constant"], Flag("NAME", "how the learning rate falls")
    ] = "cosine"
    decay_steps: Annotated[
        Count | None, Flag("N", "under wsd, the last steps, over which it falls (default: a fifth)")
    ] = None
    min_lr: Annotated[
        Amount | None, Flag("X", "the learning rate at the last step (default: a tenth of --lr)")
    ] = None
    optimizer: Annotated[Literal["adamw", "muon"], Flag("NAME", "what updates matrices")] = "adamw"
    betas: Annotated[Sequence[Beta], Flag(("B1", "B2"), "AdamW's")] = (0.9, 0.95)
    eps: Annotated[Positive, Flag("X", "AdamW's")] = 1e-8
    skip_steps: Annotated[
        Sequence[int | str], Flag("N|N-M", "steps whose batches change no weight")
    ] = ()
    weight_decay: Annotated[Amount, Flag("X", "the weight decay of matrices")] = 0.1
    clip_norm: Annotated[Amount, Flag("X", "the largest gradient norm; 0 for any")] = 1.0
    bias_rate: Annotated[Amount, Flag("X", "how far a step moves a router's bias")] = 1e-3
    eval_data: Annotated[Sequence[StrPath], Flag("PATH", "held-out data")] = ()
    eval_sources: Annotated[
        Sequence[Sequence[StrPath]],
        Flag(("NAME", "PATH"), "held-out data with a loss of its own; may be repeated"),
    ] = ()
    eval_every: Annotated[
        Count | None, Flag("N", "steps between evaluations; the last step is always evaluated")
    ] = None
    tensorboard: Annotated[bool | None, Flag(None, "also log to TensorBoard")] = None
    wandb: Annotated[str | None, Flag("PROJECT", "also log to Weights & Biases")] = None
    device: Annotated[
        Literal["auto", "cpu", "cuda"], Flag("NAME", "auto takes GPUs if each local rank has one")
    ] = "auto"
    keep_gathered: Annotated[
        bool | None,
        Flag(None, "under fsdp or cp, gather weights once a step (default: if memory allows)"),
    ] = None
    peak_tflops: Annotated[
        Positive | None, Flag("X", "a device's peak in --dtype, for MFU (default: a known GPU's)")
    ] = None
    profile: Annotated[Count | None, Flag("STEP", "write a profiler trace of this step")] = None
    reset: Annotated[
        Sequence[str], Flag("NAME", "settings that a resumed run returns to their defaults")
    ] = ()

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not _left_out(value):
                check_setting(name, value)
        # What is left out may yet come from a run, so it contradicts nothing.
        if not (_left_out(self.steps) or self.epochs or self.tokens):
            self.check_within_steps()
        held_out = (self.eval_data, self.eval_sources)
        if self.eval_every and not any(held_out) and not _left_out(self.eval_data):
            raise RunError("--eval-every needs --eval-data or --eval-source")
        if self.data and self.sources:
            raise RunError("--data and --source exclude each other: make each part a --source")
        for name in self.reset:
            if name not in vars(self) or name in ("overrides", "reset"):
                raise RunError(f"--reset {name}: no such setting can be reset")
            if name in self.given():
                raise RunError(f"{flag(name)} is both given and reset")

    def check_within_steps(self) -> None:
        """Raise `RunError` if a setting names a step beyond the last."""
        for name in ("stop_after", "warmup", "decay_steps", "profile"):
            if (value := getattr(self, name) or 0) > self.steps:
                raise RunError(f"{flag(name)} {value} is beyond --steps {self.steps}")

    @property
    def freezes(self) -> bool:
        """Whether some of the model's weights are left as they are."""
        return bool(self.lora_rank or self.freeze)

    def skips(self, step: int) -> bool:
        """Whether `skip_steps` names `step`."""
        return any(step in step_range(each) for each in self.skip_steps)

    @property
    def last_step(self) -> int:
        """The step at which this invocation ends."""
        return self.stop_after or self.steps

    def to_dict(self) -> dict[str, Any]:
        """The settings as JSON values, which the constructor takes back."""
        values = {name: _as_json(name, value) for name, value in asdict(self).items()}
        if _left_out(self.steps) and (self.epochs or self.tokens):
            del values["steps"]
        return values

    def given(self) -> dict[str, Any]:
        """The part of `to_dict` that was not left out."""
        return {
            name: value
            for name, value in self.to_dict().items()
            if value not in (None, {}) and not _left_out(getattr(self, name))
        }


HINTS: dict[str, Any] = {each.name: each.type for each in fields(Settings)}
LISTS = [name for name, hint in HINTS.items() if get_origin(get_args(hint)[0]) is Sequence]


@cache
def _validator(name: str) -> TypeAdapter[Any]:
    return TypeAdapter(HINTS[name])


def check_setting(name: str, value: object) -> None:
    """Raise `RunError` unless the setting `name` may have this value."""
    if (name, value) == ("dtype", "float16"):
        raise RunError("--dtype float16 underflows without loss scaling; use bfloat16")
    try:
        _validator(name).validate_python(value, strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        rule = "be a list" if name in LISTS and not first["loc"] else first["msg"]
        rule = rule.removeprefix("Input should ")
        raise RunError(f"{flag(name)} must {rule}, not {first['input']!r}") from None
    if name in COLUMNS and isinstance(value, Sequence):
        _check_rows(name, value)
    if name == "betas" and isinstance(value, Sequence) and len(value) != 2:
        raise RunError(f"--betas takes two numbers, not {value!r}")
    for each in value if name == "skip_steps" and isinstance(value, Sequence) else ():
        step_range(each)
    if name == "time_limit" and isinstance(value, str):
        seconds(value)
    if name == "checkpoints" and isinstance(value, str | os.PathLike):
        _check_place(os.fspath(value))


def _check_rows(name: str, rows: Sequence[Any]) -> None:
    weights: dict[str, Any] = {}
    for row in rows:
        named = len(row) == len(COLUMNS[name]) and isinstance(row[0], str) and row[0]
        if not (named and isinstance(row[-1], str | os.PathLike)):
            raise RunError(f"{flag(name)} takes {' '.join(COLUMNS[name]).upper()}, not {row!r}")
        for weight in row[1:-1]:
            if not (isinstance(weight, int | float) and 0 < weight < math.inf):
                raise RunError(f"--source {row[0]}: the weight must be above 0, not {weight!r}")
            if weights.setdefault(row[0], weight) != weight:
                raise RunError(
                    f"--source {row[0]} has the weights {weights[row[0]]:g} and {weight:g}: "
                    "repeat the weight to add a path, or choose another name"
                )


def token_count(text: str) -> int:
    """The number in a `--tokens` such as 10B or 1e10, or `RunError`."""
    found = re.fullmatch(rf"{_NUMBER}(?:(e\+?\d\d?)|([kmbgt]))?", text.lower().replace("_", ""))
    if found:
        power = {"k": "e3", "m": "e6", "b": "e9", "g": "e9", "t": "e12"}.get(found[3], found[2])
        if (count := Decimal(found[1] + (power or ""))) == int(count):
            return int(count)
    raise RunError(f"--tokens must be a whole number, such as 500M, 10B or 1e10, not {text!r}")


def step_range(steps: int | str) -> range:
    """The steps of an entry of `--skip-steps`, or `RunError`."""
    found = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", str(steps))
    if not (found and 0 < int(found[1]) <= int(found[2] or found[1])):
        raise RunError(f"--skip-steps takes steps and ranges, as in 120 340-345, not {steps!r}")
    return range(int(found[1]), int(found[2] or found[1]) + 1)


def seconds(duration: str) -> float:
    """The length of a `--time-limit`, or `RunError`."""
    for found in filter(None, (re.fullmatch(form, duration) for form in _DURATIONS)):
        parts = zip(found.groups(), (86400, 3600, 60, 1), strict=True)
        if total := sum(float(count or 0) * unit for count, unit in parts):
            return total
    raise RunError(
        "--time-limit must be above 0 and show its units, as in 90m, 3h50m, 3:50:00 or "
        f"1-00:00:00, not {duration!r}"
    )


def is_url(place: StrPath) -> bool:
    """Whether `place` is a URL to `checkpoint`, or was one before `Path` took a slash from it."""
    return re.match(r"[a-zA-Z][\w+.:-]*:/", os.fspath(place)) is not None


def _check_place(place: str) -> None:
    # The messages leave the URL out, and so do logs and run.json.
    if is_url(place) and re.search(r":/+[^/@]*:[^@]*@|\?", place):
        raise RunError(
            "--checkpoints must have no password or query, since the run stores and prints its "
            "URL: give credentials in the environment or in fsspec's configuration"
        )
    if not place or (is_url(place) and "://" not in place):
        raise RunError(f"--checkpoints must be a folder, or a URL as a string, not {place!r}")


def _as_json(name: str, value: Any) -> Any:
    if name in COLUMNS:
        return [[_as_json("", item) for item in row] for row in value]
    if name in LISTS:
        return [str(item) if name == "skip_steps" else _as_json("", item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return _PLAIN[type(value)](value) if _left_out(value) else value


def parameter_dtype(dtype: str) -> str:
    """The name of the parameters' dtype under `--dtype`: bfloat16 is autocast over float32."""
    return "float32" if dtype == "bfloat16" else dtype


def flag(name: str) -> str:
    """The command's flag for a field of `Settings`."""
    return "--" + _FLAGS.get(name, name).replace("_", "-")


def dotted(fields: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested fields under the names that `--set` takes, such as `moe.noise`."""
    flat: dict[str, Any] = {}
    for name, value in fields.items():
        nested = isinstance(value, Mapping)
        flat |= dotted(value, f"{prefix}{name}.") if nested else {f"{prefix}{name}": value}
    return flat
