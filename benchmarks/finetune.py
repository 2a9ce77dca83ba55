"""Fine-tunes RoBERTa on a two-class task, and reports accuracy, state size and peak memory.

    python benchmarks/finetune.py sst2-train.txt sst2-dev.txt galore

Each line of the files is a label, a space and a sentence. A process runs one method, so that the
peak is that method's alone, and prints one JSON object.
"""

import argparse
import json
import random
import time
from pathlib import Path

import torch
import transformers

import slimstep
from slimstep.cli.bench.timing import state_bytes
from slimstep.cli.common.formatting import note
from slimstep.cli.common.machine import peak_bytes, return_freed_memory

RATES = {"adamw": 3e-5, "slim": 3e-5, "galore": 5e-5, "apollo": 3e-5, "lora": 5e-4}
BATCH_SIZE = 32


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("train", type=Path)
    parser.add_argument("dev", type=Path)
    parser.add_argument("method", choices=RATES)
    parser.add_argument("--model", default="FacebookAI/roberta-base")
    parser.add_argument("--lr", type=float, help=f"by default {RATES}")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--bf16", action="store_true", help="train under autocast")
    return parser.parse_args()


def batches(path: Path, tokenizer) -> list[transformers.BatchEncoding]:
    """Batches of sentences of about one length, which need little padding, in random order."""
    rows = [line.split(" ", 1) for line in path.read_text("utf-8").splitlines()]
    random.shuffle(rows)
    rows.sort(key=lambda row: len(tokenizer.tokenize(row[1])))
    groups = [rows[first : first + BATCH_SIZE] for first in range(0, len(rows), BATCH_SIZE)]
    random.shuffle(groups)
    result = []
    for group in groups:
        batch = tokenizer([text for _, text in group], padding=True, return_tensors="pt")
        batch["labels"] = torch.tensor([int(label) for label, _ in group])
        result.append(batch)
    return result


def prepare(model, method: str, lr: float, rank: int):
    if method == "slim":
        return model, slimstep.Slim(model, lr=lr)
    if method == "galore":
        return model, slimstep.GaLoreAdamW(model, lr=lr, rank=rank, scale=4)
    if method == "apollo":
        return model, slimstep.APOLLOAdamW(model, lr=lr, rank=rank, scale=32)
    if method == "lora":
        import peft

        config = peft.LoraConfig(
            task_type="SEQ_CLS", r=rank, lora_alpha=2 * rank, target_modules="all-linear"
        )
        model = peft.get_peft_model(model, config)
    trained = [p for p in model.parameters() if p.requires_grad]
    return model, torch.optim.AdamW(trained, lr=lr, weight_decay=0, fused=True)


def main() -> None:
    args = parse_arguments()
    lr = RATES[args.method] if args.lr is None else args.lr
    return_freed_memory()
    transformers.set_seed(args.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    train, dev = batches(args.train, tokenizer), batches(args.dev, tokenizer)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(args.model)
    model, optimizer = prepare(model, args.method, lr, args.rank)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, len(train) // 10, len(train))

    started = time.perf_counter()
    model.train()
    for step, batch in enumerate(train, 1):
        with torch.autocast("cpu", torch.bfloat16, enabled=args.bf16):
            loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        note(f"step {step} of {len(train)}: loss {loss.item():.3f}")

    model.eval()
    with torch.no_grad():
        hits = torch.cat([model(**batch).logits.argmax(-1) == batch["labels"] for batch in dev])
    result = {
        "method": args.method,
        "lr": lr,
        "rank": None if args.method in ("adamw", "slim") else args.rank,
        "seed": args.seed,
        "bf16": args.bf16,
        "accuracy": hits.double().mean().item(),
        "state_bytes": state_bytes(optimizer),
        "peak_bytes": peak_bytes(torch.device("cpu")),
        "seconds": round(time.perf_counter() - started),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
