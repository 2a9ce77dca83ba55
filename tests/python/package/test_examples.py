"""Each example, at a tiny size."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import slimstep

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture
def figures(capsys, monkeypatch):
    """Runs an example, and returns the numbers that it prints after `word`."""

    def figures(script, word, *flags):
        monkeypatch.setattr(sys, "argv", [script, *map(str, flags)])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        lines = capsys.readouterr().out.splitlines()
        return [float(line.split()[1]) for line in lines if line.startswith(word)]

    return figures


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 50)
    return tmp_path / "text.txt"


def test_plain_loop_learns_across_its_checkpoint(figures):
    first, second = figures("plain_loop.py", "loss", "--steps", 40)
    assert second < first < 0.3


def test_trainer_learns(figures, text, tmp_path):
    pytest.importorskip("accelerate")
    (loss,) = figures("trainer.py", "loss", text, "--steps", 10, "--out", tmp_path)
    assert loss < 4


@pytest.mark.parametrize("optimizer", ["adamw", "galore", "apollo"])
def test_roberta_learns_a_word_that_decides_the_label(figures, tmp_path, optimizer):
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    words = tokenizers.models.WordLevel({"good": 0, "<pad>": 1, "bad": 2})
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="<pad>"
    ).save_pretrained(tmp_path)
    config = transformers.RobertaConfig(
        vocab_size=3,
        hidden_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=64,
    )
    transformers.RobertaModel(config).save_pretrained(tmp_path)
    (data := tmp_path / "rows.txt").write_text("1 good\n0 bad\n" * 16)
    flags = [data, data, "--model", tmp_path, "--optimizer", optimizer, "--epochs", 100]
    assert figures("roberta.py", "accuracy", *flags) == [1]


def test_a_cmake_project_elsewhere_finds_the_package_trains_and_resumes(text, tmp_path):
    def output(*command):
        done = subprocess.run([*map(str, command)], capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.splitlines()

    shutil.copytree(EXAMPLES / "libtorch", tmp_path / "source")
    output(
        "cmake", "-S", "source", "-B", "build", f"-DCMAKE_PREFIX_PATH={slimstep.cmake_prefix_path}"
    )
    output("cmake", "--build", "build")
    unbroken = output("build/train_text", text, "unbroken.pt", 20)
    resumed = [
        line for steps in (10, 20) for line in output("build/train_text", text, "b.pt", steps)
    ]
    assert resumed == unbroken and float(unbroken[-1].split()[-1]) < 2
