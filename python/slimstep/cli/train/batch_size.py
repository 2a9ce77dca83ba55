"""How many micro-batches each step of `slimstep train` takes, and what their noise says of that."""

import math
from typing import Any

import torch

from slimstep import AdaptiveSampler
from slimstep.cli.common.formatting import note
from slimstep.cli.common.layout import RankLayout
from slimstep.cli.common.settings import Settings

_MEASURED_STEPS = 10
_FAR_PAST = 10


class BatchSize:
    """Fixed, or chosen by the sampler. A fixed one is measured for a few steps after warm-up."""

    def __init__(self, model: torch.nn.Module, settings: Settings, layout: RankLayout) -> None:
        self._model, self._settings, self._layout = model, settings, layout
        theta = settings.adaptive_batch
        self._sampler = None if theta is None else AdaptiveSampler(model, theta)
        self._micro_batches = settings.accumulate
        #: Trained on since the run began.
        self.tokens = 0
        #: In sequences, or None while it is not known.
        self.critical: int | None = None

    @property
    def sequences(self) -> int:
        return self._micro_batches * self._settings.batch

    def begin_step(self, step: int) -> int:
        """Returns the step's number of sequences."""
        if self._settings.adaptive_batch is None:
            self._measure_fixed(step)
        elif self._sampler:
            self._micro_batches = self._sampler.next_count()
            self.critical = self._critical(self._sampler)
        self.tokens += self.sequences * self._settings.seq_len
        return self.sequences

    def observe(self) -> None:
        if self._sampler:
            self._sampler.observe()

    def status(self) -> str:
        if self._settings.adaptive_batch is None:
            return ""
        return f"batch {self.sequences}, critical {self.critical or 'unknown'}"

    def state_dict(self) -> dict[str, Any]:
        sampler = self._sampler if self._settings.adaptive_batch else None
        return {"tokens": self.tokens, "sampler": sampler and sampler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._sampler:
            self._sampler.load_state_dict(state["sampler"])
        self.tokens = state["tokens"]

    def _critical(self, sampler: AdaptiveSampler) -> int | None:
        count = sampler.critical_count
        if count is None or math.isinf(count):
            return None
        return max(1, round(count * self._settings.batch / self._layout.dp))

    def _measure_fixed(self, step: int) -> None:
        settings, first = self._settings, self._settings.steps // 5
        # Noise shows only between micro-batches, and in whole gradients.
        is_whole = self._layout.shards == 1 and not (settings.step_in_backward or settings.radius)
        if step == first and is_whole and settings.accumulate * self._layout.dp > 1:
            self._sampler = AdaptiveSampler(self._model, theta=1)
        elif self._sampler and step < first + _MEASURED_STEPS:
            self._sampler.next_count()
        elif self._sampler:
            self.critical, self._sampler = self._critical(self._sampler), None
            if self.critical and self.sequences > _FAR_PAST * self.critical:
                note(
                    f"warning: a step takes {self.sequences} sequences, and the critical batch "
                    f"size is about {self.critical}. Most of them add nothing for now: lower "
                    "--batch or --accumulate, or give --adaptive-batch"
                )
