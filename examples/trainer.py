"""Pre-trains a small LLaMA on the bytes of a text file, with Trainer and layer-wise APOLLO."""

import argparse
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import slimstep

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--out", default="runs/trainer")
parser.add_argument("--steps", type=int, default=200)
flags = parser.parse_args()

windows = torch.tensor(list(flags.text.read_bytes())).unfold(0, 64, 64)
config = LlamaConfig(
    vocab_size=256,
    hidden_size=128,
    intermediate_size=344,
    num_hidden_layers=2,
    num_attention_heads=4,
)
args = TrainingArguments(
    flags.out,
    optim="apollo_adamw_layerwise",
    optim_target_modules=["attn", "mlp"],
    optim_args="rank=32",
    learning_rate=1e-2,  # To fine-tune a pretrained model, use 3e-4.
    max_steps=flags.steps,
    warmup_steps=flags.steps // 10,
)
trainer = Trainer(
    LlamaForCausalLM(config),
    args,
    train_dataset=[{"input_ids": window, "labels": window} for window in windows],
    optimizer_cls_and_kwargs=slimstep.hf.optimizer_cls_and_kwargs(args),  # the one new line
)
print(f"loss {trainer.train().training_loss:.4f}")
