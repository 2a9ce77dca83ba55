"""What the tests of the commands share. conftest.py makes the fixtures known."""

import json
from pathlib import Path

import pytest

from slimstep.cli import main
from slimstep.cli.train.training import Training

QUICK = ["--text", "text.txt", "--steps", "6", "--batch", "2", "--seq-len", "16"]
SAVERS = ["--step-in-backward", "--checkpoint-activations"]


@pytest.fixture
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(" ".join(str(number**2) for number in range(200)))


@pytest.fixture
def run(capsys):
    def run(*flags, status=0):
        assert main(["train", *flags, "--json"]) == status
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def refusal(capsys):
    """The message of a run that must stop with one line, so before it announces anything."""

    def refusal(*flags):
        try:
            status = main(["train", *flags, "--json"])
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        assert (status != 0, out, len(err.splitlines())) == (True, "", 1), err
        return err

    return refusal


@pytest.fixture
def during_step(monkeypatch):
    """Calls `action` in the middle of the given step of any run, before its update.

    Once, however many micro-batches the step has: a second Ctrl-C would mean "stop at once".
    """

    def arrange(step, action):
        loss_of, acted_in = Training._loss, []

        def loss_with_action(self, windows):
            if self.step + 1 == step and not any(it is self for it in acted_in):
                acted_in.append(self)
                action()
            return loss_of(self, windows)

        monkeypatch.setattr(Training, "_loss", loss_with_action)

    return arrange


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(line):
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return command


@pytest.fixture
def plan(command):
    def plan(flags):
        status, out, err = command(f"plan {flags} --json")
        assert status == 0, err
        return json.loads(out)

    return plan
