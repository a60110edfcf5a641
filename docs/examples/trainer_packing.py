"""Train a small Llama on packed rows with transformers.Trainer.

Run it with `python docs/examples/trainer_packing.py`. It needs accelerate, and downloads nothing.
"""

from tempfile import TemporaryDirectory

from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

from shardwise.packing import hf

set_seed(0)
model = LlamaForCausalLM(
    LlamaConfig(
        vocab_size=256,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
)
print("method:", hf.enable_packing(model))

examples = []
for n in range(32):
    prompt, reply = list(f"Count to {n % 8}:".encode()), list(b" 1 2 3 4 5 6 7"[: n % 8 * 2] + b".")
    examples.append({"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply})

with TemporaryDirectory() as folder:
    trainer = Trainer(
        model,
        TrainingArguments(
            folder,
            per_device_train_batch_size=8,
            num_train_epochs=4,
            learning_rate=1e-2,
            save_strategy="no",
            use_cpu=True,
            disable_tqdm=True,
        ),
        data_collator=hf.PackingCollator(model),
        train_dataset=examples,
        eval_dataset=examples,
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
print(f"loss: {before:.2f} -> {after:.2f}")
