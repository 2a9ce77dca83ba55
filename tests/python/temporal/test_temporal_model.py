"""The sampler, the node memory, the attention and the metrics, each beside a plain version."""

import math

import pytest
import torch
from torch.testing import assert_close

from slimstep import _temporal
from slimstep.temporal import Events, Model
from slimstep.temporal._attention import attend
from slimstep.temporal._batches import Stream, cut, with_memories
from slimstep.temporal._evaluation import Replay, average_precision, ranked_ahead
from slimstep.temporal._model import _dropout_factors
from temporal_streams import random_events


def graph_of(events):
    return _temporal.Graph(events.sources, events.destinations, events.times, events.nodes)


def listed(events):
    columns = (events.sources, events.destinations, events.times)
    return list(enumerate(zip(*(column.tolist() for column in columns), strict=True)))


def random_queries(events, count):
    times = events.times[torch.randint(len(events), (count,))] + torch.randint(-1, 2, (count,))
    return *torch.randint(events.nodes, (2, count)), times


@pytest.mark.parametrize("seed", range(12))
def test_the_sampler_equals_a_search_of_all_events(seed):
    events = random_events(seed, count=1 + 5 * seed, nodes=1 + seed)
    roots, _, times = random_queries(events, 9000 if seed == 4 else 100)  # 9000 take threads.
    count, every = 1 + seed % 5, listed(events)
    sample = graph_of(events).sample(roots, times, count)

    nodes = sample.nodes.tolist()
    assert len(set(nodes)) == len(nodes)
    assert sample.nodes[sample.roots].tolist() == roots.tolist()
    assert set(nodes[: sample.root_nodes]) == set(roots.tolist())
    rows = (it.tolist() for it in (roots, times, sample.events, sample.neighbours, sample.ages))
    for root, time, found, places, ages in zip(*rows, strict=True):
        earlier = [
            (e, s + d - root, time - t) for e, (s, d, t) in every if root in (s, d) and t < time
        ]
        expected = (earlier[::-1] + [(-1, -1, 0)] * count)[:count]
        neighbours = [nodes[place] if place >= 0 else -1 for place in places]
        assert list(zip(found, neighbours, ages, strict=True)) == expected


@pytest.mark.parametrize("seed", range(5))
def test_the_pair_history_equals_a_search_of_all_events(seed):
    events = random_events(seed, nodes=6)
    queries, every = random_queries(events, 100), listed(events)

    def search(source, destination, time):
        met = [t for _, (s, d, t) in every if (s, d) == (source, destination) and t < time]
        return [len(met), time - max(met, default=-math.inf)]

    pairs = zip(*(it.tolist() for it in queries), strict=True)
    expected = [[search(s, d, t), search(d, s, t)] for s, d, t in pairs]
    assert graph_of(events).pair_history(*queries).tolist() == expected


@pytest.mark.parametrize("seed", range(3))
def test_activity_and_partners_equal_a_search_of_all_events(seed):
    events = random_events(seed, count=400, nodes=8)
    queries, graph = random_queries(events, 50), graph_of(events)
    found = graph.activity(*queries), graph.partners(queries[0], queries[2], 5)

    def ages(time, times, backs):
        return [time - times[-back] if len(times) >= back else 1e9 for back in backs]

    for *pair, time, activity, partners in zip(
        *(it.tolist() for it in queries + found), strict=True
    ):
        earlier = [event for _, event in listed(events) if event[2] < time]
        met, expected = [t for s, d, t in earlier if [s, d] == pair], []
        for node in pair:
            own = [t for s, d, t in earlier if node in (s, d)]
            since = sum(t > max(met, default=0) for t in own)
            expected += [len(own), since, *ages(time, own, (1, 4, 16, 64))]
        assert activity == expected + ages(time, met, (2, 4))
        others = {*[s + d - pair[0] for s, d, _ in earlier if pair[0] in (s, d)][-5:]}
        assert sorted(partners) == [-1] * (5 - len(others)) + sorted(others)


def test_a_node_outside_the_graph_is_an_error():
    with pytest.raises(ValueError, match="roots has 12"):
        graph_of(random_events(0)).sample(torch.tensor([12]), torch.zeros(1).double(), 1)


def test_memory_holds_what_each_nodes_last_event_left():
    events = random_events(0, count=60, nodes=25)
    stream, memory = Stream(events), _temporal.NodeMemory(events.nodes, 2, 1, 1, 0, "")
    plain = [([0, 0], [0, 0], 0, 0, -1)] * events.nodes
    for number, span in enumerate(cut(range(60), 7)):
        (batch,) = with_memories([stream.question_on(span, 1, 2)], memory, number)
        nodes = batch.sample.nodes.tolist()
        read = (
            batch.memories,
            batch.mails,
            batch.memory_times,
            batch.mail_times,
            batch.mail_events,
        )
        assert list(zip(*(it.tolist() for it in read), strict=True)) == [plain[n] for n in nodes]
        states = torch.randn(len(nodes), 2)
        stream.write(memory, number, span, batch, states)
        state, before = dict(zip(nodes, states.tolist(), strict=True)), list(plain)
        for event in span:
            ends = events.sources[event].item(), events.destinations[event].item()
            for own, other in (ends, ends[::-1]):
                plain[own] = (
                    state[own],
                    state[other],
                    before[own][3],
                    stream.times[event].item(),
                    event,
                )


def test_attention_has_the_same_bits_at_any_thread_count():
    events = random_events(1, features=3)
    roots, _, times = random_queries(events, 900)
    sample = graph_of(events).sample(roots, times + 0.5, 10)
    queries = torch.randn(2, sample.root_nodes, 43, requires_grad=True)
    states = torch.randn(len(sample.nodes), 20, requires_grad=True)
    frequencies, gradient = torch.logspace(0, -9, 20).double(), torch.randn(2, 900, 43)

    def results(threads):
        torch.set_num_threads(threads)
        sums = attend(sample, queries, states, events.features, frequencies, None)
        return sums, *torch.autograd.grad(sums, (queries, states), gradient)

    assert_close(results(1), results(3), rtol=0, atol=0)


def test_folded_attention_is_the_usual_one():
    events = random_events(2, features=2)
    model = Model(events, width=6)
    sample = graph_of(events).sample(torch.tensor([3]), events.times[-1:], 4)
    states = torch.randn(len(sample.nodes), 6)
    codes = (sample.ages[0, :, None] * model._frequencies).cos().float()
    vectors = torch.cat([states[sample.neighbours[0]], events.features[sample.events[0]], codes], 1)
    keys, values = model.key(vectors).view(4, 2, 3), model.value(vectors).view(4, 2, 3)
    dots = (model.query(states[0]).view(2, 3) * keys).sum(-1, keepdim=True)
    attended = (torch.nn.functional.leaky_relu(dots, 0.2).softmax(0) * values).sum(0).flatten()
    expected = model.norm((model.from_neighbours(attended) + model.from_root(states[0])).relu())
    assert_close(model._embeddings(sample, states, events.features, None)[0], expected)


def test_dropout_drops_its_share_and_keeps_the_mean():
    factors = _dropout_factors((301, 333), 0.2, torch.Generator().manual_seed(0))
    assert factors.unique().tolist() == [0, 1.25]
    assert factors.mean().item() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("change", ["removed", "changed"])
def test_later_events_change_no_earlier_prediction(seed, change, device):
    events, known = random_events(seed, features=2), 120 + 7 * seed
    model = Model(events, width=32).to(device)
    columns = [events.sources, events.destinations, events.times, events.features]
    other = random_events(seed + 9, features=2)
    later = [other.sources, other.destinations, events.times, other.features]
    altered = [
        own[:known] if change == "removed" else torch.cat([own[:known], new[known:]])
        for own, new in zip(columns, later, strict=True)
    ]

    def predictions(events):
        stream, scores = Stream(events), []
        replay = Replay(model, stream)
        for span in cut(range(len(events)), 50):
            rows = slice(span.start, span.stop)
            everyone = torch.arange(events.nodes)[:, None].expand(-1, len(span))
            candidates = torch.cat([events.destinations[None, rows], everyone])
            question = stream.question(events.sources[rows], candidates, stream.times[rows], 10)
            scores.append(replay.answer(question, span))
        return torch.cat(scores)

    before, after = predictions(events), predictions(Events(*altered, names=events.names))
    assert_close(after[:known], before[:known])
    assert change == "removed" or not torch.allclose(after[known:], before[known:], atol=1e-3)
    # Nor does an event inform its own prediction: the true destination scores as any candidate.
    assert_close(before[:, 0], before[range(len(events)), 1 + events.destinations])


def test_events_inform_no_prediction_at_their_own_time():
    events = random_events(0, nodes=40, features=2)
    days = torch.arange(200) // 80
    model = Model(events, width=32)

    def last_prediction(destinations):
        stream = Stream(
            Events(events.sources, destinations, days, events.features, names=events.names)
        )
        replay = Replay(model, stream)
        for span in cut(range(150), 25):
            replay.take_in(span)
        return replay.answer(stream.question_on(range(150, 160), 0, 10), range(150, 160))

    def with_others_in(span):
        return events.destinations.index_fill(0, torch.tensor(span), 3)

    plain = last_prediction(events.destinations)
    assert_close(last_prediction(with_others_in(range(80, 150))), plain)
    assert not torch.allclose(last_prediction(with_others_in(range(60, 80))), plain)


def test_a_memory_is_updated_from_its_mail():
    events = Events([0, 1, 0], [1, 2, 2], [100, 130, 170], torch.tensor([[1.0], [2], [3]]))
    model, stream = Model(events, width=4), Stream(events)
    memory, left = _temporal.NodeMemory(3, 4, 1, 1, 0, ""), torch.randn(2, 4)
    for number in range(2):
        span = range(number, number + 1)
        (batch,) = with_memories([stream.question_on(span, 0, 0)], memory, number)
        stream.write(memory, number, span, batch, left)
    (batch,) = with_memories([stream.question_on(range(2, 3), 0, 0)], memory, 2)
    code = (30 * model._frequencies).cos().float()
    expected = model.updater(torch.cat([left[1], left[0], events.features[1], code]), left[1])
    assert_close(model._updated_memories(batch, events.features)[1], expected)


def test_a_feature_that_is_constant_in_training_is_not_blown_up():
    features = torch.tensor([0.1] * 150 + [0.2] * 50)[:, None]
    events = Events([0] * 200, [1] * 200, range(200), features)
    assert Model(events)._standardised(features).max().item() == pytest.approx(0.1)


def test_ties_share_their_mean_rank_and_nan_comes_last():
    scores = torch.tensor([[3, 1, 2], [2, 3, 1], [1, 1, 1], [math.nan, 0, 0]])
    assert_close(ranked_ahead(scores, None), torch.tensor([0.0, 1, 1, 2]))


def test_average_precision_counts_ties_together():
    positives, negatives = torch.tensor([4.0, 2, 1]), torch.tensor([3.0, 1, 0])
    assert average_precision(positives, negatives) == pytest.approx((1 + 2 / 3 + 3 / 5) / 3)


def test_no_time_lies_in_two_splits():
    events = Events([0] * 20, [1] * 20, [*range(13), 13, 13, 13, *range(14, 18)])
    assert events._split() == (range(16), range(16, 17), range(17, 20))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0], [1, 2], [0]), "lengths"),
        (([-1], [1], [0]), "sources must"),
        (([0], [1.5], [0]), "destinations must"),
        (([0], [10**15], [0]), "numbered up to 1,000,000,000,000,000 would need"),
        (([0], [1], [math.nan]), "finite"),
        (([], [], []), "one finite number or more"),
        (([0], [1], torch.tensor([1.7e9])), "fp32"),
        (([0], [1], [0], torch.tensor([[math.inf]])), "features"),
    ],
)
def test_bad_events_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        Events(*arguments)
