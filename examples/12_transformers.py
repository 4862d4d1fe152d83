"""Track Hugging Face's Trainer with one callback. It needs the `transformers` extra.

A small Llama learns to write the embedded digits, as 64 pixels of 17 shades. Nothing is downloaded.
"""

import argparse
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

from cockpit.data import load_digits
from cockpit.integrations.transformers import CockpitCallback

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=120)
parser.add_argument("--out", type=Path, default="runs/transformers")
args = parser.parse_args()

set_seed(0)
data = load_digits()
shades = data.train.images.unique()
train, valid = (
    [{"input_ids": row, "labels": row} for row in torch.bucketize(split.images.flatten(1), shades)]
    for split in (data.train, data.valid)
)
size = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
config = LlamaConfig(vocab_size=len(shades), num_attention_heads=2, use_cache=False, **size)
interval = max(args.steps // 6, 1)
settings = TrainingArguments(
    args.out,
    max_steps=args.steps,
    per_device_train_batch_size=8,
    per_device_eval_batch_size=64,
    gradient_accumulation_steps=2,
    learning_rate=5e-3,
    warmup_steps=interval // 2,
    eval_strategy="steps",
    logging_steps=interval,
    save_steps=2 * interval,
    save_total_limit=1,
    report_to="none",
)

callback = CockpitCallback(args.out / "llama", track_interval=interval // 2 or 1)
model = LlamaForCausalLM(config)
Trainer(model, settings, train_dataset=train, eval_dataset=valid, callbacks=[callback]).train()

print(*callback.cockpit.diagnose() or ["No findings."], sep="\n")
callback.cockpit.plot(show_plot=False, save_plot=True)
print(f"Wrote llama.json and llama__primary.png to {args.out}")
