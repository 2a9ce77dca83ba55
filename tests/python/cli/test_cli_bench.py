"""`slimstep bench`: who runs, in what order, and what is reported. Never how fast."""

import json
import sys
import types
from itertools import pairwise
from pathlib import Path

import pytest
import torch

import slimstep
from helpers import int8_layer
from slimstep.cli import main
from slimstep.cli.bench import caches, chart, timing
from slimstep.cli.bench import main as bench_command
from slimstep.cli.bench.allocations import Meter
from slimstep.cli.bench.peers import PEERS
from slimstep.cli.common.optimizers import OPTIMIZERS, Recipe

TINY = ["bench", "--shapes", "tiny", "--repeats", "2"]
TINY_ELEMENTS = 4 * 128 * 128 + 3 * 128 * 344
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def small_caches(monkeypatch):
    monkeypatch.setattr(caches, "_MOST_BYTES", 1 << 20)


@pytest.fixture
def bench(capsys, monkeypatch):
    monkeypatch.delitem(PEERS, "torchao-8bit")  # Its first step compiles for a minute.

    def bench(*flags, status=0):
        assert main([*TINY, *flags, "--json"]) == status
        return {row["optimizer"]: row for row in json.loads(capsys.readouterr().out)["results"]}

    return bench


def fail_to_build(params, lr, rank):
    print("chatter that must stay out of the JSON")
    raise RuntimeError("no such kernel\nand a second line")


def test_all_of_ours_run_beside_torch(bench):
    rows = bench()
    assert all(rows[name]["error"] is None for name in [*OPTIMIZERS, "torch-adamw", "torch-sgd"])
    ours, fused = rows["adamw"], rows["torch-adamw"]
    assert ours["time_vs_adamw"] == ours["step_seconds"] / fused["step_seconds"]
    assert ours["time_vs_sgd"] == ours["step_seconds"] / rows["torch-sgd"]["step_seconds"]
    assert all(row["peak_bytes"] >= row["state_bytes"] for row in rows.values() if not row["error"])
    assert rows["q-galore-8bit"]["state_bytes"] < rows["galore-8bit"]["state_bytes"]
    # Its int8 weights are weights, and not the optimizer's memory.
    assert rows["apollo-mini-int8"]["peak_bytes"] < TINY_ELEMENTS
    assert fused["state_bytes"] == pytest.approx(8 * TINY_ELEMENTS, rel=0.01)
    assert rows["torch-sgd"]["state_bytes"] == 0
    assert (rows["apollo"]["rank"], rows["apollo-mini"]["rank"]) == (32, 1)
    assert rows["apollo-mini"]["state_bytes"] < rows["apollo"]["state_bytes"] < ours["state_bytes"]


def test_a_peer_is_matched_and_its_projection_counts_as_state(bench):
    pytest.importorskip("apollo_torch")
    rows = bench("--optimizers", "apollo", "apollo-torch")
    assert list(rows) == ["apollo", "apollo-torch", "torch-adamw"]
    ours, peer = rows["apollo"], rows["apollo-torch"]
    assert ours["time_vs_peer"] == ours["step_seconds"] / peer["step_seconds"]
    moments, projections = 2 * 32 * (4 * 128 + 3 * 344), 7 * 32 * 128
    assert peer["state_bytes"] == pytest.approx(4 * (moments + projections), rel=0.01)


def test_a_peer_that_fails_is_reported_and_the_rest_go_on(bench, monkeypatch, capsys):
    monkeypatch.setitem(PEERS, "apollo-torch", Recipe(fail_to_build, 1e-2))
    flags = ["--optimizers", "apollo-torch", "apollo"]
    rows = bench(*flags)
    assert rows["apollo-torch"]["error"] == "RuntimeError: no such kernel"
    assert rows["apollo"]["step_seconds"] > 0 and rows["apollo"]["time_vs_peer"] is None
    assert main([*TINY, *flags]) == 0
    assert "apollo-torch failed: RuntimeError: no such kernel" in capsys.readouterr().out


def test_a_peer_that_rebinds_its_parameters_leaves_the_others_theirs(bench, monkeypatch):
    def rebind(groups, lr, rank):
        groups[0]["params"][0].data = torch.zeros(1)
        raise RuntimeError("and then fails")

    monkeypatch.setitem(PEERS, "apollo-torch", Recipe(rebind, 1e-2))
    assert bench("--optimizers", "apollo", "apollo-torch")["apollo"]["error"] is None


def test_every_public_optimizer_has_a_row():
    built = {getattr(it.build, "class_name", None) for it in bench_command._recipes().values()}
    public = {name: getattr(slimstep, name) for name in slimstep.__all__}
    classes = {name: it for name, it in public.items() if isinstance(it, type)}
    assert {name for name, it in classes.items() if issubclass(it, torch.optim.Optimizer)} <= built


def test_an_int8_contender_steps_int8_weights_of_its_own_and_renews_when_asked():
    weights = timing.random_weights([(16, 16)], torch.float32, CPU)
    contender = timing.Contender("", bench_command._recipes()["q-galore-8bit"], 4, renewing=True)
    timing.race([contender], weights, repeats=10, announce=lambda news: None)
    ((stepped, state),) = contender.optimizer.state.items()
    assert stepped.codes.shape == (16, 16) and type(weights[0]) is torch.nn.Parameter
    assert state["renewals"] == state["step"]


def test_state_in_a_tensor_subclass_counts_as_what_it_holds():
    holder = types.SimpleNamespace(state={0: {"m": int8_layer((4, 256)).weight}})
    assert timing.state_bytes(holder) == 4 * (256 + 8)


def test_one_of_ours_that_fails_sets_the_exit_status(bench, monkeypatch):
    monkeypatch.setitem(OPTIMIZERS, "apollo", Recipe(fail_to_build, 1e-2))
    assert bench("--optimizers", "apollo", status=1)["apollo"]["error"]


def test_a_peer_that_is_not_installed_is_left_out_unless_asked_for(bench, monkeypatch, capsys):
    monkeypatch.setitem(PEERS, "absent", Recipe(fail_to_build, 1e-2, needs="no_such_package"))
    assert "absent" not in bench()
    assert main([*TINY, "--optimizers", "absent"]) == 1
    assert "no_such_package" in capsys.readouterr().err


def test_a_peer_for_another_device_is_left_out_with_one_line(command, monkeypatch):
    recipes = {"torch-adamw": PEERS["torch-adamw"], "gpu": Recipe(None, 0, devices=("cuda",))}
    monkeypatch.setattr(bench_command, "_recipes", lambda: recipes)
    status, out, err = command(" ".join(TINY))
    assert (status, "gpu" in out, err.count("gpu")) == (0, False, 1)
    assert "gpu runs only with --device cuda, so it is left out" in err
    status, out, err = command(" ".join([*TINY, "--optimizers", "gpu"]))
    assert (status, out, err) == (1, "", "slimstep bench: gpu runs only with --device cuda\n")


def test_each_type_and_shape_gets_its_rows(command, monkeypatch):
    many = bench_command.SHAPES["many-small"]
    assert many.matrices == [(64, 64)] * 1000
    fewer = bench_command.Shapes(many.matrices[:3], many.hidden)
    monkeypatch.setitem(bench_command.SHAPES, "many-small", fewer)
    flags = "--shapes tiny many-small --dtype fp32 bf16 fp32 --optimizers adamw --repeats 1"
    result = json.loads(command(f"bench {flags} --json")[1])
    rows = [row for row in result["results"] if row["optimizer"] == "adamw"]
    assert [(row["shapes"], row["dtype"]) for row in rows] == [
        (shapes, dtype) for shapes in ("tiny", "many-small") for dtype in ("fp32", "bf16")
    ]
    assert rows[0]["state_bytes"] == pytest.approx(2 * rows[1]["state_bytes"], rel=0.01)
    assert result["dtype"] is None and rows[0]["time_vs_sgd"] is None


def test_the_meter_counts_what_is_held_and_borrowed_in_its_blocks_alone(device):
    def take(kibibytes):
        return torch.empty(kibibytes << 10, dtype=torch.uint8, device=device)

    meter = Meter()
    with meter.watching(device):
        held = [take(8)]
        take(2)
    held.append(take(100))
    with meter.watching(device):
        take(4)
        take(3)
    assert (meter.held_bytes, meter.peak_bytes) == (8 << 10, 12 << 10)


def test_peak_has_the_constructors_memory_and_a_later_steps_temporaries(bench, monkeypatch):
    class Hoarder:
        def __init__(self, params, lr, rank):
            self.state, self.steps = {0: torch.empty(1000)}, 0

        def step(self):
            torch.empty(500 if self.steps else 100)
            self.steps += 1

    monkeypatch.setitem(PEERS, "hoarder", Recipe(Hoarder, 0))
    row = bench("--optimizers", "hoarder")["hoarder"]
    assert (row["state_bytes"], row["peak_bytes"]) == (4000, 6000)


def test_weights_that_do_not_fit_are_refused_before_anything_runs(command, monkeypatch):
    monkeypatch.setattr(timing, "free_bytes", lambda device: 10**9)
    status, out, err = command("bench --shapes tiny 7b-layer")
    assert (status, out, len(err.splitlines())) == (1, "", 1)
    assert "7b-layer need 1.62 GB of memory, and 1.00 GB is free" in err


def test_a_contender_that_may_not_fit_is_reported_and_the_rest_go_on(bench, monkeypatch):
    free = iter([10**9, 10**9, 10**9, 10**6])
    monkeypatch.setattr(timing, "free_bytes", lambda device: next(free))
    rows = bench("--optimizers", "apollo", "adamw", status=1)
    assert rows["apollo"]["time_vs_adamw"] > 0 and rows["adamw"]["peak_bytes"] is None
    assert "1.00 MB is free: name fewer --optimizers" in rows["adamw"]["error"]


def test_steps_are_timed_in_turns_of_changing_order_from_cold_caches(monkeypatch):
    order, clock, watched = [], [0.0], []

    def evict():
        clock[0] += 1000
        order.append("evict")

    class SlowStarter:
        def __init__(self, params, lr, rank):
            self.rank = rank

        def step(self):
            clock[0] += self.rank if self.rank in order else 1000
            order.append(self.rank)
            watched.append(torch.autograd._profiler_enabled())

    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(caches, "evictor", lambda device: evict)
    contenders = [timing.Contender("", Recipe(SlowStarter, 0), rank) for rank in (1, 2, 3)]
    weights = timing.random_weights([(4, 4)], torch.float32, CPU)
    timing.race(contenders, weights, repeats=9, announce=lambda news: None)
    warm_up, evictions, timed = order[:6], order[6::2], order[7::2]
    assert (warm_up, evictions) == ([1, 1, 2, 2, 3, 3], ["evict"] * 27)
    assert all(sorted(timed[turn : turn + 3]) == [1, 2, 3] for turn in range(0, 27, 3))
    assert len({pair for pair in pairwise(timed) if pair[0] != pair[1]}) == 6
    assert [contender.seconds for contender in contenders] == [[1] * 9, [2] * 9, [3] * 9]
    assert not any(watched[6:]) and weights[0].grad.count_nonzero() == 16


def test_the_plot_has_each_contender_and_type(command, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setitem(PEERS, "broken", Recipe(fail_to_build, 1e-2))
    flags = "--optimizers apollo-mini broken --dtype fp32 bf16 --plot new/bench.svg --json"
    status, out, _ = command(" ".join([*TINY, flags]))
    assert (status, json.loads(out)["plot"]) == (0, "new/bench.svg")
    drawn = Path("new/bench.svg").read_text()
    for text in ("apollo-mini", "torch-adamw", "no result", "tiny, fp32: a step", "bf16: peak"):
        assert text in drawn


def test_a_plot_that_cannot_be_drawn_is_refused_before_the_run(command, monkeypatch):
    def refusal(file):
        status, out, err = command(f"bench --shapes tiny --plot {file}")
        assert (status, out, len(err.splitlines())) == (1, "", 1)
        return err

    pytest.importorskip("matplotlib")
    Path("file").touch()
    assert "must end in" in refusal("bench.txt")
    assert "cannot write" in refusal("file/bench.png")
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "needs matplotlib" in refusal("bench.png")


def test_a_plot_that_fails_late_does_not_lose_the_figures(command, monkeypatch):
    def fill_the_disk(heading, rows):
        raise OSError(28, "No space left on device")

    pytest.importorskip("matplotlib")
    monkeypatch.setattr(chart, "figure", fill_the_disk)
    status, out, err = command(" ".join([*TINY, "--optimizers adamw --plot bench.png"]))
    assert (status, "torch-adamw" in out, "No space left" in err) == (0, True, True)
