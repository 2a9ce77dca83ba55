"""`slimstep train --adaptive-batch`, and the warning about a fixed batch."""

import json
import re
import signal
from pathlib import Path

import pytest

from cli_fixtures import QUICK
from slimstep.cli import main

pytest.importorskip("transformers")
pytest.importorskip("rich")
pytestmark = pytest.mark.usefixtures("scratch_folder")


def test_the_batch_grows_and_is_shown(capsys):
    assert main(["train", *QUICK, "--adaptive-batch", "0.01", "--steps", "4", "--json"]) == 0
    out, err = capsys.readouterr()
    assert re.findall(r"batch (\d+), critical", err) == ["4", "8", "16", "32"]
    result = json.loads(out)
    assert (result["tokens"], result["last_batch"]) == (60 * 16, 32)
    assert result["critical_batch"] >= 1


def test_at_its_lower_bound_it_equals_accumulating(run):
    adaptive = run(*QUICK, "--adaptive-batch", "1000")
    assert adaptive["validation_loss"] == run(*QUICK, "--accumulate", "2")["validation_loss"]


@pytest.mark.parametrize("more", [[], ["--int8-weights"]], ids=["float", "int8"])
def test_a_resumed_run_equals_an_unbroken_one(run, during_step, more):
    flags = [*QUICK, "--adaptive-batch", "0.3", *more]
    unbroken = run(*flags)
    during_step(3, lambda: signal.raise_signal(signal.SIGINT))
    assert run(*flags, "--out", "broken", status=130)["steps_done"] == 3
    resumed = run("--resume", "broken")
    for key in ("validation_loss", "tokens", "last_batch", "critical_batch"):
        assert resumed[key] == unbroken[key]
    assert unbroken["last_batch"] > 4


@pytest.mark.parametrize(
    ("text", "warns"), [("a" * 999, True), (None, False)], ids=["flat", "varied"]
)
def test_only_a_batch_far_past_the_critical_one_gets_a_warning(capsys, text, warns):
    if text:
        Path("text.txt").write_text(text)
    assert main(["train", *QUICK, "--steps", "15", "--batch", "6", "--accumulate", "2"]) == 0
    out, err = capsys.readouterr()
    assert ("the critical batch size is about" in err) == warns
    assert "12 sequences; the critical size was about" in out


@pytest.mark.parametrize("flags", [["--accumulate", "2"], ["--step-in-backward"], ["0"]], ids=str)
def test_what_it_cannot_work_with_is_named(refusal, flags):
    assert flags[0] in refusal(*QUICK, "--adaptive-batch", *flags)
