"""One trainer's steps through the stream, with the next batch prepared beside the current one."""

import math
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from slimstep import _temporal
from slimstep.temporal._batches import Batch, Stream, cut, generator_for, with_memories
from slimstep.temporal._model import Model
from slimstep.temporal._team import Team


@dataclass(frozen=True)
class Step:
    loss: float | None  # This trainer's own.
    events: int  # Of all trainers.


class Training:
    def __init__(
        self, stream: Stream, team: Team, batch_size: int, negatives: int, seed: int
    ) -> None:
        self._stream, self._team, self._negatives, self._seed = stream, team, negatives, seed
        self._spans = cut(stream.events._split()[0], batch_size * team.parts)

    def steps_by(self, epoch: int) -> int:
        """An epoch is as many events as there are to train on, summed over all trainers."""
        return math.ceil(epoch * len(self._spans) / (self._team.shifts * self._team.groups))

    def steps(
        self, model: Model, optimizer: torch.optim.Optimizer, steps: range
    ) -> Generator[Step, None, None]:
        """Memory is rebuilt up to the first of `steps`. Close the generator to release it."""
        team, stream = self._team, self._stream
        features = model._standardised(stream.events.features)
        params: list[torch.Tensor] = [p for p in model.parameters() if p.requires_grad]
        memory = team.shared_memory(stream.events.nodes, model.width)
        earlier = self._steps_in_memory(steps.start)
        is_harder = model.as_pair is not None and self._negatives > 1
        question_on = stream.harder_question_on if is_harder else stream.question_on

        def prepare(number: int) -> tuple[list[Batch], list[Batch]]:
            """A batch for each of the shift's steps, and perhaps one more to write from."""
            step = steps[number]
            span, settled = self._own_parts(step)
            draws = generator_for("negatives", self._seed, step, team.rank)
            uses = min(team.shifts, steps.stop - step)
            questions = [
                question_on(span, self._negatives, model.neighbours, draws) for _ in range(uses)
            ]
            questions += stream.question_for_write(span, settled)
            batches = with_memories(questions, memory, len(earlier) + number)
            return batches[:uses], batches[uses:]

        def write(number: int, batch: Batch, memories: torch.Tensor, other: list[Batch]) -> None:
            if other:
                with torch.no_grad():
                    batch, memories = other[0], model._updated_memories(other[0], features)
            self._write(memory, len(earlier) + number, steps[number], batch, memories)

        with ThreadPoolExecutor(1) as background:
            try:
                if team.shift == 0:
                    self._rebuild(memory, model, features, earlier)
                if team.shift < len(steps):
                    upcoming = background.submit(prepare, team.shift)
                for number, step in enumerate(steps):
                    optimizer.zero_grad()
                    loss = None
                    if number >= team.shift:
                        use = (number - team.shift) % team.shifts
                        if use == 0:
                            batches, to_write = upcoming.result()
                            if number + team.shifts < len(steps):
                                upcoming = background.submit(prepare, number + team.shifts)
                        memories = model._updated_memories(batches[use], features)
                        if use == 0:
                            write(number, batches[0], memories, to_write)
                        loss = self._backward(model, batches[use], memories, features, step)
                    shifts = min(team.shifts, number + 1)
                    team.average_gradients(params, active=team.parts * shifts * team.groups)
                    optimizer.step()
                    yield Step(loss, self._events_in(range(step + 1 - shifts, step + 1)))
            except BaseException:
                # Otherwise our own background thread, or another member, would wait for ever.
                memory.abandon()
                raise

    def _steps_in_memory(self, step: int) -> range:
        """Those before `step` since this group's memory was last cleared."""
        place = self._spans.index(self._span(step, self._team.group)) if step else 0
        return range(max(0, step - place), step)

    @torch.no_grad()
    def _rebuild(
        self, memory: _temporal.NodeMemory, model: Model, features: torch.Tensor, steps: range
    ) -> None:
        for number, step in enumerate(steps):
            question = self._stream.question_on(self._own_parts(step)[1], 0, 0)
            (batch,) = with_memories([question], memory, number)
            self._write(memory, number, step, batch, model._updated_memories(batch, features))

    def _backward(
        self, model: Model, batch: Batch, memories: torch.Tensor, features: torch.Tensor, step: int
    ) -> float | None:
        if batch.sources == 0:  # The last batch may have fewer events than parts.
            return None
        dropout = generator_for(
            "dropout", self._seed, step, self._team.rank, device=features.device
        )
        scores = model._scores(batch, memories, features, dropout)
        assert batch.counts is not None
        if batch.chances is not None:  # Or the model would learn how negatives are drawn.
            scores = scores - batch.chances.to(scores.device, non_blocking=True).log()
        rivals = scores.where(batch.counts.to(scores.device, non_blocking=True), -math.inf)
        loss = (rivals.logsumexp(1) - scores[:, 0]).mean()
        loss.backward()  # type: ignore[no-untyped-call]
        if self._team.size > 1 and all(param.grad is None for param in model.parameters()):
            raise ValueError("an optimizer that steps in backward cannot serve several trainers")
        return loss.item()

    def _write(
        self,
        memory: _temporal.NodeMemory,
        number: int,
        step: int,
        batch: Batch,
        memories: torch.Tensor,
    ) -> None:
        if self._span(step, self._team.group) is self._spans[-1]:
            memory.clear(number)
        else:
            self._stream.write(memory, number, self._own_parts(step)[1], batch, memories)

    def _span(self, step: int, group: int) -> range:
        count = len(self._spans)
        return self._spans[(step + group * count // self._team.groups) % count]

    def _own_parts(self, step: int) -> list[range]:
        """Of the events to predict, and of those to write."""
        span, part, parts = self._span(step, self._team.group), self._team.part, self._team.parts
        wholes = (span, self._stream.settled_by(span))
        return [it[len(it) * part // parts : len(it) * (part + 1) // parts] for it in wholes]

    def _events_in(self, steps: range) -> int:
        groups = range(self._team.groups)
        return sum(len(self._span(step, group)) for step in steps for group in groups)
