"""benchmarks/quality.py and study.py, which drive the command's training loop."""

import json
import math
import runpy
import sys
from pathlib import Path

import pytest
import torch

import study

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


@pytest.mark.parametrize("best", [0.25, 0.5, 1, 2, 4])
def test_the_studys_five_rates_have_the_best_inside(best):
    losses = {}
    for _ in range(5):
        rate = study.next_rate(losses, first=1)
        losses[rate] = abs(math.log(rate / best))
    assert len(losses) == 5 and best in losses and min(losses) < best < max(losses)


def test_the_study_draws_and_repeats_no_run(tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(study.MODELS, study.LARGER, None)  # So that the script's entry is removed.
    Path("text.txt").write_text("to be or not to be " * 20)
    flags = "--results runs.jsonl --plots plots --steps 2 --rates 2 --optimizers apollo-mini"
    monkeypatch.setattr(sys, "argv", ["study.py", "text.txt", "text.txt", *flags.split()])
    study.main()
    first = capsys.readouterr()
    study.main()
    assert capsys.readouterr() == (first.out, "")
    assert len(Path("runs.jsonl").read_text().splitlines()) == 4 + 2 + 3 * 2
    assert len(list(Path("plots").glob("study-*.png"))) == 3
