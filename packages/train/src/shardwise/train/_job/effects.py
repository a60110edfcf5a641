"""Refusing settings that can have no effect, or only a ruinous one. A run's own are left alone."""

from collections.abc import Collection, Iterable

from shardwise.state import Layout
from shardwise.train._errors import RunError
from shardwise.train._job.data.overflow import rule_of
from shardwise.train._settings import CURVE_SETTINGS, DURATION_SETTINGS, Settings, flag, step_range
from shardwise.train._spec.frozen import check_patterns
from shardwise.train._step.learner import has_router_bias
from shardwise.train._step.recipe import Recipe


def check_flags(recipe: Recipe, asked: Collection[str]) -> None:
    """Raise `RunError` if a setting in `asked` can't affect the run."""
    settings, layout = recipe.settings, recipe.layout
    unbiased = "bias_rate" in asked and not has_router_bias(recipe.full_model("meta"))
    bias_needs = "it needs " + (
        "the GPT" if recipe.by_transformers else "--set moe.router_bias=true"
    )
    experts = Layout(dp=layout.ep * layout.etp, ep=layout.ep, etp=layout.etp)
    sharded = "layout" in asked and experts.dp > 1
    dense = sharded and recipe.num_parameters(experts) == recipe.num_parameters()
    foreign = rule_of(settings.overflow, recipe.spec) is None
    # The default schedule and context also name what a single rank does.
    reasons = [
        ("layout", layout.sp and layout.tp == 1, "sp splits tokens over tp, so add tp or drop sp"),
        ("layout", dense, "the model has no experts to shard, so drop ep and etp"),
        ("schedule", layout.pp == 1 and settings.schedule != Settings.schedule, "it needs pp"),
        ("context", layout.cp == 1 and settings.context != Settings.context, "it needs cp"),
        ("keep_gathered", layout.fsdp * layout.cp == 1, "it needs fsdp or cp"),
        ("keep_gathered", layout.pp > 1, "under pp, the schedule decides"),
        ("dpo_beta", settings.objective != "dpo", "it needs --objective dpo"),
        ("bias_rate", unbiased, bias_needs),
        ("init_step", not settings.init_from, "it needs --init-from"),
        ("carry", bool(settings.carry) and not settings.init_from, "it needs --init-from"),
        ("bias_rate", bool(settings.lora_rank), "--lora-rank freezes the routers' biases"),
        ("freeze", bool(settings.lora_rank), "LoRA freezes all weights; see --lora-targets"),
        ("lora_alpha", not settings.lora_rank, "it needs --lora-rank"),
        ("lora_targets", not settings.lora_rank, "it needs --lora-rank"),
        (
            "overflow",
            foreign,
            "the spec's batches are no PackedBatches, and lay out their own rows",
        ),
    ]
    _refuse_idle(settings, asked, reasons)
    if settings.exact and settings.compile:
        raise RunError(
            "--compile can't be exact: the compiler chooses what to fuse, and so where to round, "
            "anew for each layout. Give --no-compile, or --no-exact"
        )
    if settings.freeze:
        check_patterns(recipe.full_model("meta"), settings.freeze)
    several = recipe.batching.micro_rows < recipe.batching.rows
    pooled = recipe.by_transformers and recipe.config.get("output_router_logits")
    if pooled and settings.exact:
        raise RunError(
            "transformers' balance loss can't be exact: --set output_router_logits=false"
        )
    if pooled and several:
        raise RunError(
            "transformers takes its balance loss over a micro-batch, so with several it would "
            "depend on the layout: drop --micro-rows, or --set output_router_logits=false"
        )
    if settings.sources and not hasattr(recipe.spec.batches, "source_tokens"):
        raise RunError(
            "--source needs batches that mix, and the spec's do not: subclass PackedBatches, or "
            "give a class with source_tokens and source_epochs, to get them as data.documents"
        )


def check_steps(settings: Settings, asked: Collection[str]) -> None:
    """Raise `RunError` if a setting does not suit the number of steps."""
    settings.check_within_steps()
    steps = settings.steps
    later = f"the run has only --steps {steps}"
    reasons = [
        ("decay", settings.warmup == steps, "--warmup takes all of the steps"),
        ("skip_steps", any(step_range(x)[0] > steps for x in settings.skip_steps), later),
        ("save_every", (settings.save_every or 0) > steps, later),
        ("eval_every", (settings.eval_every or 0) > steps, later),
        ("keep_every", (settings.keep_every or 0) > steps, later),
        ("step", (settings.step or 0) >= settings.last_step, "it leaves no step to run"),
    ]
    _refuse_idle(settings, asked, reasons)
    if settings.decay == "wsd" and (settings.warmup or 0) + (settings.decay_steps or 0) > steps:
        raise RunError(f"--warmup and --decay-steps come to more than --steps {steps}")


def check_steps_left(settings: Settings, asked: Collection[str], done: int) -> None:
    """Raise `RunError` if a setting in `asked` can't affect the steps after `done`."""
    over = f"the run is at step {done} already"
    skipped = [step_range(each)[-1] for each in settings.skip_steps]
    finished = (*DURATION_SETTINGS, *CURVE_SETTINGS, "eval_data", "eval_sources", "eval_every")
    reasons = [
        ("profile", (settings.profile or 0) <= done, over),
        ("skip_steps", bool(skipped) and max(skipped) <= done, f"{over}; go back with --step"),
        *((name, settings.last_step <= done, f"{over}; give it more steps") for name in finished),
    ]
    _refuse_idle(settings, asked, reasons)


def _refuse_idle(
    settings: Settings, asked: Collection[str], reasons: Iterable[tuple[str, bool, str]]
) -> None:
    for name, idle, reason in reasons:
        if idle and name in asked:
            value = getattr(settings, name)
            shown = f" {value}" if type(value) in (int, float, str) else ""
            raise RunError(f"{flag(name)}{shown} would have no effect: {reason}")


def check_optimizer(settings: Settings, asked: Collection[str], *, own: bool) -> None:
    """Raise `RunError` for flags that don't suit the optimizer. `own` is True of a spec's."""
    owned = "the spec has its own optimizer"
    reasons = [
        ("decay_steps", settings.decay != "wsd", "it needs --decay wsd"),
        ("min_lr", settings.decay == "constant", "--decay constant never falls"),
        ("optimizer", own and settings.optimizer != Settings.optimizer, owned),
        ("betas", own and tuple(settings.betas) != Settings.betas, owned),
        ("eps", own and settings.eps != Settings.eps, owned),
    ]
    _refuse_idle(settings, asked, reasons)
    if (settings.min_lr or 0) > settings.lr:
        raise RunError(f"--min-lr {settings.min_lr:g} is above --lr {settings.lr:g}")
    if not own and ("lr" in asked or "weight_decay" in asked):
        _check_step_size(settings.lr, settings.weight_decay)


def _check_step_size(lr: float, decay: float) -> None:
    """Raise `RunError` if AdamW's first update would wipe out the weights, on any gradient."""
    if lr > 1:
        raise RunError(f"--lr {lr:g} would diverge: AdamW moves each weight by about that a step")
    if lr * decay >= 1:
        raise RunError(
            f"--weight-decay {decay:g} would diverge: a step multiplies the weights by "
            f"1 - lr * weight_decay = {1 - lr * decay:g}"
        )
