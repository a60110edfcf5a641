"""`--objective dpo`: one curve on any layout, against a reference that is kept with the run."""

import json
import math
import shutil
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

from shardwise import checkpoint
from shardwise.gpt import GPT
from shardwise.pipeline import stage_placement
from shardwise.state import Layout, initialize
from shardwise.testing import all_layouts, run
from shardwise.train import (
    PackedBatches,
    RunError,
    Settings,
    Trainer,
    TrainSpec,
    evaluate,
    load_model,
    read_metrics,
    train,
)
from shardwise.train._cli.main import main
from shardwise.train._run import saver
from shardwise.train._step.reference import Reference

EXAMPLES = Path(__file__).parents[3] / "docs/examples"
SIZES = {"d_model": 8, "head_dim": 2, "num_heads": 8, "num_kv_heads": 2, "d_ff": 8, "num_layers": 1}
DENSE = {"model": "tiny", "overrides": SIZES | {"init_std": 0.2}}
MOE = SIZES | {"init_std": 0.2, "dropout": 0.1, "tie_embeddings": True}
SCHEDULES = ["gpipe", "1f1b", "interleaved"]
SCHEDULES += ["zero-bubble", "zbv", "dualpipev"] if torch.__version__ >= "2.13" else []
AXES = ["pp", "dp", "fsdp", "cp", "tp", "sp", "ep", "etp"]
LAYOUTS = [layout for layout in all_layouts(8, axes=AXES) if layout.world_size in (2, 4, 8)]
NUMBERS = {"loss", "grad_norm", "dpo", "balance", "chosen_reward", "eval_loss"}
NUMBERS |= {f"{kind}reward_{name}" for kind in ("", "eval_") for name in ("accuracy", "margin")}


def pair(n):
    return {"prompt": f"{n}=", "chosen": str(n * n)[: 1 + n % 4], "rejected": "no"[: n % 3] + "?"}


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def command(folder, name="run", **changes):
    data = write(folder / "pairs.jsonl", map(pair, range(60)))
    held_out = write(folder / "held.jsonl", map(pair, range(100, 104)))
    flags = {"objective": "dpo", "data": [data], "eval_data": [held_out], "dtype": "float64"}
    flags |= {"steps": 4, "length": 27, "batch_rows": 2, "lr": 1e-2, "dpo_beta": 0.5, **DENSE}
    return Settings(out=folder / name, **flags | changes)


def train_without_a_picture(settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "matplotlib", None)
        train(settings)


def curve(settings, layout="dp=1", **changes):
    changed = replace(settings, layout=str(layout), **changes)
    if (ranks := Layout.parse(str(layout)).world_size) == 1:
        train_without_a_picture(changed)
    else:
        run(train_without_a_picture, ranks, changed, timeout=600)
    return [{k: line[k] for k in NUMBERS & line.keys()} for line in read_metrics(changed.out)]


def same(expected, tolerance=1e-9):
    return [pytest.approx(line, rel=0, abs=tolerance) for line in expected]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return (settings := command(tmp_path_factory.mktemp("plain"))), curve(settings)


@pytest.fixture
def scored(monkeypatch):
    """The batches that the reference has scored in this process."""
    batches, add = [], Reference.add
    monkeypatch.setattr(Reference, "add", lambda *x: (add(*x), batches.append(x[1])))
    return batches


@cache
def one_process(layers, rows, capacity):
    shape = {"model": "tiny-moe", "overrides": MOE | {"num_layers": layers}, "batch_rows": rows}
    shape["overrides"] |= {"moe.capacity": {"factor": 1.0}} if capacity else {}
    with TemporaryDirectory() as folder:
        return shape, curve(command(Path(folder), **shape))


def check_layouts(first, second, schedule="1f1b", capacity=False):
    """Two steps on one layout, and two more, whose pairs are new to the reference, on another."""
    stages = max(x.pp * (stage_placement(schedule)[0] if x.pp > 1 else 1) for x in (first, second))
    shape, expected = one_process(stages, 2 * stages + 1, capacity)
    with TemporaryDirectory() as folder:
        settings = command(Path(folder), **shape)
        for layout, stop in (first, 2), (second, 4):
            chosen = schedule if layout.pp > 1 else "1f1b"
            found = curve(settings, layout, stop_after=stop, schedule=chosen)
    assert found == same(expected)
    assert found[-1].keys() == NUMBERS


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("pp=2", "dp=2,ep=2"),
        pytest.param("pp=2,dp=2,ep=2", "fsdp=2,cp=2,ep=2", marks=pytest.mark.soak),
    ],
)
def test_a_packed_moe_with_dropout_resumes_on_another_layout(first, second):
    check_layouts(Layout.parse(first), Layout.parse(second))


@pytest.mark.soak
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_schedule_scores_the_reference_and_draws_one_processs_curve(schedule):
    check_layouts(Layout(pp=2, fsdp=2, ep=2), Layout.parse("pp=2,tp=2,sp"), schedule)


@pytest.mark.soak
@pytest.mark.timeout(1800)
@settings(max_examples=10)
@given(*[st.sampled_from(x) for x in (LAYOUTS, LAYOUTS, SCHEDULES)], st.booleans())
def test_drawn_layouts_draw_one_processs_curve(first, second, schedule, capacity):
    check_layouts(first, second, schedule, capacity)


def test_the_held_out_loss_is_the_formula_between_the_last_and_the_first_weights(plain, tmp_path):
    (settings, lines), last = plain, load_model(plain[0].out)
    initialize(first := GPT(last.config, dtype=torch.float64), settings.seed)

    def reward(prompt, reply):
        ids = torch.tensor([*(prompt + reply).encode(), 256])
        log_probs = [model(ids[None]).logits[0].log_softmax(-1) for model in (last, first)]
        ratios = (log_probs[0] - log_probs[1])[range(len(ids) - 1), ids[1:]]
        return 0.5 * ratios[len(prompt) - 1 :].sum()

    def expected(numbers):
        pairs = map(pair, numbers)
        margins = [
            reward(x["prompt"], x["chosen"]) - reward(x["prompt"], x["rejected"]) for x in pairs
        ]
        margins = torch.stack(margins).detach()
        means = -F.logsigmoid(margins).mean(), (margins > 0).double().mean(), margins.mean()
        return pytest.approx([*map(float, means)], rel=0, abs=1e-11)

    assert (lines[0]["loss"], lines[0]["reward_accuracy"]) == (pytest.approx(math.log(2)), 0)
    names = "eval_loss", "eval_reward_accuracy", "eval_reward_margin"
    assert [lines[-1][name] for name in names] == expected(range(100, 104))
    assert Trainer(settings).evaluate() == lines[-1]["eval_loss"]
    new = evaluate(settings.out, [write(tmp_path / "new.jsonl", map(pair, range(200, 205)))])
    assert [new, *new.rewards.values()] == expected(range(200, 205))


def test_pairs_are_scored_once_and_only_if_the_run_reaches_them(tmp_path, scored):
    few = write(tmp_path / "few.jsonl", map(pair, range(4)))
    curve(command(tmp_path, "epochs", data=[few], eval_data=[], batch_rows=4))
    assert len(scored) == 1
    settings = command(tmp_path, eval_data=[])
    curve(settings, stop_after=3)
    assert len(scored) == 1 + 3
    curve(settings)
    assert len(scored) == 1 + 4


@pytest.mark.soak
@pytest.mark.parametrize("changed", [False, True])
def test_a_pass_that_was_cut_off_goes_on_unless_the_weights_differ(
    plain, tmp_path, scored, monkeypatch, changed
):
    settings, add = command(tmp_path), Reference.add
    with monkeypatch.context() as patch:
        patch.setattr(saver, "INTERVAL", 0)
        patch.setattr(Reference, "add", lambda *x: 1 / 0 if len(scored) == 2 else add(*x))
        with pytest.raises(ZeroDivisionError):
            curve(settings, seed=int(changed))
    assert curve(settings, seed=0) == same(plain[1])
    assert len(scored) == 4 + 2 + 2 * changed  # the steps, the held-out batches, and those lost


@pytest.mark.parametrize("layout", ["dp=1", pytest.param("fsdp=2", marks=pytest.mark.soak)])
def test_a_time_limit_stops_the_pass_and_each_repeat_gets_further(plain, tmp_path, layout):
    settings, stopped = command(tmp_path, time_limit="1s"), tmp_path / "run/.stopped-early"

    def scores():
        return len(checkpoint.read(settings.out / "checkpoint/reference/log-probs")["keys"])

    assert (curve(settings, layout, stop_after=1), stopped.exists()) == ([], True)
    first = scores()
    assert curve(settings, layout, stop_after=1, time_limit=None) == same(plain[1][:1])
    assert not stopped.exists()
    # The pairs of further steps need the first weights back, which the stop must not keep.
    before = scores()
    assert (curve(settings, layout), stopped.exists()) == (same(plain[1][:1]), True)
    assert first < before < (later := scores())
    with pytest.raises(RunError, match="--time-limit came while the reference"):
        Trainer(replace(settings, layout="dp=1"))
    assert scores() > later
    assert curve(settings, layout, time_limit=None) == same(plain[1])


@pytest.mark.soak
def test_the_reference_outlives_the_folder_and_its_own_scores(plain, tmp_path):
    settings = command(tmp_path, checkpoints=tmp_path / "far")
    curve(settings, "fsdp=2", stop_after=1)
    shutil.rmtree(settings.out)
    curve(settings, "tp=2", stop_after=2)
    shutil.rmtree(tmp_path / "far/reference/log-probs")
    assert curve(settings, stop_after=3) == same(plain[1][:3])
    shutil.rmtree(tmp_path / "far/reference/weights")
    with pytest.raises(RunError, match="new pairs need the run's first weights"):
        curve(settings)


@pytest.mark.soak
def test_a_run_is_its_own_reference_when_it_starts_from_another(plain, tmp_path):
    shutil.copytree(plain[0].out, source := tmp_path / "source")
    settings = command(tmp_path, model=str(source), overrides={})
    expected = curve(settings, out=tmp_path / "whole")
    assert expected[0]["loss"] == pytest.approx(math.log(2))
    curve(settings, stop_after=2)
    shutil.rmtree(source)
    assert curve(settings, "cp=2") == same(expected)
    new = [write(tmp_path / "new.jsonl", map(pair, range(200, 205)))]
    found = run(lambda: evaluate(settings.out, new, layout="fsdp=2,tp=2"), 4)
    assert found == [pytest.approx(evaluate(settings.out, new), rel=0, abs=1e-9)] * 4


@pytest.mark.soak
def test_a_mixture_of_pairs_resumes_on_another_layout(tmp_path):
    few = write(tmp_path / "few.jsonl", map(pair, range(70, 73)))
    sources = [("many", 2, tmp_path / "pairs.jsonl"), ("few", 1, few)]
    settings = command(
        tmp_path, data=[], sources=sources, batch_rows=4, eval_sources=[("few", few)]
    )
    expected = curve(settings, out=tmp_path / "whole")
    curve(settings, "dp=3", stop_after=2)
    assert curve(settings, "fsdp=2") == same(expected)


@pytest.mark.soak
def test_a_custom_model_and_transformers_own_train_on_pairs(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "vocab_size": 257}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts": 4}
    config = AutoConfig.for_model("olmoe", num_experts_per_tok=2, pad_token_id=None, **sizes)
    config.eos_token_id = 256
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "olmoe")
    theirs = {"model": str(tmp_path / "olmoe"), "tokenizer": "bytes", "overrides": {}}
    custom = {"spec": f"{EXAMPLES}/my_model.py:spec", "model": Settings.model, "overrides": {}}
    # transformers' norms and routers are in float32.
    for name, flags, layout, tolerance in (
        ("a", theirs, "fsdp=2", 1e-5),
        ("b", custom, "pp=2", 1e-9),
    ):
        expected = curve(settings := command(tmp_path, name, length=28, **flags))
        assert expected[0]["loss"] == pytest.approx(math.log(2)) != expected[-1]["eval_loss"]
        curve(settings := replace(settings, out=tmp_path / f"{name}-parts"), layout, stop_after=2)
        assert curve(settings, "tp=2") == same(expected, tolerance)


def test_a_shared_store_is_inspected_and_trained_on_at_a_low_learning_rate(tmp_path, capsys):
    data, store = write(tmp_path / "a.jsonl", map(pair, [7, 1000])), str(tmp_path / "store")
    assert main(["tokenize", "--objective", "dpo", "--data", str(data), "--out", store]) == 0
    assert main(["inspect", "--objective", "dpo", "--data", store, "--length", "12"]) == 0
    shown = capsys.readouterr().out
    assert "longer than --length 12: 1 pair\n" in shown
    assert "document 2: 5 tokens, rejected\n    context  '7='\n    TRAINED  'n?' <end>" in shown
    settings = Settings(out=tmp_path / "run", data=[store], steps=1, batch_rows=1, **DENSE)
    with pytest.raises(RunError, match="holds preference pairs, which need --objective dpo"):
        train(settings)
    curve(settings, objective="dpo", length=12, overflow="drop")
    assert read_metrics(settings.out)[0]["lr"] == 1e-6


@pytest.mark.soak
def test_verify_compares_a_layout_on_pairs(capsys):
    assert (
        main(["verify", "--objective", "dpo", "--model", "tiny-moe", "--layout", "pp=2,cp=2"]) == 0
    )
    assert "agrees with one process within 1e-09" in capsys.readouterr().out


@pytest.mark.soak
def test_lora_on_pairs_resumes_on_another_layout_and_evaluates_new_ones(tmp_path):
    shape = {"model": "tiny-moe", "overrides": MOE | {"num_layers": 2}, "batch_rows": 4}
    settings = command(tmp_path, lora_rank=2, **shape)
    new = [write(tmp_path / "new.jsonl", map(pair, range(200, 205)))]
    expected = curve(settings, out=tmp_path / "whole")
    curve(settings, "pp=2,tp=2", stop_after=2)
    assert curve(settings, "fsdp=2,ep=2") == same(expected)
    last = curve(settings, out=tmp_path / "other", eval_data=new)[-1]
    assert last["eval_loss"] != pytest.approx(math.log(2))
    assert evaluate(settings.out, new) == pytest.approx(last["eval_loss"], rel=0, abs=1e-9)


class OwnBatches(PackedBatches): ...


def test_what_cannot_work_is_refused_by_name_and_leaves_no_folder(tmp_path):
    texts, store = write(tmp_path / "texts.jsonl", ["Hello"]), str(tmp_path / "store")
    assert main(["tokenize", "--data", str(texts), "--out", store]) == 0
    cases = {
        r"3 pairs longer than --length 14.*jsonl:36, with 15 .*--overflow drop": {"length": 14},
        "the record is a preference pair": {"objective": "lm", "dpo_beta": Settings.dpo_beta},
        "--dpo-beta 0.5 would have no effect": {"objective": "lm"},
        r'texts.jsonl:1: --objective dpo needs a "chosen"': {"eval_data": [texts]},
        "needs preference pairs, and .*store holds other": {"data": [store]},
        "needs --data with preference pairs": {"data": []},
        "DPO has depth=0, but the model has mtp_depth=1": {"overrides": {"mtp_depth": 1}},
    }
    for message, changes in cases.items():
        with pytest.raises(RunError, match=message):
            train(command(tmp_path, **changes))
    with pytest.raises(RunError, match="would replace the spec's own batches"):
        train(command(tmp_path), TrainSpec(batches=OwnBatches))
    assert not (tmp_path / "run").exists()
