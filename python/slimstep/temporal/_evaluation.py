"""Predictions from a memory that is rebuilt with the model's present weights."""

import torch
from torch import Tensor

from slimstep import _temporal
from slimstep.temporal._batches import Question, Stream, cut, generator_for, with_memories
from slimstep.temporal._model import Model
from slimstep.temporal._team import Team

NEGATIVES = 49
_CANDIDATES_AT_ONCE = 30_000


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
    model: Model, stream: Stream, part: int, batch_size: int, team: Team
) -> dict[str, float]:
    """On `part` of the split. Each group's first member takes a share of the batches."""
    *earlier, scored = stream.events._split()[: part + 1]
    results = torch.zeros(len(scored), 4)
    if team.member == 0:
        replay = Replay(model, stream)
        for span in (span for whole in earlier for span in cut(whole, batch_size)):
            replay.take_in(span)
        for number, span in enumerate(cut(scored, batch_size)):
            if number % team.groups != team.group:
                replay.take_in(span)
                continue
            question = evaluation_question(stream, span, model.neighbours)
            scores = replay.answer(question, span)
            recency = -question.pair_history[..., 1].amin(-1).T
            ranks = [reciprocal_ranks(scores), reciprocal_ranks(recency)]
            rows = slice(span.start - scored.start, span.stop - scored.start)
            results[rows] = torch.stack([*ranks, scores[:, 0], scores[:, 1]], 1)
    results = results.to(model.feature_mean.device)
    team.sum_in_place(results)
    if not results.isfinite().all():
        raise ValueError("the model's scores are not finite: train with a lower learning rate")
    own, baseline, positives, negatives = results.cpu().double().T
    return {
        "mrr": own.mean().item(),
        "average_precision": average_precision(positives, negatives),
        "baseline_mrr": baseline.mean().item(),  # Of ranking by when the pair last met.
    }


def evaluation_question(stream: Stream, span: range, neighbours: int) -> Question:
    """Every run on these events meets the same negatives, whatever its seed."""
    return stream.question_on(span, NEGATIVES, neighbours, generator_for("evaluation", span.start))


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


def reciprocal_ranks(scores: Tensor) -> Tensor:
    """Of the first column. Ties share their mean rank, and a NaN comes last."""
    true, others = scores[:, :1], scores[:, 1:]
    ahead = (others <= true).logical_not().sum(1) + (others == true).sum(1) / 2
    return 1 / (1 + ahead)


def average_precision(positives: Tensor, negatives: Tensor) -> float:
    """The mean, over the positives, of the precision among all that score at least as high."""

    def at_least_as_high(scores: Tensor) -> Tensor:
        return len(scores) - torch.searchsorted(scores.sort().values, positives.contiguous())

    hits = at_least_as_high(positives)
    return (hits / (hits + at_least_as_high(negatives)).clamp(min=1)).mean().item()
