"""What an event is ranked against."""

import json
from pathlib import Path

import pytest
import torch

from slimstep.temporal import Events, Model, Trainer
from slimstep.temporal._batches import Stream, cut
from slimstep.temporal._evaluation import Replay
from temporal_streams import random_events, small_trainer


def true_triples(events):
    columns = events.sources, events.times, events.destinations
    return set(zip(*(it.tolist() for it in columns), strict=True))


def trainer_on(events, **options):
    torch.manual_seed(0)
    return Trainer(Model(events, width=8, neighbours=3), events, batch_size=50, **options)


@pytest.mark.parametrize("rivals", [49, "all"])
@pytest.mark.parametrize("items", [1, 2, 20, 97])
def test_a_ranker_that_is_always_right_scores_1(items, rivals):
    users = torch.arange(300) % 30
    names = list(map(str, range(30 + items)))
    events = Events(users, 30 + users % items, torch.arange(300), names=names, first_destination=30)
    trainer = trainer_on(events, eval_negatives=rivals)
    trainer.fit(1)
    assert trainer.test()["baseline_mrr"] == 1


@pytest.mark.parametrize("draw", [Stream.question_on, Stream.harder_question_on])
def test_no_negative_is_a_destination_of_that_source_at_that_time(draw):
    events = random_events(0, count=600, nodes=4)
    true, span = true_triples(events), range(len(events))
    question = draw(Stream(events), span, 20, 0, torch.Generator().manual_seed(0))
    drawn = question.sample.nodes[question.sample.roots].view(22, -1)[2:].T.tolist()
    for event, counts in zip(span, question.counts[:, 1:].tolist(), strict=True):
        source, time = events.sources[event].item(), events.times[event].item()
        assert counts == [(source, time, it) not in true for it in drawn[event]]
    assert question.counts[:, 2:].float().mean() > 0.98


def test_harder_negatives_are_drawn_as_often_as_the_loss_is_told():
    # Node 0 has met 1 and 2, and then writes to 3, many times at once.
    events = Events(
        [0] * 4003, [1, 2, 2] + [3] * 4000, [0, 1, 2] + [3] * 4000, names=[*"0123456789"]
    )
    generator = torch.Generator().manual_seed(0)
    question = Stream(events).harder_question_on(range(3, 4003), 3, 0, generator)
    drawn = question.sample.nodes[question.sample.roots].view(5, -1)[2:].T
    for node, expected in [(1, 0.7), (2, 0.7), (9, 0.2)]:
        assert question.chances[:, 1:][drawn == node].tolist() == pytest.approx(
            [expected] * (drawn == node).sum()
        )
        assert (drawn == node).sum() / 4000 == pytest.approx(expected, abs=0.05)


def test_ranking_against_all_is_a_count_over_every_other_destination(monkeypatch):
    monkeypatch.setattr("slimstep.temporal._evaluation._CANDIDATES_AT_ONCE", 130)
    events = random_events(0)
    trainer = trainer_on(events, eval_negatives="all")
    trainer.fit(1)
    stream, true, ranks = Stream(events), true_triples(events), []
    replay = Replay(trainer.best_model, stream)
    *earlier, tested = events._split()
    for span in (span for part in earlier for span in cut(part, 50)):
        replay.take_in(span)
    rows = slice(tested.start, tested.stop)
    everyone = torch.arange(events.nodes)[:, None].repeat(1, len(tested))
    question = stream.question(events.sources[rows], everyone, stream.times[rows], 3)
    for event, scores in zip(tested, replay.answer(question), strict=True):
        source, time = events.sources[event].item(), events.times[event].item()
        others = scores[[it for it in range(events.nodes) if (source, time, it) not in true]]
        own = scores[events.destinations[event]]
        ranks.append(1 / (1 + ((others > own).sum() + (others == own).sum() / 2).item()))
    assert trainer.test()["mrr"] == pytest.approx(sum(ranks) / len(ranks))


@pytest.mark.parametrize("saved_as", [{"version": 1}, {"best_ranked_against": 3}])
@pytest.mark.parametrize("old_score", [0.01, 1.0])
def test_a_resumed_run_compares_only_scores_of_its_own_ranking(saved_as, old_score):
    first, unbroken, resumed = (small_trainer(random_events(0)) for _ in range(3))
    first.fit(1)
    unbroken.fit(4)
    resumed.load_state_dict(first.state_dict() | saved_as | {"validation_mrr": [old_score]})
    resumed.fit(4)
    assert resumed.validation_mrr == unbroken.validation_mrr
    assert (resumed.best_epoch, resumed.test()) == (unbroken.best_epoch, unbroken.test())


@pytest.mark.parametrize("rivals", [0, 1000, "every", 4.0, True])
def test_other_rivals_are_refused(rivals):
    with pytest.raises(ValueError, match="eval_negatives must be 'all' or"):
        trainer_on(random_events(0), eval_negatives=rivals)


def test_the_command_ranks_a_saved_run_against_all(command, tmp_path, monkeypatch):
    pytest.importorskip("rich")
    monkeypatch.chdir(tmp_path)
    Path("events.csv").write_text("".join(f"a{i % 7},b{i * i % 31},{i}\n" for i in range(200)))

    def result(flags):
        status, out, err = command(f"temporal events.csv --json {flags}")
        assert status == 0, err
        return json.loads(out)

    among_two = result("--epochs 1 --width 8 --eval-negatives 1 --out run")
    among_all = result("--resume run --eval-negatives all")
    assert among_all["test_mrr"] < 0.5 <= among_two["test_mrr"]
    assert among_all["validation_mrr"][0] < 0.5 <= among_two["validation_mrr"][0]
