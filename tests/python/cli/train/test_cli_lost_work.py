"""A run's work outlasts signals and failing folders, and damaged files are never resumed from."""

import errno
import io
import os
import pickle
import shutil
import signal
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from cli_fixtures import QUICK
from helpers import assert_identical
from slimstep.cli import main
from slimstep.cli.common import files, integrity
from slimstep.cli.common.errors import CommandError
from slimstep.cli.train import main as train
from slimstep.cli.train.text import Corpus
from slimstep.cli.train.training import Training

pytest.importorskip("transformers")
pytest.importorskip("rich")
pytestmark = pytest.mark.usefixtures("scratch_folder")
RELEASE = Path(__file__).parents[3] / "released" / "0.1.0"


class HungUp(io.StringIO):
    is_open = True

    def write(self, text):
        if not self.is_open:
            raise OSError(errno.EIO, "Input/output error")
        return super().write(text)


@pytest.fixture(autouse=True)
def without_nohup():
    """The suite itself may have been started under it."""
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


def test_a_closed_terminal_saves_though_nothing_more_can_be_printed(run, during_step, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := HungUp())

    def hang_up():
        terminal.is_open = False
        signal.raise_signal(signal.SIGHUP)

    during_step(2, hang_up)
    result = run(*QUICK, status=128 + signal.SIGHUP)
    assert torch.load(result["checkpoint"])["step"] == 2


def test_under_nohup_the_run_goes_on(run, during_step):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    during_step(2, lambda: signal.raise_signal(signal.SIGHUP))
    assert run(*QUICK)["steps_done"] == 6


def test_a_save_that_fails_goes_to_another_folder(run, during_step, monkeypatch):
    monkeypatch.setattr(train, "CHECKPOINT_SECONDS", 0.0)
    during_step(3, lambda: shutil.rmtree("run"))
    saved = Path(run(*QUICK, "--out", "run")["checkpoint"])
    assert list(Path.cwd().glob("*/*.pt")) == [saved]
    assert run("--resume", str(saved), "--steps", "7")["steps_done"] == 7


def test_the_other_folder_goes_once_the_runs_own_works_again(run, during_step, monkeypatch):
    monkeypatch.setattr(train, "CHECKPOINT_SECONDS", 0.0)
    during_step(2, lambda: shutil.rmtree("run"))
    during_step(4, lambda: os.mkdir("run"))
    assert run(*QUICK, "--out", "run")["checkpoint"] == "run/checkpoint.pt"
    assert sorted(os.listdir()) == ["run", "text.txt"]


def test_a_temporal_model_goes_to_another_folder_too(command, monkeypatch):
    def replace_file(contents, path, real=files.replace_file):
        if path.parent.name == "full":
            raise CommandError("no space")
        real(contents, path)

    monkeypatch.setattr(files, "replace_file", replace_file)
    shutil.copy(RELEASE / "temporal/events.csv", ".")
    status, out, _ = command("temporal events.csv --epochs 2 --width 8 --out full")
    (saved,) = Path.cwd().glob("*/temporal.pt")
    assert status == 0 and f"Saved in {saved}" in out


def test_a_fine_tuned_model_is_kept_without_out(run):
    result = run(*QUICK, "--model", str(RELEASE / "train/source"))
    assert Path(result["saved_model"], "model.safetensors").exists()


def test_micro_batches_are_drawn_as_they_are_needed(monkeypatch):
    drawn, windows, loss = [], Corpus._windows, Training._loss
    monkeypatch.setattr(Corpus, "_windows", lambda *it: drawn.append(len(it[2])) or windows(*it))
    monkeypatch.setattr(Training, "_loss", lambda *it: loss(*it) if len(drawn) < 3 else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        main(["train", *QUICK, "--accumulate", str(10**9)])
    assert drawn == [2, 2, 2]


@pytest.mark.parametrize("value", ["1e300", "1e38", "1e-300", "inf", str(2**31 - 1), str(2**64)])
@pytest.mark.parametrize(
    "flag",
    ["--lr", "--adaptive-batch", "--batch", "--seq-len", "--seed", "--optimizer galore --rank"],
)
def test_no_extreme_value_gives_a_traceback(command, flag, value):
    status, out, err = command(f"train {' '.join(QUICK)} --steps 2 {flag} {value}")
    assert "Validation loss" in out if status == 0 else err.splitlines()[-1].startswith("slimstep")


def flip(path, at, bit=0):
    data = bytearray(path.read_bytes())
    data[at] ^= 1 << bit
    path.write_bytes(data)
    return bytes(data)


def test_any_flipped_bit_is_refused_or_lies_where_it_means_nothing():
    contents, path = {"step": 3, "weights": torch.arange(9.0)}, Path("small.pt")
    files.replace_file(contents, path)
    refused = 0
    for at in range(size := path.stat().st_size):
        for bit in (at % 8, 4):  # Bit 4 marks a part as a folder.
            flip(path, at, bit)
            try:
                assert_identical(files.read_file(path), contents)
            except CommandError:
                refused += 1
            flip(path, at, bit)
    assert refused > size / 2


def inside_largest_part(path):
    part = max(zipfile.ZipFile(path).infolist(), key=lambda it: it.file_size)
    return path.read_bytes().index(zipfile.ZipFile(path).read(part)) + part.file_size // 2


def resume_flags(name):
    shutil.copytree(RELEASE / "train" / name, "run")
    stored = ["--text", RELEASE / "train/text.txt", "--model", RELEASE / "train/source"]
    return ["--resume", "run", "--steps", "6", *map(str, stored)]


def test_a_damaged_file_is_refused_and_left_alone(refusal, command):
    flags, path = resume_flags("one-process"), Path("run/checkpoint.pt")
    damaged = flip(path, inside_largest_part(path))
    assert "checkpoint.pt is cut off, damaged" in refusal(*flags)
    assert path.read_bytes() == damaged

    shutil.copytree(RELEASE / "temporal", "graph")
    flip(path := Path("graph/temporal.pt"), inside_largest_part(path))
    status, _, err = command("temporal graph/events.csv --resume graph --next n3")
    assert status == 1 and "damaged" in err


def test_a_damaged_shard_is_refused(refusal):
    flags, (folder,) = resume_flags("fsdp"), Path("run").glob("*.shards")
    place = max(integrity.read_index(folder).storage_data.values(), key=lambda it: it.length)
    flip(folder / place.relative_path, place.offset + place.length // 2)
    assert f"{place.relative_path} is cut off or damaged" in refusal(*flags)


def test_a_damaged_index_is_refused(run, refusal, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    run(*resume_flags("radius"))
    (index,) = Path("run").glob("*.shards/.metadata")
    flip(index, index.stat().st_size - 20)
    assert "its index is damaged" in refusal("--resume", "run")


class Marks:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("where", ["index", "value"])
def test_no_code_in_a_folder_of_shards_runs(refusal, where):
    flags, (folder,) = resume_flags("fsdp"), Path("run").glob("*.shards")
    index = integrity.read_index(folder)
    for entry in index.state_dict_metadata.values():
        if hasattr(entry, "properties"):
            entry.properties.__class__ = type(entry.properties).__base__  # So that it pickles.
    torch.save(Marks(), folder / "more")
    key = next(key for key in index.storage_data if key.fqn.endswith(".lr"))
    vars(index.storage_data[key]).update(
        relative_path="more", offset=0, length=(folder / "more").stat().st_size
    )
    (folder / ".metadata").write_bytes(pickle.dumps(Marks() if where == "index" else index))
    assert "cannot resume" in refusal(*flags)
    assert not Path("ran").exists()
