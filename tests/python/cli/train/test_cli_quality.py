"""benchmarks/quality.py and study.py, which drive the command's training loop."""

import json
import math
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import study
import study_setups
import tuning
from slimstep.cli.common.errors import CommandError

pytest.importorskip("transformers")

SCRIPT = Path(__file__).parents[4] / "benchmarks" / "quality.py"


def test_the_benchmark_goes_on_where_it_stopped(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    Path("text.txt").write_text("to be or not to be " * 20)
    results = Path("results.jsonl")

    def benchmark(seeds):
        flags = f"--results {results} --steps 2 --optimizers adamw torch-adamw --seeds {seeds}"
        monkeypatch.setattr(sys, "argv", ["quality.py", "text.txt", "text.txt", *flags.split()])
        runpy.run_path(str(SCRIPT), run_name="__main__")

    benchmark("0")
    first = results.read_text()
    results.write_text(first + '{"run": {"cut of')
    benchmark("0 1")

    lines = results.read_text().splitlines()
    old, new = ([json.loads(line) for line in part] for part in (lines[:2], lines[3:]))
    assert [record["run"]["seed"] for record in old + new] == [0, 0, 1, 1]
    mean = (old[0]["validation_loss"] + new[0]["validation_loss"]) / 2
    assert capsys.readouterr().out.splitlines()[-2].split()[:2] == ["adamw", f"{mean:.3f}"]


@pytest.mark.parametrize("best", [(1, 1), (8, 1), (0.25, 9), (4, 1 / 3)])
def test_the_search_follows_a_ridge_to_a_best_whose_neighbours_it_has_tried(best):
    def loss(rates):
        across, down = math.log2(rates.matrices / best[0]), math.log(rates.rest / best[1], 3)
        return across**2 + down**2 - 0.5 * across * down

    losses = tuning.search(loss, tuning.Rates(1, 1))
    lr, rest = min(losses, key=losses.get)
    assert (lr, rest) == pytest.approx(best, rel=1e-2)
    for beside in [(lr * 2, rest), (lr / 2, rest), (lr, rest * 3), (lr, rest / 3)]:
        assert any(it == pytest.approx(beside, rel=1e-2) for it in losses)


def test_a_single_pass_has_no_target_twice_and_refuses_a_short_text():
    corpus = study_setups.SinglePass(torch.arange(8 * 12 + 1), torch.arange(9), "")
    batches = [next(corpus.training_batches(0, step, range(4), 4, 8)) for step in range(3)]
    assert sorted(torch.cat(batches)[:, 1:].flatten().tolist()) == list(range(1, 97))
    with pytest.raises(CommandError, match="only 97 tokens"):
        next(corpus.training_batches(0, 3, range(4), 4, 8))


@torch.compiler.set_stance("force_eager")
def test_the_study_draws_and_repeats_no_run(tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(study.MODELS, "llama-5m", None)  # So that the script's entry is removed.
    monkeypatch.setattr(study, "LARGER", study.Llama(32, 64, heads=2, layers=1, vocabulary=300))
    monkeypatch.setattr(study, "SEEDS", 2)
    monkeypatch.setattr(study, "TRIAL_STEPS", 2)
    monkeypatch.setattr(study, "search", lambda loss_at, first: {first: loss_at(first)})
    for part, settings in list(study.SETTINGS.items()):
        steps = 6 if part == "batches" else 2
        monkeypatch.setitem(study.SETTINGS, part, replace(settings, steps=steps, seq_len=8))
    Path("text.txt").write_text(" ".join(str(number**2) for number in range(2000)))
    flags = "text.txt text.txt text.txt --results runs.jsonl --plots plots --optimizers slim"
    monkeypatch.setattr(sys, "argv", ["study.py", *flags.split(), "torch-muon"])
    study.main()
    first, recorded = capsys.readouterr(), Path("runs.jsonl").read_text()
    study.main()
    assert capsys.readouterr().out == first.out and Path("runs.jsonl").read_text() == recorded
    assert [first.out.count(name) for name in ("slim", "torch-muon", "adaptive")] == [2, 2, 1]
    assert {it.name for it in Path("plots").iterdir()} == {"study-small.png", "study-larger.png"}
