"""Predicts a training run's memory from a model that has none."""

import copy
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import torch

from slimstep._int8 import Int8Weight
from slimstep.cli.common.models import quantize
from slimstep.cli.common.optimizers import OPTIMIZERS
from slimstep.cli.plan import activations
from slimstep.cli.plan.costs import Costs


@dataclass(frozen=True)
class Setup:
    """How a model is trained. Each field is the flag of the same name."""

    optimizer: str
    rank: int | None
    accumulate: int = 1
    int8_weights: bool = False
    step_in_backward: bool = False
    checkpoint_activations: bool = False
    ddp: bool = False


@dataclass(frozen=True)
class Prediction:
    """Bytes, for any batch size. Each part is at its own largest, so they do not add up."""

    weights: int
    gradients: int
    state: int
    scratch: int
    activations_per_sequence: int
    traced: bool
    # The whole use at each moment of a step: what is fixed, and what each sequence adds.
    totals: list[tuple[int, int]]

    def peak(self, batch: int) -> int:
        return max(fixed + batch * per_sequence for fixed, per_sequence in self.totals)

    def largest_batch(self, memory: int) -> int:
        """0 if not even one sequence fits."""
        if self.peak(1) > memory:
            return 0
        return min((memory - fixed) // each for fixed, each in self.totals if each)


class Predictor:
    """For one model on the meta device and one sequence length. It keeps the traces it makes."""

    def __init__(
        self, model: Any, seq_len: int, on_cpu: bool = False, loading_bytes: int = 0
    ) -> None:
        """`loading_bytes` is what is held before the first step, whatever the set-up."""
        self._model = model
        self._loading_bytes = loading_bytes
        self._timeline = cache(partial(activations.timeline, model, seq_len, on_cpu=on_cpu))

    def predict(self, setup: Setup) -> Prediction:
        """The worst step of a long run: all the state exists, and the SVD bases are renewed."""
        model = self._int8_model if setup.int8_weights else self._model
        recipe = OPTIMIZERS[setup.optimizer]
        optimizer: Any = recipe.build(model, recipe.lr, setup.rank)
        if setup.step_in_backward:
            optimizer.step_in_backward(setup.accumulate)
        report = optimizer.memory_report()
        gradients = report.renewal_gradient_bytes
        # DDP's buckets are a second copy of the gradients, and are never freed.
        buckets = gradients if setup.ddp else 0

        params = dict(model.named_parameters())
        costs = Costs(optimizer)
        workspace = max(costs.of(param)[1].workspace for param in params.values())
        renewals = {name: costs.of(param)[1].renewal for name, param in params.items()}
        weights = sum(map(_stored_bytes, [*params.values(), *model.buffers()]))
        resident = weights + report.state_bytes + workspace + buckets

        timeline = self._timeline(setup.checkpoint_activations)
        totals = [(self._loading_bytes, 0)]
        # From the second micro-batch on, the gradients are there before backward begins.
        held = gradients if setup.accumulate > 1 else 0
        for fixed, per_sequence, completed in timeline.moments:
            renewal = renewals[completed] if completed and setup.step_in_backward else 0
            totals.append((resident + held + fixed + renewal, per_sequence))
            if completed and setup.accumulate == 1 and not setup.step_in_backward:
                held += params[completed].nbytes
        if not setup.step_in_backward:
            totals.append((resident + gradients + max(renewals.values()), 0))
        return Prediction(
            weights=weights,
            gradients=gradients + buckets,
            state=report.state_bytes,
            scratch=workspace + max(renewals.values()),
            activations_per_sequence=max(moment.per_sequence for moment in timeline.moments),
            traced=timeline.traced,
            totals=totals,
        )

    @cached_property
    def _int8_model(self) -> Any:
        return quantize(copy.deepcopy(self._model))


def _stored_bytes(tensor: torch.Tensor) -> int:
    if isinstance(tensor, Int8Weight):
        return sum(part.nbytes for part in tensor.parts)
    return tensor.nbytes
