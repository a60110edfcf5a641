"""The model and the tokenizer of a run, new or resumed."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from shardwise.checkpoint import CheckpointError
from shardwise.data import Tokenizer
from shardwise.train._errors import RunError, blame
from shardwise.train._job.source import Source, configure, find, is_run, require_parts, run_configs
from shardwise.train._lora import frozen_weights
from shardwise.train._run.folder import RunFolder
from shardwise.train._run.record import RunRecord
from shardwise.train._run.resume import Request
from shardwise.train._run.tokenizer import choose_tokenizer
from shardwise.train._settings import Settings
from shardwise.train._spec.model import Choice, Config
from shardwise.train._spec.spec import TrainSpec
from shardwise.train._spec.start import check_shapes
from shardwise.train._step.recipe import Recipe


@dataclass(frozen=True)
class ChosenModel:
    """What a command's flags of the model come to.

    Attributes:
        saved_config: That of the run to resume, with every field of this release, or else empty.
        pretrained: Where `files` came from, if the run has any: a model, a config.json, or another
            run's copy of them.
        weights: Where a new run's come from, unless they are drawn from the seed, or the frozen
            ones of a LoRA run that resumes.
        files: The text of a pretrained model's configs, which an export needs, by file name.
        fine_tunes: Whether the run began from trained weights.
        remark: What to tell the user of a new run's weights, if anything.
    """

    tokenizer: Tokenizer
    config: Config
    saved_config: Config
    pretrained: str | None
    weights: Choice | None
    files: dict[str, str]
    fine_tunes: bool
    remark: str = ""

    def check_vocabulary(self) -> None:
        if (vocab_size := self.config["vocab_size"]) < (needed := self.tokenizer.vocab_size):
            cure = f": if that is the right one, add rows with --set vocab_size={needed}"
            raise RunError(
                f"{vocab_size=} is below the tokenizer's {needed} ids{cure * bool(self.weights)}"
            )

    def check_weights(self, recipe: Recipe) -> None:
        """Raise `RunError` unless those of the run that `--model` names fit this recipe."""
        if self.weights and self.weights.checkpoint:
            check_shapes(self.weights, recipe.full_model("meta"), self.config["vocab_size"])


def choose_model(request: Request, spec: TrainSpec) -> ChosenModel:
    return _resumed(request, spec, request.saved) if request.saved else _new(request, spec)


def _find(request: Request, spec: TrainSpec) -> Source:
    name = request.settings.model
    return find(spec.model, name, chosen="model" in request.given or name != Settings.model)


def _resumed(request: Request, spec: TrainSpec, saved: RunRecord) -> ChosenModel:
    """The run has its own copy of everything, so it needs no hub and no other folder."""
    settings, pretrained = request.settings, saved.pretrained
    if "ignore_fields" in request.asked:
        raise RunError("--ignore-field would have no effect: a run that resumes has its own config")
    tokenizer = choose_tokenizer(request, lambda: _find(request, spec).tokenizer(settings))
    choice = Choice(settings.model, {}, tokenizer.vocab_size, saved=saved.config)
    saved_config = configure(spec.model, choice)
    config = configure(spec.model, replace(choice, overrides=request.asked["overrides"]))
    files = run_configs(RunFolder(settings.out), saved)
    if pretrained and not files:
        files = _files(_find(request, spec), settings, tokenizer)
    preset = not pretrained and settings.model in (Settings.model, *spec.model.presets())
    fine_tunes = not (preset or (pretrained or "").endswith(".json"))
    frozen = None
    if saved.settings["lora_rank"]:
        root = RunFolder(settings.out).manager(saved).root
        with blame(f"cannot resume {settings.out}", CheckpointError):
            frozen = replace(choice, checkpoint=frozen_weights(root, saved.id))
    return ChosenModel(tokenizer, config, saved_config, pretrained, frozen, files, fine_tunes)


def _new(request: Request, spec: TrainSpec) -> ChosenModel:
    settings, source, remarks = request.settings, _find(request, spec), []
    choice = source.choice(spec.model, settings.overrides, settings.ignore_fields, None)
    if source.run:
        require_parts(spec, source.run, ["model"], f"--model {source.name}")
        folder = RunFolder(source.name)
        step = request.parent.step if request.parent else folder.saved_step(None, source.run)
        choice = replace(choice, checkpoint=str(folder.manager(source.run).path(step)))
        optimizer = "its" if "optimizer" in settings.carry else "a new"
        data = " and its place in the data" * ("data" in settings.carry)
        name = settings.init_from or source.name
        remarks.append(f"Starting from step {step} of {name}, with {optimizer} optimizer{data}.")
        if settings.objective == source.run.settings["objective"] == "dpo":
            remarks.append(f"DPO's reference is now that step, and no longer the one of {name}.")
    elif source.bare:
        remarks.append(
            f"Training from scratch: {source.bare} gives no weights, so they are random."
        )
    elif not source.folder and source.name != settings.out and is_run(Path(source.name)):
        remarks.append(f"This is the preset, from scratch: --model ./{source.name} is the run.")
    if source.folder:
        # A wrong config or missing weights say more than a missing tokenizer.
        configure(spec.model, choice)
        source.check_weight_files(spec.model)

    tokenizer = choose_tokenizer(request, lambda: source.tokenizer(settings))
    choice = replace(choice, vocab_size=(needed := tokenizer.vocab_size))
    config, fine_tunes = configure(spec.model, choice), bool(source.folder or source.run)
    # Trained weights that lack more ids than were added are most likely another tokenizer's.
    allowed = len(settings.add_tokens) if fine_tunes else needed
    if "vocab_size" not in choice.overrides and 0 < needed - config["vocab_size"] <= allowed:
        remarks.append(f"The vocabulary grows from {config['vocab_size']:,} to {needed:,}.")
        choice = replace(choice, overrides={**choice.overrides, "vocab_size": needed})
        config = configure(spec.model, choice)
    if rank := settings.lora_rank:
        trained = configure(spec.model, replace(choice, overrides={})) if fine_tunes else config
        if config["vocab_size"] > trained["vocab_size"]:
            raise RunError(
                "--lora-rank freezes the embedding, so new tokens could not learn: add them in a "
                "run without LoRA first"
            )
        kind = "weights" if fine_tunes else "random weights"
        remarks.append(f"The model's {kind} are frozen, under LoRA adapters of rank {rank}.")
    files = _files(source, settings, tokenizer)
    origin = RunFolder(source.name).pretrained if source.run else source.bare or source.name
    pretrained = str(origin) if files or source.folder else None
    weights = choice if fine_tunes else None
    return ChosenModel(
        tokenizer, config, {}, pretrained, weights, files, fine_tunes, " ".join(remarks)
    )


def _files(source: Source, settings: Settings, tokenizer: Tokenizer) -> dict[str, str]:
    files = source.configs(settings.ignore_fields)
    if source.bare:
        fields = json.loads(files["config.json"])
        ends = fields.get("eos_token_id")
        if tokenizer.end_of_document not in (ends if isinstance(ends, list) else [ends]):
            # Its ids are another tokenizer's, and an export must not have them.
            kept = {name: x for name, x in fields.items() if not name.endswith("_token_id")}
            files["config.json"] = json.dumps(kept, indent=2)
    return files
