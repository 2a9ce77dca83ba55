"""Writes a folder of checkpoints with the slimstep that is installed. See README.md."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from tokenizers import Tokenizer, models
from torch.distributed.checkpoint.state_dict import get_state_dict

import released_runs as runs
import slimstep

HERE = Path(__file__).resolve().parent


def write_optimizers(folder):
    folder.mkdir()
    for name in runs.OPTIMIZERS:
        model, opt = runs.start(name)
        runs.take_steps(model, opt, runs.SAVED_STEPS)
        path = folder / f"{name}.pt"
        torch.save({"model": model.state_dict(), "optimizer": opt.state_dict()}, path)
        if name == "int8-qapollo":
            torch.save((model, opt), folder / "pickled.pt")
        runs.take_steps(model, opt, runs.LATER_STEPS)
        torch.save(torch.load(path) | {"later": runs.weights(model)}, path)


def write_distributed(folder):
    """By the recipe of docs/distributed.md, from the runs that `write_optimizers` finishes."""
    for name in runs.DISTRIBUTED:
        model, opt = runs.start(name)
        runs.take_steps(model, opt, runs.SAVED_STEPS)
        dcp.save({"optimizer": get_state_dict(model, opt)[1]}, checkpoint_id=folder / name)


def write_radius(path):
    model, opt, radius = parts = runs.start_radius()
    runs.take_radius_steps(model, opt, runs.SAVED_STEPS)
    torch.save({"parts": [part.state_dict() for part in parts]}, path)
    runs.take_radius_steps(model, opt, runs.LATER_STEPS)
    later = {"later": runs.weights(model), "bytes_sent": radius.bytes_sent}
    torch.save(torch.load(path) | later, path)


def write_sampler(path):
    parts = runs.start_sampler()
    runs.take_sampled_steps(*parts, runs.SAVED_STEPS)
    torch.save({"parts": [part.state_dict() for part in parts]}, path)
    counts = runs.take_sampled_steps(*parts, runs.LATER_STEPS)
    torch.save(torch.load(path) | {"later": runs.weights(parts[0]), "counts": counts}, path)


def write_parts(path, start, take_steps):
    parts = start()
    take_steps(*parts, runs.SAVED_STEPS)
    torch.save({"parts": [part.state_dict() for part in parts]}, path)
    take_steps(*parts, runs.LATER_STEPS)
    torch.save(torch.load(path) | {"later": runs.weights(parts[0])}, path)


def command(line, ranks=1):
    torchrun = f"-m torch.distributed.run --standalone --nproc-per-node {ranks}" * (ranks > 1)
    words = [sys.executable, *f"{torchrun} -m slimstep {line} --json".split()]
    return json.loads(subprocess.check_output(words))


def write_source(folder):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 16}
    config = transformers.LlamaConfig(
        intermediate_size=128, bos_token_id=0, eos_token_id=0, **sizes
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    vocabulary = {token: index for index, token in enumerate(["<end>", "<unk>", *" 0123456789"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", unk_token="<unk>"
    ).save_pretrained(folder)


def write_train(folder):
    Path("text.txt").write_text(" ".join(str(number**2) for number in range(300)))
    write_source("source")
    shutil.copytree("source", folder / "source")
    shutil.copy("text.txt", folder)
    for name, (ranks, flags) in runs.TRAIN_RUNS.items():
        run = Path(name)
        command(
            f"train --text text.txt --steps 3 --batch 4 --seq-len 16 --out {run} {flags}", ranks
        )
        before = runs.train_weights(run)
        only_the_run = shutil.ignore_patterns("*.json", "*.safetensors")
        shutil.copytree(run, folder / name, ignore=only_the_run)
        loss = command(f"train --resume {run} --steps 6", ranks)["validation_loss"]
        later = {"before": before, "later": runs.train_weights(run), "validation_loss": loss}
        torch.save(later, folder / f"{name}.pt")


def write_temporal(folder):
    folder.mkdir()
    rows = [
        f"n{i * i % 11},n{(i * i % 11 + i % 2 + 1) % 13},{60 * i},{i % 5}\n" for i in range(200)
    ]
    Path("events.csv").write_text("source,destination,time,amount\n" + "".join(rows))
    shutil.copy("events.csv", folder)
    # An epoch is three steps.
    command("temporal events.csv --out run --epochs 1 --batch 47 --width 8 --neighbours 3")
    shutil.copy("run/temporal.pt", folder)
    likeliest = command("temporal events.csv --resume run --next n3")["next"]
    command("temporal events.csv --resume run --epochs 2")
    later = torch.load("run/temporal.pt")["trainer"]["model"]
    torch.save({"next": likeliest, "later": later}, folder / "later.pt")


def write_libtorch(folder):
    folder.mkdir()
    prefix = f"-DCMAKE_PREFIX_PATH={slimstep.cmake_prefix_path}"
    subprocess.run(["cmake", "-S", HERE, "-B", "build", prefix], check=True)
    subprocess.run(["cmake", "--build", "build"], check=True)
    subprocess.run(["build/write_libtorch", folder], check=True)


WRITERS = {
    "optimizers": write_optimizers,
    "distributed": write_distributed,
    "radius.pt": write_radius,
    "sampler.pt": write_sampler,
    "train": write_train,
    "temporal": write_temporal,
    "libtorch": write_libtorch,
} | {
    f"{name}.pt": partial(write_parts, start=start, take_steps=take_steps)
    for name, (start, take_steps) in runs.SINCE_0_2.items()
}

if __name__ == "__main__":
    out = Path(sys.argv[1]).resolve()
    out.mkdir()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name in sys.argv[2:] or WRITERS:
            WRITERS[name](out / name)
    dist.destroy_process_group()
