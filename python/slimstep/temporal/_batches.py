"""What the model needs for some events: their neighbours, and those nodes' memories."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from slimstep import _temporal
from slimstep.temporal._events import Events

# A draw that is still true after so many stays out of the ranking.
_MOST_REDRAWS = 32
# A source's recent partners are those of its latest so many events.
_PARTNER_EVENTS = 32


def generator_for(*key: int | str, device: torch.device | str = "cpu") -> torch.Generator:
    """Random numbers follow from where they are used, so no generator has to be saved."""
    return torch.Generator(device).manual_seed(zlib.crc32(repr(key).encode()))


@dataclass
class Question:
    """Which of each source's candidates does it meet? The roots are the sources, and then the
    candidates, a column of them at a time."""

    sample: _temporal.Sample
    sources: int
    columns: int
    pair_history: Tensor  # Columns × sources × direction × (count, age).
    activity: Tensor  # A row for each candidate.
    # Sources × columns. A true destination counts only in the first column.
    counts: Tensor | None
    # Sources × columns: how often each is drawn, unless all are drawn equally often.
    chances: Tensor | None


@dataclass
class Batch(Question):
    memories: Tensor
    mails: Tensor
    memory_times: Tensor
    mail_times: Tensor
    mail_events: Tensor


class Stream:
    def __init__(self, events: Events) -> None:
        self.events = events
        self.times = events.times - events.times[0]
        self._graph = _temporal.Graph(events.sources, events.destinations, self.times, events.nodes)
        self.destinations = range(events.first_destination or 0, events.nodes)

    def question(
        self,
        sources: Tensor,
        columns: Tensor,
        times: Tensor,
        neighbours: int,
        counts: Tensor | None = None,
    ) -> Question:
        count, candidates = len(columns), columns.flatten()
        roots = torch.cat([sources, candidates])
        sample = self._graph.sample(roots, times.repeat(1 + count), neighbours)
        pairs = sources.repeat(count), candidates, times.repeat(count)
        history = self._graph.pair_history(*pairs).view(count, len(sources), 2, 2)
        # Without neighbours, a question is only for writing memories.
        activity = self._graph.activity(*pairs) if neighbours else torch.empty(0)
        return Question(sample, len(sources), count, history, activity, counts, None)

    def question_on(
        self, span: range, negatives: int, neighbours: int, generator: torch.Generator | None = None
    ) -> Question:
        """With negatives that are drawn uniformly from the destinations that are not true."""
        return self._question_among(span, *self._drawn(span, negatives, generator), neighbours)

    def harder_question_on(
        self, span: range, negatives: int, neighbours: int, generator: torch.Generator
    ) -> Question:
        """The first negative is one of the source's recent partners, which a uniform draw rarely
        finds. If that is a true destination, it does not count."""
        drawn, are_true = self._drawn(span, negatives, generator)
        rows = slice(span.start, span.stop)
        partners = self._graph.partners(
            self.events.sources[rows], self.times[rows], _PARTNER_EVENTS
        )
        known = (partners >= 0).sum(1)
        has_any = known > 0
        places = (torch.rand(len(span), generator=generator, dtype=torch.float64) * known).long()
        drawn[0] = partners.gather(1, places[:, None])[:, 0].where(has_any, drawn[0])
        are_true[0] = self.are_true(torch.arange(span.start, span.stop), drawn[0])
        question = self._question_among(span, drawn, are_true, neighbours)
        columns = torch.cat([self.events.destinations[None, rows], drawn])
        # By columns, since a larger operation would start threads beside those that train.
        is_partner = torch.stack([(column[:, None] == partners).any(1) for column in columns])
        as_partner = is_partner / known.clamp(min=1)
        as_any = (negatives - has_any.long()) / len(self.destinations)
        question.chances = (as_partner + as_any).T
        return question

    def _drawn(
        self, span: range, negatives: int, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor]:
        first, end = self.destinations.start, self.destinations.stop
        drawn = torch.randint(first, end, (negatives, len(span)), generator=generator)
        events = torch.arange(span.start, span.stop).expand_as(drawn)
        are_true = self.are_true(events, drawn)
        for _ in range(_MOST_REDRAWS):
            places = are_true.nonzero(as_tuple=True)
            if len(places[0]) == 0:
                break
            drawn[places] = torch.randint(first, end, places[0].shape, generator=generator)
            are_true[places] = self.are_true(events[places], drawn[places])
        return drawn, are_true

    def question_against(self, span: range, destinations: range, neighbours: int) -> Question:
        others = torch.arange(destinations.start, destinations.stop)[:, None].repeat(1, len(span))
        are_true = self.are_true(torch.arange(span.start, span.stop).expand_as(others), others)
        return self._question_among(span, others, are_true, neighbours)

    def _question_among(
        self, span: range, others: Tensor, are_true: Tensor, neighbours: int
    ) -> Question:
        """The events' own destinations are the first column."""
        rows = slice(span.start, span.stop)
        columns = torch.cat([self.events.destinations[None, rows], others])
        counts = torch.cat([are_true.new_ones(1, len(span)), ~are_true]).T
        return self.question(
            self.events.sources[rows], columns, self.times[rows], neighbours, counts
        )

    def are_true(self, events: Tensor, destinations: Tensor) -> Tensor:
        """Whether each event's source goes to that destination too, at the event's time."""
        times = self.times[events.flatten()]
        just_after = times.nextafter(times.new_tensor(math.inf))
        sources = self.events.sources[events.flatten()]
        ages = self._graph.pair_history(sources, destinations.flatten(), just_after)[:, 0, 1]
        return (ages <= just_after - times).view(events.shape)

    def settled_by(self, span: range) -> range:
        """The events that memory takes in after these are predicted. One waits while the next
        event has the same time, since only what is strictly earlier may inform a prediction."""

        def first_at_its_time(event: int) -> int:
            if event == len(self.times):
                return event
            return int(torch.searchsorted(self.times, self.times[event]))

        return range(first_at_its_time(span.start), first_at_its_time(span.stop))

    def question_for_write(self, predicted: range, settled: range) -> list[Question]:
        """None, where the prediction's own nodes are those to write."""
        return [] if predicted == settled else [self.question_on(settled, 0, 0)]

    def write(
        self, memory: _temporal.NodeMemory, number: int, span: range, batch: Batch, states: Tensor
    ) -> None:
        ends = batch.sample.roots[: 2 * len(span)].view(2, len(span))
        states = states.detach().to("cpu", torch.float32).contiguous()
        times = self.times[span.start : span.stop]
        memory.write(number, batch.sample.nodes, states, batch.mail_times, ends, times, span.start)


def with_memories(
    questions: Sequence[Question], memory: _temporal.NodeMemory, number: int
) -> list[Batch]:
    """One read serves them all."""
    nodes = [question.sample.nodes for question in questions]
    sizes = list(map(len, nodes))
    parts = [column.split_with_sizes(sizes) for column in memory.read(number, torch.cat(nodes))]
    return [Batch(*vars(it).values(), *own) for it, *own in zip(questions, *parts, strict=True)]


def cut(span: range, size: int) -> list[range]:
    return [span[start : start + size] for start in range(0, len(span), size)]
