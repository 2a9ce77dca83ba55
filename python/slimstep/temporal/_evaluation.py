"""Predictions from a memory that is rebuilt with the model's present weights."""

from typing import Literal

import torch
from torch import Tensor

from slimstep import _temporal
from slimstep.temporal._batches import Question, Stream, cut, generator_for, with_memories
from slimstep.temporal._model import Model
from slimstep.temporal._team import Team

#: How many destinations an event is ranked against.
Rivals = int | Literal["all"]

NEGATIVES = 49
# A batch's drawn negatives are all in memory at once.
MOST_DRAWN = 999
_CANDIDATES_AT_ONCE = 9_000


class Replay:
    """Walks the stream from its start, with a node memory of its own."""

    def __init__(self, model: Model, stream: Stream) -> None:
        self._model, self._stream = model, stream
        self._features = model._standardised(stream.events.features)
        self._memory = _temporal.NodeMemory(stream.events.nodes, model.width, 1, 1, 0, "")
        self._batches = 0

    @torch.no_grad()
    def take_in(self, span: range, question: Question | None = None) -> Tensor | None:
        """Answers the question, if there is one, before memory learns of the events."""
        settled = self._stream.settled_by(span)
        if question is None:
            questions = [self._stream.question_on(settled, negatives=0, neighbours=0)]
        else:
            questions = [question, *self._stream.question_for_write(span, settled)]
        batches = with_memories(questions, self._memory, self._batches)
        memories = [self._model._updated_memories(batch, self._features) for batch in batches]
        self._stream.write(self._memory, self._batches, settled, batches[-1], memories[-1])
        self._batches += 1
        return (
            self._model._scores(batches[0], memories[0], self._features).cpu() if question else None
        )

    def answer(self, question: Question, span: range = range(0)) -> Tensor:
        scores = self.take_in(span, question)
        assert scores is not None
        return scores


def evaluate(
    model: Model, stream: Stream, part: int, batch_size: int, team: Team, rivals: Rivals
) -> dict[str, float]:
    """On `part` of the split. Each group's first member takes a share of the batches."""
    *earlier, scored = stream.events._split()[: part + 1]
    results = torch.zeros(len(scored), 5)
    if team.member == 0:
        replay = Replay(model, stream)
        for span in (span for whole in earlier for span in cut(whole, batch_size)):
            replay.take_in(span)
        for number, span in enumerate(cut(scored, batch_size)):
            if number % team.groups != team.group:
                replay.take_in(span)
                continue
            rows = slice(span.start - scored.start, span.stop - scored.start)
            results[rows] = _results_of(replay, stream, span, model.neighbours, rivals)
    results = results.to(model.feature_mean.device)
    team.sum_in_place(results)
    if not results.isfinite().all():
        raise ValueError("the model's scores are not finite: train with a lower learning rate")
    own, baseline, positives, negatives, has_negative = results.cpu().double().T
    return {
        "mrr": own.mean().item(),
        "average_precision": average_precision(positives, negatives[has_negative > 0]),
        "baseline_mrr": baseline.mean().item(),  # Of ranking by when the pair last met.
    }


def _results_of(
    replay: Replay, stream: Stream, span: range, neighbours: int, rivals: Rivals
) -> Tensor:
    """For each event: the model's and the baseline's reciprocal ranks, the scores of the true
    destination and of a drawn one, and whether there is such a one."""

    def ahead_in(question: Question, scores: Tensor) -> Tensor:
        recency = -question.pair_history[..., 1].amin(-1).T
        return torch.stack([ranked_ahead(it, question.counts) for it in (scores, recency)], 1)

    ahead = torch.zeros(len(span), 2)
    if rivals == "all":
        for some in cut(stream.destinations, max(1, _CANDIDATES_AT_ONCE // len(span))):
            question = stream.question_against(span, some, neighbours)
            ahead += ahead_in(question, replay.answer(question))
    drawn = evaluation_question(stream, span, neighbours, 1 if rivals == "all" else rivals)
    scores = replay.answer(drawn, span)
    if rivals != "all":
        ahead = ahead_in(drawn, scores)
    assert drawn.counts is not None
    return torch.cat([1 / (1 + ahead), scores[:, :2], drawn.counts[:, 1:2]], 1)


def evaluation_question(
    stream: Stream, span: range, neighbours: int, negatives: int = NEGATIVES
) -> Question:
    """Every run on these events meets the same negatives, whatever its seed."""
    return stream.question_on(span, negatives, neighbours, generator_for("evaluation", span.start))


def next_destinations(model: Model, stream: Stream, source: int, batch_size: int) -> Tensor:
    """Each possible destination's probability, a second after the last event."""
    replay = Replay(model, stream)
    for span in cut(range(len(stream.events)), batch_size):
        replay.take_in(span)
    scores = []
    for span in cut(stream.destinations, _CANDIDATES_AT_ONCE):
        columns = torch.arange(span.start, span.stop)[:, None]
        time = stream.times[-1:] + 1
        question = stream.question(torch.tensor([source]), columns, time, model.neighbours)
        scores.append(replay.answer(question)[0])
    return torch.cat(scores).softmax(0)


def ranked_ahead(scores: Tensor, counts: Tensor | None) -> Tensor:
    """How many columns beat the first. A tie is half of one, and a NaN comes last."""
    true, others = scores[:, :1], scores[:, 1:]
    ahead = (others <= true).logical_not() + (others == true) / 2
    return (ahead if counts is None else ahead * counts[:, 1:]).sum(1)


def average_precision(positives: Tensor, negatives: Tensor) -> float:
    """The mean, over the positives, of the precision among all that score at least as high."""

    def at_least_as_high(scores: Tensor) -> Tensor:
        return len(scores) - torch.searchsorted(scores.sort().values, positives.contiguous())

    hits = at_least_as_high(positives)
    return (hits / (hits + at_least_as_high(negatives)).clamp(min=1)).mean().item()
