"""What a parallelized transformers model keeps, takes and refuses."""

import copy
import inspect

import pytest
import torch
from auto_families import each_document_alone, gradient_gap, packed, step, tiny
from sparse_families import Float64
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM

from shardwise import auto, checkpoint, layers, state
from shardwise.state import Grid, Layout
from shardwise.testing import run

SMALL = {"num_hidden_layers": 2}
IDS = torch.arange(3, 25).view(2, 11)


def on_ranks(layout, work):
    layout = Layout.parse(layout)
    return run(lambda: work(Grid(layout)), layout.world_size)


def close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-11)


def test_it_keeps_its_class_signature_names_flags_and_ties_and_saves(tmp_path):
    def work(grid):
        model = tiny("llama", tie_word_embeddings=True, **SMALL)
        model.model.layers[0].requires_grad_(False)
        plain, generator = copy.deepcopy(model), torch.get_rng_state()
        assert auto.parallelize(model, grid) is model
        assert isinstance(model, type(plain))
        assert torch.equal(torch.get_rng_state(), generator)
        assert inspect.signature(model.forward) == inspect.signature(plain.forward)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        flags = [{n: x.requires_grad for n, x in m.named_parameters()} for m in (model, plain)]
        assert flags[0] == flags[1]
        held = sum(state.local_tensor(x).numel() for x in model.parameters())
        assert held < 0.27 * plain.num_parameters()
        each_document_alone(plain), step(model, grid)
        assert gradient_gap(model, plain)[0] < 1e-9
        model.save_pretrained(tmp_path, state_dict=state.full_state_dict(model))

    on_ranks("fsdp=2,tp=2,sp", work)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    close(loaded.state_dict(), tiny("llama", tie_word_embeddings=True, **SMALL).state_dict())


def test_a_meta_model_reads_its_shards_and_resumes_on_another_layout(tmp_path):
    source = tiny("mixtral", **SMALL)
    source.generation_config.eos_token_id = [2, 7]
    source.save_pretrained(tmp_path / "model")

    def build(grid, **options):
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path / "model"))
        return auto.parallelize(model, grid, **options)

    def load(grid):
        model = build(grid)
        assert model.generation_config.eos_token_id == [2, 7]
        checkpoint.save(tmp_path / "saved", {"model": model})
        return step(model, grid)

    def resume(grid):
        model = build(grid, seed=1)
        fresh = step(model, grid)
        checkpoint.load(tmp_path / "saved", {"model": model})
        return fresh, step(model, grid)

    expected = each_document_alone(tiny("mixtral", **SMALL))
    loaded, _ = on_ranks("tp=2,ep=2", load)
    [(fresh, _)] = on_ranks("", resume)
    (fresh_again, resumed), _ = on_ranks("cp=2,etp=2", resume)
    torch.testing.assert_close(resumed, expected, rtol=1e-6, atol=0)  # RoPE is made in float32.
    close(resumed, loaded)
    close(fresh_again, fresh)


@pytest.mark.parametrize("layout", ["tp=2,sp", "cp=2"])
def test_logits_are_those_of_full_rows_of_any_length(layout):
    def work(grid):
        plain = tiny("gemma2", final_logit_softcapping=0.5, **SMALL).eval()
        model = auto.parallelize(copy.deepcopy(plain), grid, fsdp=False)
        with pytest.raises(ValueError, match="were given different ones"):
            model(IDS + grid.rank("world"))
        with Float64():
            expected = plain(IDS).logits
            close(model(IDS).logits, expected)
            close(model(IDS, logits_to_keep=2, return_dict=False)[0], expected[:, -2:])
            close(model(inputs_embeds=plain.model.embed_tokens(IDS).detach()).logits, expected)
            options = {"max_new_tokens": 3, "do_sample": False, "use_cache": False}
            assert torch.equal(model.generate(IDS, **options), plain.generate(IDS, **options))
            # A step on logits, and then one on labels, give the head the same kind of gradient.
            for each in (plain, model):
                each(IDS).logits.sin().sum().backward()
                each(IDS, labels=IDS).loss.backward()
        state.sync_gradients(model, grid)
        assert gradient_gap(model, plain)[0] < 1e-9
        assert model(IDS, labels=IDS).logits is None
        with pytest.raises(ValueError, match="text alone, and no pixel_values"):
            model(IDS, pixel_values=torch.ones(4, 9))
        with pytest.raises(ValueError, match="no ignore_index"):
            model(IDS, labels=IDS, ignore_index=0)
        with pytest.raises(ValueError, match="keeps no cache"):
            model.generate(IDS, max_new_tokens=1)
        with pytest.raises(ValueError, match="leave out output_hidden_states"):
            model(IDS, output_hidden_states=True)
        with pytest.raises(ValueError, match="not its Gemma2Model"):
            model.model(IDS)

    on_ranks(layout, work)


@pytest.mark.parametrize("items", [None, 24])
def test_the_balance_loss_is_that_of_the_whole_batch(items):
    def work(grid):
        plain = tiny("mixtral", output_router_logits=True, router_aux_loss_coef=0.3, **SMALL)
        model = auto.parallelize(copy.deepcopy(plain), grid)
        ids = torch.arange(48).view(4, 12) * 7 % 37 + 3
        mask = (torch.arange(12) < torch.tensor([[12], [9], [2], [5]])).long()
        inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask == 1, -100)}
        mine = {name: x.chunk(2)[grid.data_rank] for name, x in inputs.items()}
        with Float64():
            plain(**inputs, num_items_in_batch=items).loss.backward()
            model(**mine, num_items_in_batch=items).loss.backward()
        state.sync_gradients(model, grid, items and "sum")
        assert gradient_gap(model, plain)[0] < 1e-9

    on_ranks("dp=2,tp=2,sp,ep=2", work)


def with_a_loss_function():
    model = tiny("llama", **SMALL)
    model.loss_function = lambda logits, **_: logits.square().mean()
    return model


def with_a_forward():
    class Penalised(LlamaForCausalLM):
        def forward(self, input_ids, **keywords):
            output = super().forward(input_ids, **keywords)
            if self.training and output.loss is not None:
                output.loss = output.loss + output.logits.square().mean()
            return output

    model = tiny("llama", **SMALL)
    model.__class__ = Penalised
    return model


@pytest.mark.parametrize(
    "build", [lambda: tiny("bamba", z_loss_coefficient=0.3), with_a_loss_function, with_a_forward]
)
def test_a_loss_of_another_kind_is_kept(build):
    def work(grid):
        plain = build()
        model = auto.parallelize(copy.deepcopy(plain), grid)
        with Float64():
            losses = [each(IDS, labels=IDS).loss for each in (plain, model)]
        sum(losses).backward()
        state.sync_gradients(model, grid)
        close(*losses)
        assert gradient_gap(model, plain)[0] < 1e-9

    on_ranks("tp=2", work)


@pytest.mark.parametrize(
    ("family", "layout", "rates"),
    [
        ("gpt_neox", "tp=2,sp", {"hidden_dropout": 0.2, "attention_dropout": 0.3}),
        ("phi", "tp=2", {"resid_pdrop": 0.2, "embd_pdrop": 0.1, "attention_dropout": 0.3}),
        pytest.param("gpt2", "dp=2,cp=2", {"resid_pdrop": 0.2}, marks=pytest.mark.soak),
    ],
)
def test_dropout_is_the_same_in_every_layout_and_under_recomputation(family, layout, rates):
    def work(grid):
        models = [auto.parallelize(tiny(family, **rates), x) for x in (Grid.alone(), grid)]
        models[1].activation_checkpointing_enable()
        for model, where in zip(models, (Grid.alone(), grid), strict=True):
            torch.manual_seed(where.rank("world"))  # The first rank's generator decides.
            with Float64():
                first, second = (model(**packed(where)).loss for _ in range(2))
                assert first != second
                (first + second).backward()
            state.sync_gradients(model, where, "mean")
        assert gradient_gap(models[1], models[0])[0] < 1e-9

    on_ranks(layout, work)


def test_peft_and_our_recomputation():
    def work(grid):
        from peft import LoraConfig, get_peft_model

        torch.manual_seed(0)
        config = LoraConfig(r=2, target_modules=["q_proj", "fc1"], init_lora_weights=False)
        plain = get_peft_model(tiny("phi", **SMALL), config, autocast_adapter_dtype=False)
        with pytest.raises(ValueError, match=r"tp can't shard model.layers.0.self_attn.q_proj"):
            auto.parallelize(copy.deepcopy(plain), Grid(Layout(tp=2)))
        model = auto.parallelize(copy.deepcopy(plain), grid)
        for block in auto.blocks(model):
            layers.recompute(block)
        with Float64():
            close(step(model, grid), each_document_alone(plain))
        assert gradient_gap(model, plain)[0] < 1e-9

    on_ranks("cp=2", work)


class Shifted(nn.Module):
    def forward(self, x):
        return x.roll(1, 1)


def with_a_hook():
    model = tiny("llama", **SMALL)
    model.model.layers[0].register_forward_hook(lambda _, args, y: y.roll(1, 1))
    return model


def with_a_module_of_the_users():
    model = tiny("llama", **SMALL)
    model.model.layers[1].mlp.act_fn = Shifted()
    return model


@pytest.mark.parametrize(
    ("build", "layout", "message"),
    [
        (lambda: tiny("llama"), "pp=2", "pp can't split LlamaForCausalLM"),
        (lambda: tiny("gpt2"), "tp=2", "GPT2LMHeadModel publishes no tp plan"),
        (lambda: tiny("mamba2"), "cp=2", "cp can't shard Mamba2ForCausalLM"),
        (lambda: tiny("deepseek_v32"), "dp=2,ep=2", "ep can't shard DeepseekV32ForCausalLM"),
        (lambda: tiny("bitnet"), "tp=2", r"self_attn.attn_sub_norm \(BitNetRMSNorm\) raises"),
        (lambda: tiny("starcoder2", residual_dropout=0.1), "tp=2", "draws random numbers"),
        (lambda: tiny("llama").model, "cp=2", "cp can't shard LlamaModel"),
        (lambda: tiny("llama", num_attention_heads=1, num_key_value_heads=1), "tp=2", "1 heads"),
        (with_a_module_of_the_users, "cp=2", "mlp.act_fn is a Shifted, unlike in the Llama"),
        (with_a_module_of_the_users, "tp=2", "mlp.act_fn is a Shifted"),
        (with_a_hook, "cp=2", "model.layers.0 has a hook"),
        (lambda: tiny("opt", layerdrop=0.01), "dp=2", "With layerdrop, each rank"),
        (lambda: nn.Linear(2, 2), "dp=2", "The ranks have different values for weight"),
    ],
)
def test_what_can_not_be_sharded_is_refused_by_name_and_left_as_it_was(build, layout, message):
    def work(grid):
        model = build()
        before = list(model.parameters())
        with pytest.raises(ValueError, match=message):
            auto.parallelize(model, grid)
        assert all(a is b for a, b in zip(model.parameters(), before, strict=True))
        assert not any("forward" in vars(module) for module in model.modules())

    on_ranks(layout, work)


def test_micro_batches_share_the_balance_loss():
    model = tiny("mixtral", output_router_logits=True, router_aux_loss_coef=1.0, **SMALL)
    auto.parallelize(model, Grid.alone())
    row, rows = IDS[:1], IDS[:1].repeat(4, 1)
    with Float64():
        close(4 * model(row, labels=row, num_items_in_batch=40).loss, model(rows, labels=rows).loss)


def test_an_exact_model_refuses_the_balance_loss():
    model = tiny("mixtral", output_router_logits=True, **SMALL).float()
    state.make_exact(auto.parallelize(model, Grid.alone()), None, None)
    with pytest.raises(ValueError, match="can't be exact: set output_router_logits=False"):
        model(IDS, labels=IDS)
    assert model(IDS, labels=IDS, output_router_logits=False).loss.isfinite()


def test_check_shrinks_a_model_of_any_size():
    def llama_70b():
        sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
        config = AutoConfig.for_model(
            "llama", num_attention_heads=64, num_key_value_heads=8, **sizes
        )
        return AutoModelForCausalLM.from_config(config)

    auto.check(llama_70b, "tp=2,sp")
    plan = {
        "model.layers.*.mlp.up_proj": auto.Fused(1, 1),
        "model.layers.*.mlp.down_proj": "rowwise",
    }
    with pytest.raises(auto.MismatchError, match="first whose output differs") as caught:
        auto.check(llama_70b, "tp=2", plan | {"model.layers.*.mlp.gate_proj": "colwise"})
    assert caught.value.module == "model.layers.0.mlp.down_proj"
