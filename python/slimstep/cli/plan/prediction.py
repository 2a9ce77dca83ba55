"""Predicts a training run's memory from a model that has none."""

import bisect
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
from slimstep.cli.plan.logits import LossMemory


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
    no_hold_gradients: bool = False


@dataclass(frozen=True)
class Prediction:
    """Bytes, for any batch size. Each part is at its own largest, so they do not add up."""

    weights: int
    # The part of the weights that is the embedding and the head.
    embeddings: int
    gradients: int
    state: int
    scratch: int
    activations_per_sequence: int
    traced: bool
    # The whole use at each moment of a step: what is fixed, and what each sequence adds.
    totals: list[tuple[int, int]]
    # The same as the loss begins, which adds its own.
    before_loss: tuple[int, int]
    loss: LossMemory
    seq_len: int

    def peak(self, batch: float) -> int:
        """A fraction stands for a shorter sequence."""
        fixed, per_sequence = self.before_loss
        in_loss = fixed + batch * per_sequence + self.loss.peak(round(batch * self.seq_len))
        return round(max(in_loss, *(fixed + batch * each for fixed, each in self.totals)))

    def largest_batch(self, memory: int) -> int:
        """0 if not even one sequence fits."""
        if self.peak(1) > memory:
            return 0
        most = min((memory - fixed) // each for fixed, each in self.totals if each)
        return bisect.bisect_right(range(1, most + 1), memory, key=self.peak)


class Predictor:
    """For one model on the meta device and one sequence length. It keeps the traces it makes."""

    def __init__(
        self, model: Any, seq_len: int, on_cpu: bool = False, loading_bytes: int = 0
    ) -> None:
        """`loading_bytes` is what is held before the first step, whatever the set-up."""
        self._model, self._seq_len = model, seq_len
        self._loading_bytes = loading_bytes
        self._timeline = cache(partial(activations.timeline, model, seq_len, on_cpu=on_cpu))

    def predict(self, setup: Setup) -> Prediction:
        """The worst step of a long run: all the state exists, and the SVD bases are renewed."""
        model = self._int8_model if setup.int8_weights else self._model
        recipe = OPTIMIZERS[setup.optimizer]
        optimizer: Any = recipe.build(model, recipe.lr, setup.rank)
        if setup.step_in_backward:
            optimizer.step_in_backward(setup.accumulate, hold_gradients=not setup.no_hold_gradients)
        report = optimizer.memory_report()
        gradients = report.renewal_gradient_bytes
        # DDP's buckets are a second copy of the gradients, and are never freed.
        buckets = gradients if setup.ddp else 0

        params = dict(model.named_parameters())
        costs = Costs(optimizer)
        trained = {name: param for name, param in params.items() if param.requires_grad}
        workspace = max(costs.of(param)[1].workspace for param in trained.values())
        renewals = {name: costs.of(param)[1].renewal for name, param in trained.items()}
        weights = sum(map(_stored_bytes, [*params.values(), *model.buffers()]))
        resident = weights + report.state_bytes + workspace + buckets

        timeline = self._timeline(setup.checkpoint_activations)
        totals = []
        # From the second micro-batch on, the gradients are there before backward begins.
        held = gradients if setup.accumulate > 1 else 0
        if setup.no_hold_gradients:  # Only GaLore's sums, and not the one that is passing.
            held = gradients - max(param.nbytes for param in trained.values())
        for fixed, per_sequence, completed in timeline.moments:
            renewal = renewals[completed] if completed and setup.step_in_backward else 0
            totals.append((resident + held + fixed + renewal, per_sequence))
            if completed and setup.accumulate == 1 and not setup.step_in_backward:
                held += params[completed].nbytes
        before_loss = (0, 0) if timeline.loss_at is None else totals[timeline.loss_at]
        totals.append((self._loading_bytes, 0))
        if not setup.step_in_backward:
            totals.append((resident + gradients + max(renewals.values()), 0))
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        return Prediction(
            weights=weights,
            embeddings=sum(it.nbytes for it in {end.weight for end in ends if end is not None}),
            gradients=gradients + buckets,
            state=report.state_bytes,
            scratch=workspace + max(renewals.values()),
            activations_per_sequence=max(moment.per_sequence for moment in timeline.moments),
            traced=timeline.traced,
            totals=totals,
            before_loss=before_loss,
            loss=timeline.loss,
            seq_len=self._seq_len,
        )

    @cached_property
    def _int8_model(self) -> Any:
        return quantize(copy.deepcopy(self._model))


def _stored_bytes(tensor: torch.Tensor) -> int:
    if isinstance(tensor, Int8Weight):
        return sum(part.nbytes for part in tensor.parts)
    return tensor.nbytes
