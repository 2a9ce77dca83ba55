"""`slimstep train`: results, checkpoints, plots, and one line for each bad input."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from cli_fixtures import QUICK, SAVERS
from slimstep.cli import main
from slimstep.cli.common import files
from slimstep.cli.common.optimizers import OPTIMIZERS
from slimstep.cli.train import chart, checkpoint
from slimstep.cli.train import main as train
from slimstep.cli.train.training import Training

transformers = pytest.importorskip("transformers")
pytest.importorskip("rich")
pytestmark = pytest.mark.usefixtures("scratch_folder")


def test_sixty_steps_learn_the_built_in_text(run):
    result = run("--steps", "60")
    assert result["validation_loss"] < 3.5
    assert result["optimizer"] == "apollo-mini"
    assert result["parameters"] == 461_440
    assert 0 < result["state_bytes"] < result["adamw_state_bytes"] / 4
    assert result["peak_bytes"] > 50e6
    assert os.listdir() == ["text.txt"]


def test_the_summary_names_loss_state_kernels_and_files_as_they_are(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    Path("text.txt").rename("[bold]:smile:.txt")
    assert main(["train", *QUICK, "--text", "[bold]:smile:.txt", "--out", "[/red]"]) == 0
    out, err = capsys.readouterr()
    assert all(part in out for part in ("Validation loss", "of AdamW's", "[/red]"))
    assert all(part in err for part in ("[bold]:smile:.txt", " kernels", "6/6", "tokens/s"))


@pytest.mark.parametrize(
    ("optimizer", "dtype"), [(name, "fp32") for name in OPTIMIZERS] + [("apollo-mini", "bf16")]
)
def test_resuming_gives_the_bits_of_an_unbroken_run(run, during_step, optimizer, dtype):
    flags = [*QUICK, "--optimizer", optimizer, "--dtype", dtype, "--seed", "5"]
    unbroken = run(*flags, "--out", "unbroken")
    during_step(3, lambda: signal.raise_signal(signal.SIGINT))
    stopped = run(*flags, "--out", "broken", status=130)
    assert (stopped["steps_done"], stopped["interrupted"]) == (3, True)

    assert run("--resume", "broken")["validation_loss"] == unbroken["validation_loss"]
    expected, actual = torch.load("unbroken/checkpoint.pt"), torch.load("broken/checkpoint.pt")
    torch.testing.assert_close(actual["model"], expected["model"], rtol=0, atol=0)


def test_embeddings_the_head_and_vectors_have_a_rate_of_their_own(run):
    def moved(name, *rates):
        run(*QUICK, "--optimizer", "slim", *rates, "--out", name)
        end = torch.load(f"{name}/checkpoint.pt")["model"]
        return {"proj" in key for key in end if not end[key].equal(start[key])}

    run(*QUICK, "--lr", "0", "--out", "start")
    start = torch.load("start/checkpoint.pt")["model"]
    assert moved("matrices", "--embedding-lr", "0") == {True}
    assert moved("rest", "--lr", "0", "--embedding-lr", "0.01") == {False}
    assert run(*QUICK, "--optimizer", "slim", "--lr", "0.001")["embedding_lr"] == 0.01


def test_max_grad_norm_clips_as_torch_does_and_may_be_added_on_resuming(run, monkeypatch):
    flags = [*QUICK, "--optimizer", "slim"]
    unclipped = run(*flags, "--out", "run")["training_loss"]
    clipped = run(*flags, "--max-grad-norm", "0.5")["training_loss"]
    assert run("--resume", "run", "--steps", "7", "--max-grad-norm", "2")["max_grad_norm"] == 2
    gradients = Training._gradients

    def clipping(self, sequences):
        loss = gradients(self, sequences)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        return loss

    monkeypatch.setattr(Training, "_gradients", clipping)
    assert clipped == pytest.approx(run(*flags)["training_loss"], abs=1e-4)
    assert clipped != pytest.approx(unclipped, abs=1e-2)


def test_int8_weights_learn_and_resume_with_the_same_bits(run, during_step, monkeypatch):
    monkeypatch.setattr("slimstep.cli.train.interrupt._ECHO_SECONDS", 0)  # As on a slow machine.
    flags = [*QUICK, "--int8-weights", "--accumulate", "2", "--dtype", "bf16", *SAVERS]
    unbroken = run(*flags, "--out", "unbroken")
    assert unbroken["validation_loss"] < 4.5
    during_step(3, lambda: signal.raise_signal(signal.SIGINT))
    assert run(*flags, "--out", "broken", status=130)["steps_done"] == 3
    run("--resume", "broken")
    expected, actual = (torch.load(f"{it}/checkpoint.pt")["model"] for it in ("unbroken", "broken"))
    name = "model.layers.0.mlp.up_proj.weight"
    assert actual[name].codes.equal(expected[name].codes)
    assert all(actual[key].equal(expected[key]) for key in expected)


@pytest.mark.parametrize("savers", [[], SAVERS], ids=["plain", "savers"])
def test_accumulating_equals_one_larger_batch(run, savers):
    whole = run(*QUICK, "--optimizer", "galore", "--batch", "6")
    parts = run(*QUICK, "--optimizer", "galore", "--accumulate", "3", *savers)
    assert parts["training_loss"] == pytest.approx(whole["training_loss"], rel=1e-3)


def test_sigterm_without_out_saves_and_says_how_to_go_on(run, during_step, capsys):
    handler = signal.getsignal(signal.SIGTERM)
    during_step(2, lambda: signal.raise_signal(signal.SIGTERM))
    assert main(["train", *QUICK]) == 143
    assert signal.getsignal(signal.SIGTERM) == handler
    saved = capsys.readouterr().out.split("--resume ")[1].strip()
    assert torch.load(saved)["step"] == 2
    assert run("--resume", saved)["steps_done"] == 6


def test_a_crash_leaves_the_last_periodic_checkpoint(during_step, monkeypatch):
    monkeypatch.setattr(train, "CHECKPOINT_SECONDS", 0.0)
    during_step(4, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        main(["train", *QUICK, "--out", "run"])
    assert torch.load("run/checkpoint.pt")["step"] == 3


def test_a_full_disk_leaves_the_previous_checkpoint_whole(run, monkeypatch, capsys):
    run(*QUICK, "--out", "run")

    def save_half(contents, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch, "save", save_half)
    assert main(["train", "--resume", "run", "--steps", "7"]) == 1
    assert "No space left" in capsys.readouterr().err.splitlines()[-1]
    assert os.listdir("run") == ["checkpoint.pt"]
    assert torch.load("run/checkpoint.pt")["step"] == 6


def test_a_run_resumes_with_more_steps_and_a_moved_text(run):
    run(*QUICK, "--out", "run")
    Path("text.txt").rename("moved.txt")
    assert run("--out", "run", "--resume", "--text", "moved.txt", "--steps", "8")["steps_done"] == 8


def test_resuming_refuses_what_conflicts_with_the_checkpoint(run, refusal):
    run(*QUICK, "--out", "run")
    assert "--batch 3 (the checkpoint has 2)" in refusal("--resume", "run", "--batch", "3")
    assert "has apollo-mini" in refusal("--resume", "run", "--optimizer", "adamw")
    assert "at step 6" in refusal("--resume", "run", "--steps", "5")
    Path("text.txt").write_text("another text " * 50)
    assert "text.txt is not the text" in refusal("--resume", "run")


def test_resuming_refuses_a_file_that_it_cannot_use(run, refusal):
    run(*QUICK, "--out", "run")
    saved = torch.load("run/checkpoint.pt")
    Path("cut.pt").write_bytes(Path("run/checkpoint.pt").read_bytes()[:100_000])
    torch.save({**saved, "format_version": checkpoint.FORMAT_VERSION + 1}, "newer.pt")
    torch.save({**saved, "model": {}}, "hollow.pt")
    torch.save(saved["model"], "weights.pt")
    assert "cut.pt is cut off" in refusal("--resume", "cut.pt")
    assert "upgrade" in refusal("--resume", "newer.pt")
    assert "hollow.pt" in refusal("--resume", "hollow.pt")
    assert "weights.pt is not a checkpoint" in refusal("--resume", "weights.pt")


def test_another_run_is_never_overwritten(run, refusal):
    run(*QUICK, "--out", "first")
    run(*QUICK, "--out", "second")
    assert "first already holds a run" in refusal(*QUICK, "--out", "first")
    assert "first already holds a run" in refusal("--resume", "second", "--out", "first")
    with files.claim(Path("busy/checkpoint.pt"), None):
        assert "another run is using busy" in refusal(*QUICK, "--out", "busy")


@pytest.mark.parametrize("flag", ["--text", "--valid-text"])
@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (b" \r\n" * 99, "empty"),
        (b"sixteen bytes...", "too short"),
        (bytes(range(256)), "binary"),
        (("words\n" * 2000 + "café").encode("cp1252"), "line 2001 is not UTF-8"),
        (b"words\n" * 9 + bytes(99), "line 10 has a NUL"),
    ],
    ids=["missing", "empty", "blank", "short", "binary", "cp1252", "nul"],
)
def test_a_bad_text_is_named(refusal, flag, contents, cause):
    if contents is not None:
        Path("bad.txt").write_bytes(contents)
    message = refusal(*QUICK, flag, "bad.txt", "--out", "run")
    assert "bad.txt" in message and cause in message
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--steps 0", "--steps: '0'"),
        ("--batch 1.5", "--batch: '1.5'"),
        ("--seed 99999999999999999999", "--seed"),
        ("--lr nan", "--lr: 'nan'"),
        ("--lr -1", "--lr: '-1'"),
        ("--optimizer adam", "apollo-mini"),
        ("--optimizer adamw --rank 4", "projects nothing"),
        ("--rank 4", "always has rank 1"),
        ("--device mps", "--device mps"),
        ("--device cuda:99", "--device cuda:99 is not available"),
        ("--out text.txt", "is a file"),
        ("--out text.txt/run", "cannot write to text.txt/run"),
        ("--plot loss", "must end in"),
        ("--model llama-8b", "llama-7b"),
        ("--model text.txt", "is a file"),
        ("--field body", "text.txt line 1 is not JSON"),
        ("--resume", "needs the run's folder"),
        ("--resume nowhere", "nowhere: No such file"),
    ],
)
def test_a_bad_flag_is_named(refusal, flags, cause):
    assert cause in refusal(*QUICK, *flags.split())


def test_a_loss_that_is_not_finite_ends_the_run_unsaved(monkeypatch, capsys):
    loss_of = Training._loss
    monkeypatch.setattr(Training, "_loss", lambda *args: loss_of(*args) + torch.inf)
    assert main(["train", *QUICK, "--out", "run", "--json"]) == 1
    out, err = capsys.readouterr()
    assert out == "" and "the loss is inf at step 1" in err
    assert os.listdir("run") == []


def test_without_the_train_extra_help_works_and_training_says_what_to_install():
    script = (
        "import runpy, sys\n"
        "sys.modules.update(transformers=None, rich=None)\n"
        "for sys.argv[1:] in (['train', '--help'], ['train']):\n"
        "    try: runpy.run_module('slimstep', run_name='__main__')\n"
        "    except SystemExit as stop: print('status', stop.code)\n"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "--valid-text" in done.stdout
    assert done.stdout.splitlines()[-2:] == ["status 0", "status 1"]
    assert done.stderr.splitlines()[-1].endswith("pip install transformers rich")


@pytest.fixture
def figures(monkeypatch):
    """Every figure that is drawn."""
    pytest.importorskip("matplotlib")
    drawn, draw = [], chart.figure
    monkeypatch.setattr(chart, "figure", lambda *args: drawn.append(draw(*args)) or drawn[-1])
    return drawn


def test_the_plot_of_a_resumed_run_has_every_step(run, during_step, figures):
    unbroken = run(*QUICK, "--plot", "new/folder/loss.png")
    assert Path(unbroken["plot"]).read_bytes().startswith(b"\x89PNG")
    during_step(3, lambda: signal.raise_signal(signal.SIGINT))
    run(*QUICK, "--out", "run", status=130)
    run("--resume", "run", "--plot", "run/loss.pdf")
    whole, resumed = ([list(line.get_ydata()) for line in it.axes[0].lines] for it in figures)
    assert resumed == whole
    assert (len(whole[0]), whole[0][-1]) == (6, unbroken["training_loss"])
    assert whole[-1] == [unbroken["validation_loss"]]


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_name_in_the_title_stays_text(run):
    matplotlib = pytest.importorskip("matplotlib")
    name = r"$5_{ \\oops$ <b>& 日本.txt"
    Path("text.txt").rename(name)
    with matplotlib.rc_context({"text.usetex": True}):
        run(*QUICK, "--text", name, "--plot", "loss.svg")
    assert f"small on {name}" in ElementTree.parse("loss.svg").getroot().itertext()


def test_a_plot_that_cannot_be_drawn_is_refused_before_training(refusal, monkeypatch):
    pytest.importorskip("matplotlib")
    Path("folder.png").mkdir()
    assert "Is a directory" in refusal(*QUICK, "--plot", "folder.png")
    assert "Not a directory" in refusal(*QUICK, "--plot", "text.txt/loss.png")
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "pip install matplotlib" in refusal(*QUICK, "--plot", "loss.png")
