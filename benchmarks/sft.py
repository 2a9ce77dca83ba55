"""Fine-tunes a language model under TRL's SFTTrainer, and reports memory, step time and loss.

    python benchmarks/sft.py wikitext2-test.txt wikitext2-valid.txt slim --lr 1e-4

It needs `pip install trl`, and keeps TRL's defaults: fp32 weights, activation checkpointing,
clipping at 1, and bf16 autocast if the processor has the instructions. A process runs one method,
so that the peak is that method's alone, and prints one JSON object.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import datasets
import peft
import torch
import transformers
import trl

import slimstep
from slimstep._torch_compat import has_native_cpu_products
from slimstep.cli.common.machine import peak_bytes, return_freed_memory

METHODS = ("lora", "adamw", "slim", "slim-int8", "galore")
RANK = 16
VALIDATION_SEQUENCES = 16


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("train", type=Path)
    parser.add_argument("valid", type=Path)
    parser.add_argument("method", choices=METHODS)
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--seq-len", type=int, default=256)
    parser.add_argument("--accumulate", type=int, default=4)
    return parser.parse_args()


def sequences(path: Path, tokenizer, length: int, count: int) -> datasets.Dataset:
    """Taken evenly from the whole text."""
    lines = path.read_text("utf-8").splitlines(keepends=True)
    tokens = [token for line in lines for token in tokenizer.encode(line)]
    starts = range(0, len(tokens) - length, (len(tokens) - length) // count)[:count]
    return datasets.Dataset.from_dict({"input_ids": [tokens[it : it + length] for it in starts]})


class StepTimes(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *args, **keywords) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, *args, **keywords) -> None:
        self.seconds.append(time.perf_counter() - self._started)


def trainer_keywords(method: str, config: trl.SFTConfig) -> dict:
    if method == "adamw":
        return {}
    if method == "lora":
        lora = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
        return {"peft_config": lora}
    chosen = {"optimizer": slimstep.Slim}
    if method == "galore":
        chosen = {"optimizer": slimstep.GaLoreAdamW, "rank": RANK, "scale": 4.0}
    ours = slimstep.hf.optimizer_cls_and_kwargs(config, in_backward=True, **chosen)
    return {"optimizer_cls_and_kwargs": ours}


def main() -> None:
    args = parse_arguments()
    return_freed_memory()
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    train = sequences(args.train, tokenizer, args.seq_len, args.steps * args.accumulate)
    valid = sequences(args.valid, tokenizer, args.seq_len, VALIDATION_SEQUENCES)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    if args.method == "slim-int8":
        slimstep.quantize_weights(model)
    if args.method == "galore":  # As LoRA does.
        model.get_input_embeddings().requires_grad_(False)

    times = StepTimes()
    with tempfile.TemporaryDirectory() as folder:
        config = trl.SFTConfig(
            folder,
            learning_rate=args.lr,
            max_steps=args.steps,
            warmup_steps=args.steps // 10,
            per_device_train_batch_size=1,
            per_device_eval_batch_size=1,
            gradient_accumulation_steps=args.accumulate,
            max_length=args.seq_len,
            save_strategy="no",
            use_cpu=True,
            bf16=has_native_cpu_products(torch.bfloat16),
        )
        trainer = trl.SFTTrainer(
            model,
            config,
            train_dataset=train,
            eval_dataset=valid,
            processing_class=tokenizer,
            callbacks=[times],
            **trainer_keywords(args.method, config),
        )
        trainer.remove_callback(transformers.ProgressCallback)
        trainer.train()
        result = {
            "method": args.method,
            "lr": args.lr,
            "peak_bytes": peak_bytes(torch.device("cpu")),
            # The first step makes the state, and GaLore's bases.
            "first_step_seconds": round(times.seconds[0], 2),
            "median_step_seconds": round(statistics.median(times.seconds), 2),
            "validation_loss": round(trainer.evaluate()["eval_loss"], 4),
        }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
