"""What a run shows on the terminal."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from tqdm import tqdm

from shardwise.gpt.families import family_names
from shardwise.train._job.data.duration import duration
from shardwise.train._job.prepare import Job
from shardwise.train._run.tokens import Tokens
from shardwise.train._spec.callback import Callback
from shardwise.train._terminal import say

_PLAIN_LINES = 20
_SAMPLE_STEPS = 16  # which tell how full a mixture's rows are


def announce(job: Job, done: int, peak: float | None, keeps_gathered: bool, mixture: Any) -> None:
    """Print the lines with which a run begins. `mixture` is its batches, under `--source`."""
    settings, layout, batching = job.recipe.settings, job.recipe.layout, job.recipe.batching
    parameters = job.recipe.num_parameters()
    name = "your own" if "model" in job.record.own else settings.model
    where = f"{layout.world_size} ranks at {layout}" if layout.world_size > 1 else "one process"
    if layout.pp > 1:
        count = batching.rows // batching.micro_rows
        where += f", {settings.schedule} over {count} micro-batches of {batching.micro_rows}"
    for line in (*_data(job, mixture), *job.losses):
        say(line)
    if job.record.own:
        say(f"Spec: {settings.spec or 'passed in'}, with its own {', '.join(job.record.own)}.")
    arithmetic = settings.dtype + ", compiled" * bool(settings.compile)
    arithmetic += f", exact with --micro-rows {batching.micro_rows}" * bool(settings.exact)
    say(f"Model: {name}, {parameters:,} parameters, {arithmetic}, on {where}.")
    if job.recipe.by_transformers:
        family = job.recipe.config["model_type"]
        lacking = "" if family in family_names() else f", as the GPT has no family {family}"
        say(f"This is transformers' own model, sharded by shardwise.auto{lacking}.")
    if job.remark:
        say(job.remark)
    if asked := duration(settings):
        say(f"Steps: {settings.steps:,}, for {asked}.")
    say(f"Learning rate: {settings.lr:g} at its peak, {settings.decay}, to step {settings.steps}.")
    unknown = "; give --peak-tflops to see MFU" * (job.device.type == "cuda" and not peak)
    say(f"Device: {job.device}{unknown}.")
    if settings.step and not job.rewind:
        say(f"This command has gone back to step {settings.step} before, and does not again.")
    if job.saved:
        say("; ".join([f"Resuming after step {done}", *job.record.adjustments(job.saved)]) + ".")
    if keeps_gathered:
        say("FSDP keeps all weights gathered; --no-keep-gathered saves that memory.")


def _data(job: Job, mixture: Any) -> Iterator[str]:
    steps, total = job.recipe.settings.steps, sum(tokens.weight for tokens in job.training)
    sample = min(steps, _SAMPLE_STEPS)
    planned = 0 if mixture is None else sum(mixture.source_tokens(sample).values()) * steps / sample
    for tokens in job.training:
        share = tokens.weight / total
        passes = float(f"{share * planned / tokens.documents.num_tokens:.2g}")
        part = f"; as {tokens.name}, {share:.1%} of the mixture, for about {passes:g} epochs"
        yield f"Data: {_described(tokens)}{part if tokens.name else ''}."
    for tokens in job.held_out:
        yield f"Held out: {_described(tokens)}{tokens.name and f'; as {tokens.name}'}."


def _described(tokens: Tokens) -> str:
    return f"{tokens.source} (records: {tokens.kinds}); {tokens.content}"


class Progress(Callback):
    """A bar on a terminal, or else plain lines."""

    def on_start(self, done: int, last: int) -> None:
        self._first, self._last = done + 1, last
        self._every = min(100, math.ceil(last / _PLAIN_LINES))
        self._bar = tqdm(initial=done, total=last, unit="step", dynamic_ncols=True, disable=None)

    def on_step(self, metrics: Mapping[str, Any]) -> None:
        step, status = metrics["step"], _status(metrics)
        if not self._bar.disable:
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update()
        elif step in (self._first, self._last) or step % self._every == 0:
            say(f"step {step}/{self._last}: {status}")
        if "skipped" in metrics:
            asked = math.isfinite(metrics["grad_norm"])
            say(f"step {step} skipped: {'as asked' if asked else 'the gradient is not finite'}")
        if "source_tokens" in metrics and (step == self._last or "eval_loss" in metrics):
            amounts = (
                f"{name} {tokens:,} tokens ({metrics['source_epochs'][name]:.3g} epochs)"
                for name, tokens in metrics["source_tokens"].items()
            )
            say(f"step {step}: trained on {', '.join(amounts)}")
        if "eval_loss" in metrics:
            named = ", ".join(
                f"{k} {x:.4f}" for k, x in metrics.get("source_eval_loss", {}).items()
            )
            loss = f"held-out loss {metrics['eval_loss']:.4f}{named and f' ({named})'}"
            say(f"step {step}: {', '.join([loss, *_rewards(metrics, 'eval_')])}")

    def on_end(self) -> None:
        self._bar.close()


def _rewards(metrics: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, form in ("accuracy", ".1%"), ("margin", ".3g"):
        if (value := metrics.get(f"{prefix}reward_{name}")) is not None:
            yield f"{name} {value:{form}}"


def _status(metrics: Mapping[str, Any]) -> str:
    parts = [
        "no trained token" if "no_targets" in metrics else f"loss {metrics['loss']:.4f}",
        *_rewards(metrics),
        f"{metrics['tokens_per_second']:,.0f} tokens/s",
        f"{metrics['tflops']:.4g} TFLOP/s",
        *([f"MFU {metrics['mfu']:.1%}"] if "mfu" in metrics else []),
        f"peak {metrics['peak_memory'] / 2**30:.2f} GiB",
    ]
    return ", ".join(parts)
