"""`--exact`, `replay` and `verify --exact`, as the command has them."""

import json
import math
import shutil
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from shardwise.state import fingerprint, local_tensor, param_groups
from shardwise.state._exact.account import Account
from shardwise.testing import run
from shardwise.train import RunError, Settings, TrainSpec, load_model, read_metrics, replay, train
from shardwise.train._cli.main import main
from shardwise.train._step.learner import Learner

MODEL = {"d_model": 24, "d_ff": 10, "num_layers": 2, "num_experts": 4, "dropout": 0.1}
TEXTS = [f"{n} cubed is {n**3}" + "." * (n * 7 % 9) for n in range(16)]
TIMED = {"tokens_per_second", "tflops", "mfu", "peak_memory"}


def write(path, records):
    path.write_text("\n".join(map(json.dumps, records)))
    return [path]


def untimed(out):
    return [{name: line[name] for name in line.keys() - TIMED} for line in read_metrics(out)]


def files(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exact")
    records = [{"text": text} for text in TEXTS]
    settings = Settings(
        out=folder / "run",
        data=write(folder / "data.jsonl", records[:12]),
        eval_data=write(folder / "held.jsonl", records[12:]),
        model="tiny-moe",
        overrides=MODEL,
        steps=5,
        batch_rows=3,
        length=27,
        save_every=2,
        keep=3,
        dtype="bfloat16",
        exact=True,
    )
    train(settings)
    return settings


def test_a_run_that_resumes_on_other_layouts_logs_the_same_bits(one, tmp_path):
    run(train, 2, replace(one, out=tmp_path, layout="fsdp=2,ep=2", stop_after=2))
    run(train, 2, Settings(out=tmp_path, layout="pp=2", recompute="block"))
    assert untimed(tmp_path) == untimed(one.out)
    assert "eval_loss" in (last := read_metrics(tmp_path)[-1])
    assert last["fingerprint"] == fingerprint(load_model(tmp_path))


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_an_exact_run_follows_the_curve_of_an_ordinary_one(one, optimizer, tmp_path):
    wide = replace(one, dtype="float64", steps=2, overrides=MODEL | {"mtp_depth": 1})
    wide = replace(wide, optimizer=optimizer)
    train(replace(wide, out=tmp_path / "ordinary", exact=None))
    run(train, 2, replace(wide, out=tmp_path / "exact", layout="dp=2,ep=2"))
    for line, expected in zip(*(untimed(tmp_path / x) for x in ("exact", "ordinary")), strict=True):
        assert line.keys() - expected.keys() == {"fingerprint", "grad_fingerprint"}
        assert line["expert_load"] == expected.pop("expert_load")
        assert {name: line[name] for name in expected} == pytest.approx(expected, rel=0, abs=1e-9)
    found, expected = (load_model(tmp_path / x).state_dict() for x in ("exact", "ordinary"))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)


def test_the_machines_threads_change_no_bit_and_are_given_back(one, tmp_path):
    def on_two_threads(settings):
        torch.set_num_threads(2)
        train(settings)
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        return threads

    wide = replace(one, overrides={"num_layers": 1}, model="tiny", length=512, dtype="float32")
    wide = replace(wide, steps=2, eval_data=(), optimizer="muon")
    train(replace(wide, out=tmp_path / "one"))
    assert run(on_two_threads, 1, replace(wide, out=tmp_path / "two")) == [2]
    assert untimed(tmp_path / "two") == untimed(tmp_path / "one")


def test_replay_names_the_steps_that_agree_and_changes_nothing(one, capsys):
    before = files(one.out)
    assert main(["replay", str(one.out), "--from", "4", "--to", "5"]) == 0
    printed = capsys.readouterr()
    assert "from the checkpoint of step 2" in printed.err
    assert printed.out == "Steps 3 to 5 have the run's fingerprints.\n"
    assert replay(one.out, 1, 1) == (range(1, 2), None)
    found = run(lambda: replay(one.out, 5, layout="pp=2", schedule="gpipe"), 2)
    assert found == [(range(5, 6), None)] * 2
    assert files(one.out) == before


def flip_(tensor, bit):
    flat = local_tensor(tensor).detach().view(-1)
    flat.view(torch.int32)[flat.abs().argmax()] ^= 1 << bit


def flipping_add(bit):
    add, left = Account.add, ["blocks.1.mlp.experts.up"]

    def flipping(account, grad, leaf):
        if account.name in left and grad.any():
            flip_(grad := grad.clone(), bit)
            left.clear()
        add(account, grad, leaf)

    return patch.object(Account, "add", flipping)


def flipping_close(bit):
    close = Account.close

    def flipping(account, gradient, factor):
        close(account, gradient, factor)
        if account.name == "norm.weight":
            flip_(gradient, bit)

    return patch.object(Account, "close", flipping)


@pytest.mark.parametrize(
    ("fault", "bit", "changes", "end"),
    [
        pytest.param(flipping_add, 9, {}, "power cut", id="in a micro-batch's gradient"),
        pytest.param(flipping_close, 12, {}, "differs between rank", id="in a replica of the sum"),
        # Clipping or AdamW may round a last bit away, and so leave a save nothing to refuse.
        pytest.param(
            flipping_close, 0, {"clip_norm": 0, "save_every": 3}, "power cut", id="in its last bit"
        ),
    ],
)
def test_replay_finds_a_flipped_bit_at_its_step(one, tmp_path, fault, bit, changes, end, capsys):
    def faulty(settings):
        step = Learner.step

        def faulty_step(learner, number, *rest):
            if number == 5:
                raise RunError("power cut")
            with fault(bit) if (number, dist.get_rank()) == (4, 1) else nullcontext():
                return step(learner, number, *rest)

        with patch.object(Learner, "step", faulty_step), pytest.raises(RunError, match=end):
            train(settings)

    run(faulty, 2, replace(one, out=tmp_path, layout="dp=2,ep=2", **changes))
    assert main(["replay", str(tmp_path), "--from", "3", "--layout", "dp=1"]) == 1
    *_, agreed, error = capsys.readouterr().err.splitlines()
    assert agreed.startswith("step 3: ")
    assert "step 4 is the first that differs from the run: grad_fingerprint was" in error


def test_a_step_that_is_not_finite_is_skipped_on_all_ranks(one, tmp_path):
    def poisoned(settings):
        step = Learner.step

        def with_nan(learner, number, *rest):
            factor = math.nan if (number, dist.get_rank()) == (2, 1) else 1
            with learner.stages[0].norm.register_forward_hook(lambda *a: a[2] * factor):
                return step(learner, number, *rest)

        with patch.object(Learner, "step", with_nan):
            train(settings)

    run(poisoned, 2, replace(one, out=tmp_path, layout="fsdp=2", stop_after=3, optimizer="muon"))
    first, second, third = read_metrics(tmp_path)
    assert second["skipped"]
    assert second["grad_norm"] is second["loss"] is second["grad_fingerprint"] is None
    assert first["fingerprint"] == second["fingerprint"] != third["fingerprint"]


def test_replay_takes_the_settings_that_each_step_ran_with(one, tmp_path):
    train(replace(one, out=tmp_path, stop_after=1, exact=None, eval_data=(), keep=9))
    train(Settings(out=tmp_path, stop_after=3, exact=True))
    train(Settings(out=tmp_path, step=2, stop_after=3, clip_norm=0.1, dtype="float32"))
    train(Settings(out=tmp_path, steps=4, lr=0.01))
    for step in (2, 3):
        shutil.rmtree(tmp_path / f"checkpoint/step-{step:08d}")
    assert run(lambda: replay(tmp_path, 3, layout="fsdp=2"), 2) == [(range(2, 5), None)] * 2
    with pytest.raises(RunError, match="step 1 has no fingerprint, since it ran without --exact"):
        replay(tmp_path, 1)


def test_replay_takes_only_the_spec_that_its_steps_ran_with(one, tmp_path):
    def adamw(stages, grid, lr, weight_decay):
        return torch.optim.AdamW(param_groups(stages, weight_decay), lr, betas=(0.5, 0.9))

    spec = TrainSpec(optimizer=adamw)
    train(replace(one, out=tmp_path, steps=2, stop_after=1, eval_data=()))
    train(Settings(out=tmp_path), spec)
    assert replay(tmp_path, 1, 1) == (range(1, 2), None)
    assert replay(tmp_path, 2, spec=spec) == (range(2, 3), None)
    with pytest.raises(RunError, match="own part was none at step 1, and is now optimizer"):
        replay(tmp_path, 1, spec=spec)
    with pytest.raises(RunError, match="own part was optimizer at step 2, and is now none"):
        replay(tmp_path, 1)


def test_replay_forgets_that_frozen_weights_were_rounded_as_a_resume_does(one, tmp_path):
    lora = replace(one, out=tmp_path, steps=3, eval_data=(), lora_rank=2)
    for step, dtype in enumerate(["float32", "bfloat16", "float32"], 1):
        train(replace(lora, stop_after=step, dtype=dtype))
    assert replay(tmp_path, 1) == (range(1, 4), None)


def test_a_new_phase_stays_exact(one, tmp_path):
    train(Settings(out=tmp_path, init_from=one.out, steps=1))
    assert "fingerprint" in read_metrics(tmp_path)[0]


@pytest.mark.soak
def test_a_mixture_of_pairs_under_lora_is_exact_and_replays(one, tmp_path):
    pairs = [{"prompt": x[:4], "chosen": x[4:12], "rejected": x[:3]} for x in TEXTS]
    halves = [write(tmp_path / f"{n}.jsonl", pairs[n::2]) for n in range(2)]
    settings = replace(one, data=(), eval_data=(), model=str(one.out), overrides={}, steps=3)
    settings = replace(settings, sources=[("a", 2, *halves[0]), ("b", 1, *halves[1])])
    settings = replace(settings, objective="dpo", lora_rank=3, lr=0.01)
    train(replace(settings, out=tmp_path / "one"))
    run(train, 2, replace(settings, out=tmp_path / "two", layout="fsdp=2,ep=2"))
    assert untimed(tmp_path / "two") == untimed(tmp_path / "one")
    assert replay(tmp_path / "two", 3, layout="dp=1") == (range(3, 4), None)
    with pytest.raises(RunError, match="has no checkpoint before step 2: give --from 3 or more"):
        replay(tmp_path / "two", 2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train --out RUN --layout tp=2", "with the same bits: tp was 1 and is now 2. Keep"),
        ("train --out RUN --micro-rows 2", "the same bits: --micro-rows was 1 and is now 2"),
        ("train --out RUN --compile", "--compile can't be exact"),
        ("train --out RUN --layout cp=-1", "depend on cp: give it a size"),
        (
            "replay RUN --from 3 --layout cp=2",
            "--layout cp=2 has other bits: cp was 1 and is now 2",
        ),
        ("replay RUN --from 3 --layout dp=0", "--layout dp=0"),
        ("replay RUN --from 3 --to 6", "there is no step 6 in"),
        ("replay RUN --from 4 --to 3", "--from 4 must be from 0 to the last step to replay, 3"),
        ("replay RUN --from 3 --schedule zbv", "--schedule zbv would have no effect"),
        ("replay RUN/nothing --from 3", "there is no saved run in"),
        ("verify --layout dp=2 --exact --tolerance 1", "--exact demands equality"),
        ("verify --layout dp=2 --dtype bfloat16", "add --exact, or drop --dtype"),
    ],
)
def test_what_cannot_be_exact_is_refused_by_name(one, tmp_path, words, message, capsys):
    shutil.copytree(one.out, copy := tmp_path / "run")
    assert main(words.replace("RUN", str(copy)).split()) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


def test_verify_demands_the_bits_of_the_smallest_layout_that_has_them(capsys):
    fields = [f"--set={name}={value}" for name, value in MODEL.items()]
    words = ["verify", "--exact", "--model=tiny-moe", "--steps=1", "--batch-rows=2", *fields]
    assert main([*words, "--layout", "dp=2,tp=2,ep=2"]) == 0
    assert capsys.readouterr().out.endswith("dp=2,tp=2,ep=2 agrees with tp=2, bit for bit.\n")

    def off_by_a_bit(account, gradient, factor, close=Account.close):
        close(account, gradient, factor)
        flip_(gradient, 0)

    with patch.object(Account, "close", off_by_a_bit):  # in this process alone
        assert main([*words, "--layout", "dp=2"]) == 1
    assert "dp=2 differs from one process by over 0" in capsys.readouterr().err
