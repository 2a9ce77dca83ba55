"""`slimstep plan`, and the check that `slimstep train` makes with it."""

import json
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

import slimstep
from helpers import allocated_peak
from slimstep._free_memory import free_bytes
from slimstep.cli.common import loss
from slimstep.cli.common.configs import outline
from slimstep.cli.common.errors import CommandError
from slimstep.cli.common.machine import DTYPES
from slimstep.cli.common.models import MODELS, from_config
from slimstep.cli.common.optimizers import OPTIMIZERS
from slimstep.cli.common.settings import Settings
from slimstep.cli.plan import activations, identical_layers
from slimstep.cli.plan.prediction import Predictor, Setup
from slimstep.cli.train import main as train
from slimstep.cli.train import preflight
from slimstep.cli.train.text import load_corpus
from slimstep.cli.train.training import Training

transformers = pytest.importorskip("transformers")
pytest.importorskip("rich")

GB = 10**9
SEVEN_B = Settings(model="llama-7b", batch=1, seq_len=256)
TINY = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 5,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_config(model_type, **values):
    Path("config.json").write_text(json.dumps({"model_type": model_type, **values}))


def model_of_config(dtype=torch.float32):
    return from_config(transformers.AutoConfig.from_pretrained("."), dtype).train()


def two_adamw_steps(batch, seq_len, make=model_of_config):
    model, tokens = make(), torch.zeros(batch, seq_len, dtype=torch.long)
    optimizer = slimstep.AdamW(model)
    for _ in range(2):
        with loss.returning_loss(model, tokens):
            model(input_ids=tokens).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    "chosen",
    [
        {"optimizer": "adamw"},
        {"optimizer": "galore", "accumulate": 2},
        {"optimizer": "apollo", "step_in_backward": True, "checkpoint_activations": True},
        {"optimizer": "apollo-mini", "step_in_backward": True, "int8_weights": True},
        {"optimizer": "slim", "accumulate": 2, "step_in_backward": True, "no_hold_gradients": True},
    ],
    ids=lambda chosen: "-".join(map(str, chosen.values())),
)
def test_peak_is_what_a_real_run_allocates(chosen):
    settings = Settings(steps=2, batch=4, **chosen)
    recipe, corpus = OPTIMIZERS[settings.optimizer], load_corpus(None, None, settings.seq_len)
    torch.set_num_threads(1)
    real = allocated_peak(
        lambda: list(Training(settings, recipe, corpus, torch.device("cpu")).remaining_steps())
    )
    setup = Setup(rank=recipe.default_rank(128), **chosen)
    predictor = Predictor(outline("small", settings.seq_len, torch.float32), settings.seq_len)
    assert predictor.predict(setup).peak(4) == pytest.approx(real, rel=0.05)


@pytest.mark.parametrize(
    ("model_type", "extra"),
    [("qwen2", {"tie_word_embeddings": True}), ("mixtral", {}), ("gpt2", {"attn_pdrop": 0})],
)
def test_other_architectures_are_predicted_from_their_config(plan, model_type, extra):
    write_config(model_type, **TINY, **extra, use_cache=False)

    result = plan("--model . --batch 3 --optimizer adamw")
    assert result["activations_traced"]
    real = allocated_peak(lambda: two_adamw_steps(3, 64))
    assert result["predictions"][0]["peak_bytes"] == pytest.approx(real, rel=0.05)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_large_vocabulary_costs_a_chunk_of_logits(plan, monkeypatch, dtype):
    monkeypatch.setattr(loss, "MOST_LOGITS", 100 * 8192)
    write_config("qwen2", **TINY | {"vocab_size": 8192, "num_hidden_layers": 1}, use_cache=False)

    (row,) = plan(f"--model . --batch 6 --optimizer adamw --dtype {dtype}")["predictions"]
    real = allocated_peak(lambda: two_adamw_steps(6, 64, partial(model_of_config, DTYPES[dtype])))
    assert row["peak_bytes"] == pytest.approx(real, rel=0.1)
    assert row["logits_bytes"] in (4 * 100 * 8192, 12 * 100 * 8192)
    assert row["embeddings_bytes"] == 2 * 8192 * 64 * DTYPES[dtype].itemsize


def test_the_lora_row_is_what_peft_allocates(plan):
    peft = pytest.importorskip("peft")
    write_config("llama", **TINY, use_cache=False)

    def with_lora():
        config = peft.LoraConfig(r=16, target_modules="all-linear")
        return peft.get_peft_model(model_of_config(), config).base_model.model

    real = allocated_peak(lambda: two_adamw_steps(3, 64, with_lora))
    assert plan("--model . --batch 3")["lora"]["peak_bytes"] == pytest.approx(real, rel=0.05)


def test_on_a_cpu_attention_with_dropout_stores_its_scores():
    write_config("gpt2", **TINY, use_cache=False)

    predictor = Predictor(outline(".", 256, torch.float32), 256, on_cpu=True)
    predicted = predictor.predict(Setup("adamw", None)).peak(1)
    assert predicted == pytest.approx(allocated_peak(lambda: two_adamw_steps(1, 256)), rel=0.05)


@pytest.mark.parametrize("flags", ["", "--step-in-backward --checkpoint-activations"])
def test_skipping_identical_layers_does_not_change_the_answer(plan, monkeypatch, flags):
    write_config("llama", **TINY)
    flags += " --model config.json --optimizer galore --batch 1 --seq-len 16 --memory 2GB"
    quick = plan(flags)
    monkeypatch.setattr(identical_layers, "_longest_run", lambda model: [])
    assert quick["activations_traced"]
    assert plan(flags) == quick


def test_a_model_that_cannot_be_traced_gets_a_formula_and_says_so(plan, command, monkeypatch):
    flags = "--model llama-60m --optimizer adamw"
    traced = plan(flags)["predictions"][0]["activations_bytes"]
    monkeypatch.setattr(activations, "_trace", None)
    assert "rough guess" in command(f"plan {flags}")[1]
    assert plan(flags)["predictions"][0]["activations_bytes"] == pytest.approx(traced, rel=0.1)


def test_13b_fits_an_80_gib_card_under_ddp_with_apollo_mini_and_not_with_adamw(plan):
    result = plan(
        "--model llama-13b --dtype bf16 --batch 1 --seq-len 256 --ddp --memory 80GiB "
        "--optimizer adamw apollo-mini"
    )
    (fit,) = result["fits"]
    assert (fit["optimizer"], fit["flags"]) == ("apollo-mini", [])
    assert fit["gradients_bytes"] == 2 * 2 * result["parameters"]


def test_the_largest_batch_fits_and_one_more_does_not(plan):
    flags = "--model small --optimizer apollo --memory 1100MB"
    largest = plan(flags)["predictions"][0]["largest_batch"]
    assert plan(f"{flags} --batch {largest}")["fits"][0]["flags"] == []
    assert plan(f"{flags} --batch {largest + 1}")["fits"][0]["flags"] != []


def test_the_printed_code_builds_the_optimizer_that_was_planned(plan):
    fits = plan(
        "--model small --memory 2GB --int8-weights --step-in-backward --checkpoint-activations "
        "--accumulate 2 --rank 8"
    )["fits"]
    assert [fit["optimizer"] for fit in fits] == list(OPTIMIZERS)
    for fit in fits:
        names = {"slimstep": slimstep, "model": outline("small", 64, torch.float32)}
        exec("\n".join(fit["code"]), names)
        report = names["opt"].memory_report()
        assert report.state_bytes == fit["state_bytes"]
        assert report.renewal_gradient_bytes == fit["gradients_bytes"]


def test_the_summary_says_that_it_predicts_and_when_nothing_fits(command):
    status, out, _ = command("plan --model small --memory 1MB --optimizer adamw")
    assert (status, out.startswith("Predicted"), "Nothing fits" in out) == (0, True, True)


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--seq-len 16 --memory 1100MB", "smaller --model"),
        ("--seq-len 16 --memory 1150MB", "--dtype bf16"),
        ("--seq-len 8192 --memory 1300MB --dtype bf16", "--seq-len"),
    ],
)
def test_where_nothing_fits_it_names_a_change_that_helps(plan, flags, advice):
    flags = f"--model llama-60m --batch 1 --optimizer slim {flags}"
    remedy = plan(flags)["remedy"]
    assert advice in remedy and ("--seq-len" in remedy) == ("8192" in flags)
    if remedy.startswith("it would fit with"):
        assert plan(flags + remedy.removeprefix("it would fit with"))["fits"][0]["flags"]


@pytest.mark.parametrize(
    ("flags", "config", "cause"),
    [
        ("--model llama-8b", None, "llama-7b"),
        ("--model missing.json", None, "not a preset"),
        ("--model .", None, "no config.json"),
        ("--model config.json", "{", "cannot read"),
        ("--model config.json", "[]", "cannot read"),
        ("--model config.json", '{"model_type": "vit"}', "causal language model"),
        ("--model config.json", '{"model_type": "llama", "vocab_size": -1}', "config.json"),
        ("--model small --memory 24", None, "24GB"),
        ("--model small --memory 0GB", None, "24GB"),
        ("--model small --ddp --step-in-backward", None, "--ddp"),
        ("--model small --no-hold-gradients", None, "--step-in-backward"),
        ("--model small --optimizer adamw --rank 4", None, "--rank 4"),
    ],
)
def test_bad_input_gets_one_line(command, flags, config, cause):
    if config:
        Path("config.json").write_text(config)
    status, out, err = command(f"plan {flags}")
    assert (status != 0, out, len(err.splitlines())) == (True, "", 1), err
    assert cause in err


def test_train_refuses_before_it_builds_the_model(command, monkeypatch):
    monkeypatch.setattr(train, "free_bytes", lambda device: 10 * GB)
    monkeypatch.setattr(train, "Training", None)
    status, out, err = command("train --model llama-7b --batch 1 --seq-len 256 --out run")
    assert (status, out, len(err.splitlines())) == (1, "", 1)
    assert re.search("with --dtype bf16 --step-in-backward .*--no-memory-check", err)
    assert not Path("run").exists()


def test_the_check_can_be_overridden(command, monkeypatch):
    monkeypatch.setattr(train, "free_bytes", lambda device: 1)
    assert command("train --steps 1 --batch 1")[0] == 1
    assert command("train --steps 1 --batch 1 --no-memory-check")[0] == 0


def test_a_near_miss_only_warns(capsys):
    galore = replace(
        SEVEN_B, optimizer="galore-8bit", rank=1024, dtype="bf16", step_in_backward=True
    )
    preflight.require_fit(galore, 21 * GB)
    assert "may run out of memory" in capsys.readouterr().err


def test_a_batch_that_is_too_large_is_named():
    with pytest.raises(CommandError, match=r"--batch \d+ "):
        preflight.require_fit(Settings(rank=1, batch=100_000), GB)


def test_a_small_run_is_not_traced(monkeypatch):
    monkeypatch.setattr(preflight, "outline", None)
    preflight.require_fit(Settings(rank=1), GB)


@pytest.mark.parametrize("model", ["small", "llama-350m"])
def test_the_bound_that_skips_the_prediction_is_above_it(model):
    predictor = Predictor(outline(model, 64, torch.float32), 64)
    prediction = predictor.predict(Setup("galore", MODELS[model].hidden, accumulate=2))
    for batch in (1, 1000):
        assert prediction.peak(batch) < preflight.upper_bound(Settings(model=model, batch=batch))


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {}, 8192),
        (
            "0::/a/b",
            {
                "a/b/memory.max": "max",
                "a/memory.max": "5000",
                "a/memory.current": "3000",
                "a/memory.stat": "anon 2500\ninactive_file 500",
            },
            2500,
        ),
        (
            "4:memory:/docker/unseen",
            {
                "memory/memory.limit_in_bytes": "5000",
                "memory/memory.usage_in_bytes": "3000",
                "memory/memory.stat": "total_active_file 100",
            },
            2100,
        ),
    ],
    ids=["no limit", "v2 parent", "v1 container"],
)
def test_free_memory_obeys_the_cgroup(tmp_path, membership, files, expected):
    assert free_bytes(torch.device("cpu"), tmp_path) is None
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files |= {"proc/meminfo": "MemAvailable: 8 kB", "proc/self/cgroup": membership}
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text + "\n")
    assert free_bytes(torch.device("cpu"), tmp_path) == expected
