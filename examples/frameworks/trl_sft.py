"""Fine-tunes every weight of a language model under TRL's SFTTrainer, in LoRA's memory."""

import argparse
from pathlib import Path

import datasets
from trl import SFTConfig, SFTTrainer

import slimstep

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--data", default=str(Path(__file__).with_name("sums.jsonl")))
parser.add_argument("--out", default="runs/trl")
parser.add_argument("--lr", type=float, default=1e-4)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--resume", metavar="CHECKPOINT", help="such as runs/trl/checkpoint-10")
flags = parser.parse_args()

rows = datasets.Dataset.from_json(flags.data)
args = SFTConfig(
    flags.out,
    learning_rate=flags.lr,
    max_steps=flags.steps,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    logging_steps=5,
    save_steps=10,
    bf16=False,  # TRL's default needs a GPU.
)
trainer = SFTTrainer(
    flags.model,
    args,
    train_dataset=rows.map(lambda it: {"text": f"{it['instruction']} {it['output']}"}),
    # The one new line.
    optimizer_cls_and_kwargs=slimstep.hf.optimizer_cls_and_kwargs(
        args, slimstep.Slim, in_backward=True
    ),
)
trainer.train(resume_from_checkpoint=flags.resume)
trainer.save_model()
