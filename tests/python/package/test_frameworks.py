"""The recipes for TRL and Lightning at a tiny size, and `slimstep stand-in`."""

import csv
import runpy
import subprocess
import sys

import pytest
import torch

import slimstep

transformers = pytest.importorskip("transformers")

from tiny_model import RECIPES, check_trainer_runs, save_tiny_model  # noqa: E402

pytestmark = pytest.mark.slow


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    model = save_tiny_model(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")

    def recipe(script, flags):
        monkeypatch.setattr(sys, "argv", [script, f"--model={model}", "--lr=1e-2", *flags.split()])
        runpy.run_path(str(RECIPES / script), run_name="__main__")

    return recipe


def test_trl_trains_saves_and_resumes(recipe):
    recipe("trl_sft.py", "--out unbroken")
    recipe("trl_sft.py", "--out resumed --resume unbroken/checkpoint-10")
    check_trainer_runs("unbroken", "resumed", "row_averages")


def test_trainers_autocast_keeps_no_copy_of_the_weights(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(save_tiny_model(tmp_path))
    seen = []
    model.lm_head.register_forward_hook(
        lambda *_: seen.append(
            (torch.is_autocast_enabled("cpu"), torch.is_autocast_cache_enabled())
        )
    )
    args = transformers.TrainingArguments(
        tmp_path, max_steps=1, bf16=True, use_cpu=True, save_strategy="no"
    )
    ours = slimstep.hf.optimizer_cls_and_kwargs(args, slimstep.Slim, in_backward=True)
    rows = [{"input_ids": [4, 5], "labels": [4, 5]}]
    transformers.Trainer(model, args, train_dataset=rows, optimizer_cls_and_kwargs=ours).train()
    assert seen == [(True, False)]


@pytest.mark.parametrize(("mode", "steps"), [("", 12), ("--in-backward", 32)])
def test_lightning_trains_saves_and_resumes(recipe, mode, steps):
    # An epoch is 16 micro-batches, so its last accumulation is a short one.
    recipe("lightning_module.py", f"--out unbroken {mode}")
    recipe("lightning_module.py", f"--out resumed --resume unbroken/epoch=0.ckpt {mode}")
    unbroken, resumed = (torch.load(f"{it}/epoch=1.ckpt") for it in ("unbroken", "resumed"))
    torch.testing.assert_close(resumed["state_dict"], unbroken["state_dict"], rtol=0, atol=0)
    assert {it["step"] for it in unbroken["optimizer_states"][0]["state"].values()} == {steps}
    with open("unbroken/lightning_logs/version_0/metrics.csv") as file:
        first, second = (float(row["loss"]) for row in csv.DictReader(file))
    assert second < 0.8 * first


def stand_in(*program):
    command = [sys.executable, "-m", "slimstep", "stand-in", *program]
    return subprocess.run(command, capture_output=True, text=True)


def test_stand_in_gives_trainer_our_classes_and_their_metadata(tmp_path):
    program = f"""
import importlib.metadata, sys, torch, transformers
for name in ("apollo", "galore"):
    args = transformers.TrainingArguments(
        {str(tmp_path)!r}, optim=name + "_adamw", optim_target_modules="all-linear"
    )
    model = torch.nn.Sequential(torch.nn.Linear(8, 8))
    cls, options = transformers.Trainer.get_optimizer_cls_and_kwargs(args, model)
    print(type(cls(**options)).__module__, importlib.metadata.version(name + "_torch"))
sys.exit(int(sys.argv[-1]))
"""
    done = stand_in(sys.executable, "-c", program, "--json", "7")
    assert done.stdout.splitlines() == ["slimstep._optimizers 1.0+slimstep"] * 2, done.stderr
    assert done.returncode == 7


def test_stand_in_names_a_program_that_it_cannot_run(command):
    assert "give a program" in command("stand-in")[2]
    assert "cannot run no-such-program" in command("stand-in no-such-program")[2]
