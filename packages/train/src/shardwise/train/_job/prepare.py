"""From settings to a job that can run: every check that needs no ranks."""

import uuid
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shardwise.checkpoint import CheckpointError
from shardwise.data import ByteTokenizer, DataError
from shardwise.state import Layout
from shardwise.train._errors import RunError, blame, require
from shardwise.train._job import source
from shardwise.train._job.data.duration import count_steps, duration
from shardwise.train._job.data.inputs import Inputs, check_reading
from shardwise.train._job.data.overflow import check_lengths, held_out_rule, training_rule
from shardwise.train._job.deadline import last_moment
from shardwise.train._job.device import Device, choose_device, local_ranks
from shardwise.train._job.effects import check_flags, check_optimizer, check_steps, check_steps_left
from shardwise.train._job.fit import check_fit
from shardwise.train._job.model import choose_model
from shardwise.train._run.claim import Claim
from shardwise.train._run.folder import RunFolder
from shardwise.train._run.lock import publish, staging
from shardwise.train._run.record import RunRecord
from shardwise.train._run.resume import Request
from shardwise.train._run.tokens import Tokens, drop_spares
from shardwise.train._settings import DPO_LR, LORA_LR_FACTOR, PRETRAINED_LR, Settings
from shardwise.train._spec.batches import Rule
from shardwise.train._spec.spec import TrainSpec, load_spec
from shardwise.train._step.learning_rate import LearningRate
from shardwise.train._step.recipe import Recipe, parse_layout


@dataclass(frozen=True)
class Job:
    """A recipe with its data and folder.

    Attributes:
        held_out_rule: What `record.overflow` is to the training data.
        losses: Lines that say what those rules do to the data.
        saved: The record of the run to resume, if any.
        remark: A sentence on where the weights come from, or nothing.
        asked: The settings that are new to the run.
        rewind: The step to go back to, in place of the last that is intact.
        deadline: The time, since the epoch, by which the run must have saved and stopped.
    """

    recipe: Recipe
    device: Device
    training: list[Tokens]
    held_out: list[Tokens]
    held_out_rule: Rule | None
    losses: list[str]
    remark: str
    folder: RunFolder
    record: RunRecord
    saved: RunRecord | None
    pretrained_files: dict[str, str]
    asked: frozenset[str]
    rewind: int | None
    deadline: float | None

    def after(self, done: int) -> "Job":
        """The job that goes on from step `done`. Only a load tells which step that is."""
        settings = self.recipe.settings
        if self.saved is None:
            return self
        check_steps_left(settings, self.asked, done)
        before = LearningRate.of(Settings(**self.saved.settings), self.saved.pace)
        pace = LearningRate.of(settings, ()).after(before, done).pace
        record = replace(self.record, pace=pace).following(self.saved, done)
        return replace(self, recipe=replace(self.recipe, pace=pace), record=record)


@blame(None, DataError, CheckpointError)
def prepare(command: Settings, spec: TrainSpec | None, running_ranks: int | None) -> Job:
    """Resolve `command`, or raise `RunError`. `running_ranks` counts any that already started."""
    request, folder = Request.of(command), RunFolder(command.out)
    settings, saved = request.settings, request.saved
    if settings.tensorboard:
        require("tensorboard", "tensorboard", "--tensorboard")
    if settings.wandb:
        require("wandb", "wandb", "--wandb")
    layout = parse_layout(settings.layout, running_ranks)
    if settings.exact and (axis := Layout.parse(settings.layout).open_axis) in ("tp", "cp", "etp"):
        raise RunError(f"the bits of an exact run depend on {axis}: give it a size, and not -1")
    device = choose_device(settings.device, local_ranks() if running_ranks else layout.world_size)
    rewind = folder.saved_step(settings.step, saved) if request.rewinds() else None
    spec, reference = choose_spec(request, spec)
    settings = replace(settings, spec=reference)

    model = choose_model(request, spec)
    tokenizer, config = model.tokenizer, model.config
    saved = saved and replace(saved, config=model.saved_config)
    if "lr" in request.defaults and (model.fine_tunes or settings.objective == "dpo"):
        lr = DPO_LR if settings.objective == "dpo" else PRETRAINED_LR
        settings = replace(settings, lr=lr * (LORA_LR_FACTOR if settings.lora_rank else 1))

    # Tokenizing is slow, so all else is compared first, as if the data had not changed.
    record = RunRecord(
        settings.to_dict() | {"step": None, "time_limit": None},
        config,
        tokenizer.name,
        saved.corpus if saved else "",
        model.pretrained,
        own=spec.own_parts(),
        id=(saved.id if saved else "") or uuid.uuid4().hex,  # Only rank 0's is ever written.
        rewound=settings.step,
        sources=saved.sources if saved else {},
        first_batch=request.first_batch(),
    )
    _check_resume(record, saved, request)
    model.check_vocabulary()
    by_default = device.type == "cuda" and not settings.exact
    compiled = by_default if settings.compile is None else settings.compile
    resolved = replace(settings, layout=str(layout), compile=compiled)
    check_fit(resolved, spec, config, device, local_ranks() if running_ranks else layout.world_size)
    recipe = Recipe.of(resolved, spec, config)
    model.check_weights(recipe)
    check_flags(recipe, request.asked)
    check_reading(settings, request.asked)
    if not request.counts_steps():
        _check_steps(settings, request, rewind)
    check_optimizer(settings, request.asked, own="optimizer" in record.own)
    folder.check_names(record, saved)
    if settings.checkpoints:
        Claim(folder, record).check()

    with staging(folder.path) as draft:
        inputs = Inputs(settings, tokenizer, config["vocab_size"], draft, request)
        training = inputs.training()
        _check_resume(record := _with_data(record, training), saved, request)
        rule, held_rule = training_rule(request, spec, training), held_out_rule(request, spec)
        if request.parent:
            request.parent.check(replace(record, overflow=rule), request.given)
        losses = check_lengths(training, settings.length, rule, spec)
        if request.counts_steps():
            steps = count_steps(settings, spec, training, rule)
            with blame(f"{duration(settings)} comes to {steps:,} steps", RunError):
                recipe, record = _with_steps(recipe, record, request, steps)
                _check_steps(recipe.settings, request, rewind)
                _check_resume(record, saved, request)
        held_out = inputs.held_out()
        losses += check_lengths(held_out, settings.length, held_rule, spec)
        if tokenizer.name != ByteTokenizer.name and not (folder.path / tokenizer.name).exists():
            with blame(f"cannot save the tokenizer in {folder.path}", OSError):
                tokenizer.save(draft / tokenizer.name)
        publish(draft, folder.path)
        training, held_out = (
            [tokens.moved(folder.path, inputs.vocab_size) for tokens in parts]
            for parts in (training, held_out)
        )
        drop_spares(folder.path, training + held_out)
    stores = {tokens.key: tokens.home.name for tokens in training + held_out}
    record = replace(record, stores=stores, overflow=rule)
    return Job(
        recipe=replace(recipe, pretrained=model.weights, first_batch=record.first_batch),
        device=device,
        training=training,
        held_out=held_out,
        held_out_rule=held_rule,
        losses=losses,
        remark=model.remark,
        folder=folder,
        record=record,
        saved=saved,
        pretrained_files=model.files,
        asked=frozenset(request.asked),
        rewind=rewind,
        deadline=last_moment(settings.time_limit) if settings.time_limit else None,
    )


def _with_data(record: RunRecord, training: list[Tokens]) -> RunRecord:
    sources = {tokens.name: tokens.content for tokens in training if tokens.name}
    return replace(record, corpus="a mixture" if sources else training[0].content, sources=sources)


def _with_steps(
    recipe: Recipe, record: RunRecord, request: Request, steps: int
) -> tuple[Recipe, RunRecord]:
    changes: dict[str, Any] = {"steps": steps}
    if "profile" not in request.given and (recipe.settings.profile or 0) > steps:
        changes["profile"] = None
    settings = replace(recipe.settings, **changes)
    return replace(recipe, settings=settings), replace(record, settings=record.settings | changes)


def _check_steps(settings: Settings, request: Request, rewind: int | None) -> None:
    check_steps(settings, request.asked)
    if saved := request.saved:
        steps = [rewind] if rewind else RunFolder(settings.out).manager(saved).steps()
        if len(steps) == 1:  # If the load has a choice of steps, this must wait for it.
            check_steps_left(settings, request.asked, *steps)


def _check_resume(record: RunRecord, saved: RunRecord | None, request: Request) -> None:
    if saved is None:
        return
    conflicts, settings = record.conflicts(saved), request.settings
    # Without its folder, only the same settings tell the run from a new one with a mistaken URL.
    unknown = request.lost and not RunFolder(settings.out).belongs_to(saved)
    if unknown and (conflicts := conflicts + record.adjustments(saved)):
        raise RunError(
            f"--checkpoints {settings.checkpoints} has the steps of a run in which "
            f"{'; '.join(conflicts)}. Resume that run as it was, or choose another --checkpoints"
        )
    if conflicts:
        raise RunError(
            f"cannot resume {Path(settings.out)}: {'; '.join(conflicts)}. "
            "Leave out a setting to keep the run's own, or choose another --out"
        )
    if settings.exact and saved.settings["exact"] and (changes := record.inexact_changes(saved)):
        raise RunError(
            f"cannot resume {Path(settings.out)} with the same bits: {'; '.join(changes)}. "
            "Keep those as they were, or give --no-exact"
        )


def choose_spec(request: Request, passed: TrainSpec | None) -> tuple[TrainSpec, str | None]:
    """The spec that was passed or named, or else the run's, and its name from any directory."""
    reference, named = request.settings.spec, "spec" in request.given
    if passed and reference and named:
        raise RunError("there are two specs: pass one, or name one in the settings")
    spec, absolute = passed or TrainSpec(), None
    if reference and not passed:
        file, _, name = reference.rpartition(":")
        path, out = Path(file).resolve(), Path(request.settings.out).resolve()
        # A stored spec that could have come with the run's folder is not run.
        if not named and (path != Path(file) or path.is_relative_to(out)):
            raise RunError(
                f"this run's code lies in its folder: to run it, pass --spec {reference}"
            )
        # Nor is one that whoever can write to the checkpoints could have chosen.
        place = request.settings.checkpoints
        if not named and (request.lost or (place and path.is_relative_to(place))):
            raise RunError(
                f"this run's code comes with its checkpoints: to run it, pass --spec {reference}"
            )
        spec, absolute = load_spec(reference), f"{path}:{name}"
    if request.run and (reference or not named):  # `--reset spec` asks for the default.
        source.require_parts(spec, request.run)
    return spec.for_objective(request.settings), absolute
