"""What the model needs for some events: their neighbours, and those nodes' memories."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from slimstep import _temporal
from slimstep.temporal._events import Events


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
        self, sources: Tensor, columns: Tensor, times: Tensor, neighbours: int
    ) -> Question:
        count, candidates = len(columns), columns.flatten()
        roots = torch.cat([sources, candidates])
        sample = self._graph.sample(roots, times.repeat(1 + count), neighbours)
        history = self._graph.pair_history(sources.repeat(count), candidates, times.repeat(count))
        return Question(sample, len(sources), count, history.view(count, len(sources), 2, 2))

    def question_on(
        self, span: range, negatives: int, neighbours: int, generator: torch.Generator | None = None
    ) -> Question:
        """The true destinations are the first column."""
        rows = slice(span.start, span.stop)
        first, end = self.destinations.start, self.destinations.stop
        drawn = torch.randint(first, end, (negatives, len(span)), generator=generator)
        columns = torch.cat([self.events.destinations[None, rows], drawn])
        return self.question(self.events.sources[rows], columns, self.times[rows], neighbours)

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
    return [
        Batch(it.sample, it.sources, it.columns, it.pair_history, *(part[i] for part in parts))
        for i, it in enumerate(questions)
    ]


def cut(span: range, size: int) -> list[range]:
    return [span[start : start + size] for start in range(0, len(span), size)]
