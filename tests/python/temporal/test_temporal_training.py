"""One trainer, and `slimstep temporal`."""

import copy
import io
import json
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import slimstep
from slimstep.temporal._team import smallest_group
from temporal_streams import loyal_events, random_events, small_trainer


@pytest.mark.parametrize(
    "optimizer", [None, partial(slimstep.APOLLOMini, lr=1e-2), partial(slimstep.AdamW8bit, lr=1e-2)]
)
def test_it_learns_who_writes_to_whom(optimizer):
    trainer = small_trainer(loyal_events(), optimizer)
    if trainer.test()["mrr"] > 0.5:  # Random weights may happen to prefer a pair that has met.
        for model in (trainer.model, trainer.best_model):
            model.score.weight.data.neg_()
    assert trainer.test()["mrr"] < 0.5
    trainer.fit(3)
    assert trainer.test()["mrr"] > 0.7
    assert trainer.likeliest("7", 3)[0][0] == "8"


def test_the_static_memory_is_pretrained_once_and_then_frozen(device):
    trainer = small_trainer(random_events(0), static_memory=True)
    trainer.model.to(device)
    trainer.fit(1)
    table = trainer.model.static.clone()
    trainer.fit(2)
    assert table.abs().min() > 0
    assert torch.equal(trainer.model.static, table)
    assert 0 < trainer.test()["mrr"] <= 1
    assert sum(chance for _, chance in trainer.likeliest(0, 99)) == pytest.approx(1)


@pytest.mark.parametrize("static_memory", [False, True])
def test_a_resumed_run_equals_an_unbroken_one(static_memory):
    events = random_events(0, features=2)
    unbroken, first, second = (small_trainer(events, static_memory=static_memory) for _ in range(3))
    unbroken.fit(3)
    first.fit(1)
    torch.save(first.state_dict(), file := io.BytesIO())
    torch.manual_seed(99)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    second.fit(3)
    assert second.validation_mrr == unbroken.validation_mrr
    for part in ("model", "best_model"):
        assert_close(second.state_dict()[part], unbroken.state_dict()[part], rtol=0, atol=0)


@pytest.mark.parametrize("optimizer", [None, lambda it: torch.optim.Adam(it.parameters())])
def test_a_state_from_before_popularity_loads_and_learns_it(optimizer):
    old, new = (small_trainer(random_events(0), optimizer) for _ in range(2))
    old.model.as_activity.weight.data.zero_()
    old.model.as_activity.requires_grad_(False)
    for group in old.optimizer.param_groups:
        kept = [i for i, it in enumerate(group["params"]) if it.requires_grad]
        group |= {
            key: [group[key][i] for i in kept] for key in {"params", "param_names"} & {*group}
        }
    old.fit(1)
    state = old.state_dict() | {"version": 1}
    del state["model"]["as_activity.weight"], state["best_model"]["as_activity.weight"]
    new.load_state_dict(state)
    assert new.test() == old.test()
    moments = (it.optimizer.state[it.model.score.weight]["exp_avg"] for it in (old, new))
    assert torch.equal(*moments)
    new.fit(2)
    assert new.model.as_activity.weight.any()


def test_the_best_epoch_is_kept():
    trainer = small_trainer(loyal_events())
    trainer.fit(2)
    best = trainer.test()
    with torch.no_grad():
        trainer.model.score.weight.neg_()
    trainer.optimizer.param_groups[0]["lr"] = trainer.optimizer.param_groups[-1]["lr"] = 0
    trainer.fit(3)
    assert trainer.validation_mrr[-1] < 0.2
    assert trainer.test() == best


def test_a_failure_in_a_step_leaves_no_thread_waiting(monkeypatch):
    trainer, threads = small_trainer(random_events(0)), threading.active_count()
    # Before the write, for which the next batch's read is then waiting.
    monkeypatch.setattr(trainer.model, "_updated_memories", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(1)
    assert threading.active_count() == threads


def test_a_state_that_does_not_fit_changes_nothing():
    events = random_events(0)
    trainer = small_trainer(events, static_memory=True)
    before = copy.deepcopy(trainer.model.state_dict())
    for state, message in [
        (small_trainer(events).state_dict(), "static_memory"),
        (small_trainer(random_events(1), static_memory=True).state_dict(), "other events"),
        (trainer.state_dict() | {"version": 3}, "upgrade"),
        ({}, "not a temporal"),
        (small_trainer(events, batch_size=7, static_memory=True).state_dict(), "batch_size"),
    ]:
        with pytest.raises(ValueError, match=message):
            trainer.load_state_dict(state)
    assert_close(trainer.model.state_dict(), before, rtol=0, atol=0)


def test_on_other_events_a_loaded_model_trains_afresh():
    first, second = small_trainer(random_events(0)), small_trainer(random_events(1))
    first.fit(2)
    second.load_state_dict(first.state_dict())
    second.fit(1)
    assert len(second.validation_mrr) == 1
    assert not torch.equal(second.best_model.score.weight, first.best_model.score.weight)


def test_an_optimizer_of_another_model_is_refused():
    with pytest.raises(ValueError, match="not this model's"):
        small_trainer(random_events(0), lambda model: slimstep.AdamW(copy.deepcopy(model)))


@pytest.mark.parametrize(("room", "expected"), [(None, 1), (160, 1), (159, 2), (79, 4), (1, 4)])
def test_groups_are_as_many_as_ram_allows_and_stay_on_one_machine(room, expected):
    assert smallest_group(["a"] * 4 + ["b"] * 4, [1000] * 4 + [room] * 4, 10) == expected


@pytest.fixture
def temporal(command):
    events = loyal_events(600, 30)
    rows = zip(events.sources.tolist(), events.destinations.tolist(), strict=True)
    Path("events.csv").write_text("".join(f"u{s},u{d},{t}\n" for t, (s, d) in enumerate(rows)))

    def temporal(flags, file="events.csv"):
        status, out, err = command(f"temporal {file} {flags} --json")
        return json.loads(out) if status == 0 else err.splitlines()[-1]

    return temporal


SMALL = "--width 8 --batch 40"


def test_the_command_saves_resumes_and_predicts(temporal, command):
    unbroken = temporal(f"{SMALL} --epochs 3 --out unbroken")
    assert (unbroken["events"], unbroken["nodes"]) == (600, 30)
    assert unbroken["events_per_second"] > 0
    temporal(f"{SMALL} --epochs 1 --out run")
    resumed = temporal("--resume run --epochs 3")
    assert (resumed["epochs"], resumed["test_mrr"]) == (3, unbroken["test_mrr"])
    temporal(f"{SMALL} --epochs 3 --seed 1 --out other")
    weights = {
        name: torch.load(f"{name}/temporal.pt")["trainer"]["model"]["score.weight"]
        for name in ("unbroken", "run", "other")
    }
    assert torch.equal(weights["run"], weights["unbroken"])
    assert not torch.equal(weights["other"], weights["unbroken"])

    temporal("--resume run --out copy")
    assert temporal("--resume copy")["epochs"] == 3

    Path("longer.csv").write_text(Path("events.csv").read_text() + "new,u3,700\n")
    listed = temporal("--resume run --next u7 --count 2", "longer.csv")["next"]
    assert [len(listed), listed[0]["destination"]] == [2, "u8"]
    assert "when the pair last met" in command("temporal events.csv --resume run")[1]


def test_the_command_names_what_is_wrong_and_keeps_the_saved_run(temporal):
    temporal(f"{SMALL} --epochs 1 --out run")
    saved = Path("run/temporal.pt").read_bytes()
    Path("cut.pt").write_bytes(saved[:999])
    Path("few.csv").write_text("a,b,1\nb,c,1\n")
    for flags, file, message in [
        ("--out run", "events.csv", "already holds a run"),
        ("--resume run --width 4", "events.csv", "--width cannot change"),
        ("--resume run", "few.csv", "other events"),
        ("--resume run --next nobody", "events.csv", "no source is named 'nobody'"),
        ("--resume cut.pt", "events.csv", "cut off"),
        ("--next u1", "events.csv", "--resume"),
        ("--parallelism 1x1x2", "events.csv", "torchrun --nproc-per-node=2"),
        ("--width 7", "events.csv", "multiple of the 2 heads"),
        ("--width 10000000", "events.csv", "a model of width 10,000,000 would need"),
        ("--neighbours 2000000000", "events.csv", "2,000,000,000 neighbours, would need"),
        ("--negatives 2000000000", "events.csv", "2,000,000,000 negatives and"),
        ("", "few.csv", "too few"),
        (f"{SMALL} --lr 1e30", "events.csv", "lower learning rate"),
        ("", "missing.csv", "cannot read missing.csv"),
    ]:
        assert message in temporal(flags, file)
    assert Path("run/temporal.pt").read_bytes() == saved
