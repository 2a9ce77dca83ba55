"""Trains a model on a stream, keeps the best one, and answers with it."""

import bisect
import contextlib
import copy
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from slimstep import _temporal
from slimstep._optimizers import AdamW
from slimstep.temporal._batches import Stream
from slimstep.temporal._evaluation import MOST_DRAWN, NEGATIVES, Rivals, evaluate, next_destinations
from slimstep.temporal._events import Events
from slimstep.temporal._migration import from_version_1
from slimstep.temporal._model import Model, StaticModel, require_whole
from slimstep.temporal._room import require_room
from slimstep.temporal._team import form_team
from slimstep.temporal._training import Training

FORMAT_VERSION = 2
_STATIC_EPOCHS, _STATIC_LEARNING_RATE = 8, 1e-3
_VALIDATION, _TEST = 1, 2


def usual_lr(trainers: int) -> float:
    """AdamW's."""
    return 1e-2 * math.sqrt(trainers)


@dataclass(frozen=True)
class Progress:
    """What `Trainer.fit` reports after each step. `loss` is this process's own."""

    step: int
    steps: int
    loss: float | None
    events_per_second: float
    validation_mrr: float | None  # Given at the end of an epoch, when the trainer can be saved.


class Trainer:
    """Trains `model` on `events` with `optimizer`, or AdamW. `seed` fixes negatives and dropout.

    Under torch.distributed, every process makes one, and calls each method with the others.
    `parallelism` is (i, j, k): mini-batch, epoch and memory parallelism. The default has as large
    a k as RAM allows. `batch_size` is each trainer's, and `negatives` each training event's.
    Validation and the test rank each event against `eval_negatives` destinations, or "all".
    """

    def __init__(
        self,
        model: Model,
        events: Events,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        batch_size: int = 600,
        negatives: int = 3,
        eval_negatives: Rivals = NEGATIVES,
        seed: int = 0,
        parallelism: tuple[int, int, int] | None = None,
    ) -> None:
        require_whole(1, batch_size=batch_size, negatives=negatives)
        require_whole(0, seed=seed)
        if eval_negatives != "all" and (
            type(eval_negatives) is not int or not 1 <= eval_negatives <= MOST_DRAWN
        ):
            raise ValueError(
                f"eval_negatives must be 'all' or an integer from 1 to {MOST_DRAWN}, "
                f"but it is {eval_negatives!r}"
            )
        _require_fit(model, events, optimizer)
        memory_bytes = events.nodes * _temporal.NodeMemory.bytes_per_node(model.width)
        require_room(2 * memory_bytes, f"{events.nodes:,} nodes of width {model.width:,}")
        rivals = 1 if eval_negatives == "all" else eval_negatives
        for part, others in zip(events._split()[:2], (negatives, rivals), strict=True):
            _require_room_for_batch(model, min(batch_size, len(part)), others)
        self._team = form_team(parallelism, memory_bytes)
        self._settings = {"batch_size": batch_size, "negatives": negatives, "seed": seed}
        own = (events._digest, model._options(), self._settings, eval_negatives, parallelism)
        if any(theirs != own for theirs in self._team.gather(own)):
            raise ValueError("the processes have different events or options")
        self._team.copy_from_first(model)
        self.model, self.events = model, events
        self.optimizer = optimizer or AdamW(model, lr=usual_lr(self._team.size), weight_decay=0)
        self._stream = Stream(events)
        self._training = Training(self._stream, self._team, **self._settings)
        #: A copy of the model at its best epoch.
        self.best_model = copy.deepcopy(model)
        #: One for each epoch so far.
        self.validation_mrr: list[float] = []
        #: That of `best_model`, from 1. It is 0 before the first.
        self.best_epoch = 0
        self._eval_negatives = eval_negatives
        # What the best epoch's score was ranked against. None if that held true destinations too.
        self._best_ranked_against: Rivals | None = eval_negatives

    @property
    def parallelism(self) -> tuple[int, int, int]:
        """The (i, j, k) in use."""
        return self._team.parts, self._team.shifts, self._team.groups

    def fit(self, epochs: int, progress: Callable[[Progress], object] | None = None) -> None:
        """Trains until `epochs` are done in all, and calls `progress` after each step."""
        require_whole(0, epochs=epochs)
        done = len(self.validation_mrr)
        if done and self._best_ranked_against != self._eval_negatives:
            scores = self._evaluated(self._best_on_device(), _VALIDATION)
            self.validation_mrr[self.best_epoch - 1] = scores["mrr"]
        self._best_ranked_against = self._eval_negatives
        if epochs <= done:
            return
        if not all(self.events._split()):
            raise ValueError(
                f"{len(self.events)} events have too few distinct times to split into training, "
                "validation and test"
            )
        if self.model.static is not None and not self.model.static.any():
            self.model.static.copy_(self._pretrained_table())
        steps_by = self._training.steps_by
        steps = range(steps_by(done), max(steps_by(epochs), steps_by(done) + 1))
        events, seconds, started = 0, 0.0, time.perf_counter()
        with contextlib.closing(self._training.steps(self.model, self.optimizer, steps)) as taken:
            for number, step in enumerate(taken, steps.start + 1):
                events, seconds = events + step.events, seconds + time.perf_counter() - started
                # On a short stream, one step of many trainers can end several epochs.
                ended = bisect.bisect(range(done + 1, epochs + 1), number, key=steps_by)
                mrr = self._validate(ended) if ended else None
                done += ended
                if progress:
                    progress(Progress(number, steps.stop, step.loss, events / seconds, mrr))
                started = time.perf_counter()

    def test(self) -> dict[str, float]:
        """The best model's `mrr` and `average_precision`, and `baseline_mrr`, on the test split."""
        if not self.events._split()[_TEST]:
            raise ValueError("the events are too few to have a test split")
        return self._evaluated(self._best_on_device(), _TEST)

    def likeliest(self, source: str | int, count: int = 10) -> list[tuple[str, float]]:
        """The best model's next destinations for the node of this name, and their chances."""
        require_whole(1, count=count)
        names, first = self.events.names, self.events.first_destination
        if str(source) not in names[:first]:
            raise ValueError(f"no source is named {str(source)!r}")
        node, batch_size = names.index(str(source)), self._settings["batch_size"]
        chances = next_destinations(self._best_on_device(), self._stream, node, batch_size)
        values, places = (it.tolist() for it in chances.topk(min(count, len(chances))))
        return [(names[(first or 0) + i], value) for i, value in zip(places, values, strict=True)]

    def state_dict(self) -> dict[str, Any]:
        """The same on every process. Take it at the end of an epoch."""
        return {
            "version": FORMAT_VERSION,
            "options": self.model._options(),
            "settings": dict(self._settings),
            "events_digest": self.events._digest,
            "validation_mrr": list(self.validation_mrr),
            "best_epoch": self.best_epoch,
            "best_ranked_against": self._best_ranked_against,
            "model": self.model.state_dict(),
            "best_model": self.best_model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Changes nothing if it raises. Without a static memory, the events may be other ones,
        on which epochs then count from 0."""
        own = self.state_dict()
        if isinstance(state.get("version"), int) and state["version"] > FORMAT_VERSION:
            raise ValueError(f"the state has format {state['version']}: upgrade slimstep")
        if state.get("version") == 1:
            state = from_version_1(state, self.model, self.optimizer)
        if missing := own.keys() - state.keys():
            raise ValueError(f"this is not a temporal trainer's state: it has no {min(missing)!r}")
        if state["options"] != own["options"]:
            raise ValueError(f"the saved model has {state['options']}, and this {own['options']}")
        has_same_events = state["events_digest"] == own["events_digest"]
        if has_same_events and state["settings"] != own["settings"]:
            raise ValueError(f"the saved run has {state['settings']}, and this {own['settings']}")
        if self.model.static is not None and not has_same_events:
            raise ValueError("the saved static memory is that of other events")
        for name, tensor in own["model"].items():
            for saved in (state["model"].get(name), state["best_model"].get(name)):
                if saved is None or saved.shape != tensor.shape:
                    raise ValueError(f"the saved model does not fit these events' features: {name}")
        self.optimizer.load_state_dict(state["optimizer"])
        self.model.load_state_dict(state["model"], strict=False)
        self.best_model.load_state_dict(state["best_model"], strict=False)
        self.validation_mrr = list(state["validation_mrr"]) if has_same_events else []
        self.best_epoch = state["best_epoch"] if has_same_events else 0
        self._best_ranked_against = state["best_ranked_against"]

    def _best_on_device(self) -> Model:
        return self.best_model.to(self.model.feature_mean.device)

    def _evaluated(self, model: Model, part: int) -> dict[str, float]:
        batch_size = self._settings["batch_size"]
        return evaluate(model, self._stream, part, batch_size, self._team, self._eval_negatives)

    def _validate(self, epochs: int) -> float:
        mrr = self._evaluated(self.model, _VALIDATION)["mrr"]
        if not self.best_epoch or mrr > self.validation_mrr[self.best_epoch - 1]:
            self.best_model.load_state_dict(self.model.state_dict())
            self.best_epoch = len(self.validation_mrr) + 1
        self.validation_mrr += [mrr] * epochs
        return mrr

    def _pretrained_table(self) -> torch.Tensor:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._settings["seed"])
            model = StaticModel(self.events, self.model).to(self.model.feature_mean.device)
        optimizer = AdamW(model, lr=_STATIC_LEARNING_RATE * self._team.size, weight_decay=0)
        steps = range(self._training.steps_by(_STATIC_EPOCHS))
        for _ in self._training.steps(model, optimizer, steps):
            pass
        return model.table.detach()


def _require_room_for_batch(model: Model, events: int, negatives: int) -> None:
    """Each root has its sampled neighbours, their scores and weights, and its sums and layers."""
    floats = model.heads * (2 * model.neighbours + model.key.in_features) + 3 * model.width
    root_bytes = 24 * model.neighbours + 4 * floats
    what = (
        f"a batch of {events:,} events, each with {negatives:,} negatives "
        f"and {model.neighbours:,} neighbours,"
    )
    require_room(events * (2 + negatives) * root_bytes, what, model.feature_mean.device)


def _require_fit(model: Model, events: Events, optimizer: torch.optim.Optimizer | None) -> None:
    stepped = [p for group in optimizer.param_groups for p in group["params"]] if optimizer else []
    if not set(stepped) <= set(model.parameters()):
        raise ValueError("the optimizer has parameters that are not this model's")
    if len(model.feature_mean) != events.features.shape[1]:
        raise ValueError(f"the model takes {len(model.feature_mean)} features, and gets {events}")
    if model.static is not None and len(model.static) != events.nodes:
        raise ValueError(f"the static memory has {len(model.static)} nodes, and gets {events}")
    if model.score.weight.dtype != torch.float32:
        raise ValueError(f"the model must be in float32, and is in {model.score.weight.dtype}")
