"""What each release stored still loads, and goes on to the weights that it gave there."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_optimizer_state_dict

import released_runs as runs
from helpers import change_error
from slimstep.cli.train.shard_files import _Reader
from slimstep.temporal._batches import Stream

RELEASE = Path(__file__).parents[2] / "released" / "0.1.0"
NEXT = RELEASE.with_name("0.2.0")
IN_VERSION_2 = ["adafactor-8", "galore8bit", "int8-adamw8bit"]
# Other kernels may round a few elements of a narrow format the other way.
EXACT, ROUNDED = 1e-3, 2e-2


def error_after_later_steps(model, opt, later):
    start = runs.weights(model)
    runs.take_steps(model, opt, runs.LATER_STEPS)
    return change_error(runs.weights(model), later, start)


@pytest.mark.parametrize(
    ("release", "name"),
    [(RELEASE, it) for it in runs.OPTIMIZERS] + [(NEXT, it) for it in IN_VERSION_2],
    ids=lambda it: getattr(it, "name", it),
)
def test_an_optimizer_goes_on(release, name):
    saved = torch.load(release / "optimizers" / f"{name}.pt")
    (model, opt), (other, without_state) = runs.start(name), runs.start(name)
    for each in (model, other):
        each.load_state_dict(saved["model"])
    opt.load_state_dict(saved["optimizer"])
    tolerance = ROUNDED if "8" in name or "16" in name else EXACT
    assert error_after_later_steps(model, opt, saved["later"]) < tolerance
    assert error_after_later_steps(other, without_state, saved["later"]) > 5 * tolerance


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", runs.DISTRIBUTED)
def test_a_distributed_checkpoint_goes_on_by_the_changelogs_step(name):
    model, opt = runs.start(name)
    saved = torch.load(RELEASE / "optimizers" / f"{name}.pt")
    model.load_state_dict(saved["model"])
    wide = runs.OPTIMIZERS[name][1](model, state_bits=32)
    state = {"optimizer": get_state_dict(model, wide)[1]}
    # An older torch's own reader cannot open the index that a newer one wrote.
    dcp.load(state, storage_reader=_Reader(RELEASE / "distributed" / name))
    set_optimizer_state_dict(model, wide, state["optimizer"])
    opt.load_state_dict(wide.state_dict())
    assert error_after_later_steps(model, opt, saved["later"]) < (ROUNDED if "8" in name else EXACT)


def test_a_model_and_an_optimizer_that_were_pickled_whole_go_on():
    model, opt = torch.load(RELEASE / "optimizers" / "pickled.pt", weights_only=False)
    later = torch.load(RELEASE / "optimizers" / "int8-qapollo.pt")["later"]
    assert error_after_later_steps(model, opt, later) < ROUNDED
    assert model(torch.ones(300)).shape == (20,)


def restored(parts, file):
    saved = torch.load(RELEASE / file)
    for part, state in zip(parts, saved["parts"], strict=True):
        part.load_state_dict(state)
    return saved, runs.weights(parts[0])


def test_radius_goes_on(one_rank):
    model, opt, radius = parts = runs.start_radius()
    saved, start = restored(parts, "radius.pt")
    runs.take_radius_steps(model, opt, runs.LATER_STEPS)
    assert change_error(runs.weights(model), saved["later"], start) < EXACT
    assert radius.bytes_sent == saved["bytes_sent"]


@pytest.mark.parametrize("name", runs.SINCE_0_2)
def test_a_format_of_0_2_goes_on(one_rank, name):
    start, take_steps = runs.SINCE_0_2[name]
    saved, first = restored(parts := start(), f"../0.2.0/{name}.pt")
    take_steps(*parts, runs.LATER_STEPS)
    tolerance = ROUNDED if "8" in name else EXACT
    assert change_error(runs.weights(parts[0]), saved["later"], first) < tolerance


def test_version_1_of_radius_is_taken_to_be_in_the_scalers_scale(one_rank):
    parts = runs.start_scaled_radius()
    saved, first = restored(parts, "../0.2.0/scaled-radius.pt")
    earlier = saved["parts"][2] | {"version": 1}
    for residual in earlier["ranks"]["0"]["residuals"].values():
        residual *= parts[3].get_scale()
    parts[2].load_state_dict(earlier)
    runs.take_scaled_steps(*parts, runs.LATER_STEPS)
    assert change_error(runs.weights(parts[0]), saved["later"], first) < EXACT


def test_the_sampler_goes_on():
    parts = runs.start_sampler()
    saved, start = restored(parts, "sampler.pt")
    assert runs.take_sampled_steps(*parts, runs.LATER_STEPS) == saved["counts"]
    assert change_error(runs.weights(parts[0]), saved["later"], start) < EXACT


@pytest.mark.parametrize(
    ("release", "name"),
    [*((RELEASE, it) for it in runs.TRAIN_RUNS), (NEXT, "fsdp-8bit")],
    ids=lambda it: getattr(it, "name", it),
)
def test_a_run_of_train_goes_on(release, name, run, tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    stored, folder = RELEASE / "train", tmp_path / "run"
    shutil.copytree(release / "train" / name, folder)
    flags = ["--resume", folder, "--steps", 6, "--text", stored / "text.txt"]
    if "--model" in runs.TRAIN_RUNS[name][1]:
        flags += ["--model", stored / "source"]
    result, expected = run(*map(str, flags)), torch.load(release / "train" / f"{name}.pt")
    # One process cuts 8-bit blocks elsewhere than two did.
    tolerance = 0.05 if "8" in name else 2 * EXACT
    error = change_error(runs.train_weights(folder), expected["later"], expected["before"])
    assert error < tolerance
    assert result["validation_loss"] == pytest.approx(expected["validation_loss"], rel=1e-3)


@pytest.mark.parametrize("release", [RELEASE, NEXT], ids=lambda it: it.name)
def test_a_temporal_model_predicts_and_goes_on(command, monkeypatch, release):
    pytest.importorskip("rich")
    if release == RELEASE:  # Its later steps drew any negatives, and knew nothing of popularity.
        monkeypatch.setattr(Stream, "are_true", lambda _, events, __: events < 0)
        monkeypatch.setattr(Stream, "harder_question_on", Stream.question_on)
        monkeypatch.setattr("slimstep.temporal._model._scaled", torch.zeros_like)
    shutil.copytree(release / "temporal", "run")
    expected, start = torch.load("run/later.pt"), torch.load("run/temporal.pt")["trainer"]["model"]
    status, out, err = command("temporal run/events.csv --resume run --next n3 --json")
    assert status == 0, err
    ours, theirs = (
        {row["destination"]: row["probability"] for row in it["next"]}
        for it in (json.loads(out), expected)
    )
    assert ours == pytest.approx(theirs, rel=1e-4)

    assert command("temporal run/events.csv --resume run --epochs 2")[0] == 0
    models = torch.load("run/temporal.pt")["trainer"]["model"], expected["later"], start
    flat = (torch.cat([model[name].flatten() for name in start]) for model in models)
    assert change_error(*flat) < ROUNDED
