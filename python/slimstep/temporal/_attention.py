"""The neighbours' weighted sums, as a function that autograd can go through."""

from typing import Any

import torch
from torch import Tensor

from slimstep import _temporal


def attend(
    sample: _temporal.Sample,
    queries: Tensor,
    states: Tensor,
    features: Tensor,
    frequencies: Tensor,
    keep: Tensor | None,
) -> Tensor:
    """The arguments are those of `Attention` in csrc/temporal/attention.h."""
    sums: Tensor = _Attend.apply(sample, queries, states, features, frequencies, keep)
    return sums


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, sample: _temporal.Sample, queries: Tensor, states: Tensor, *rest: Any
    ) -> Tensor:
        attention = _temporal.Attention(sample, queries.contiguous(), states.contiguous(), *rest)
        ctx.attention = attention
        return attention.forward()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.attention.backward(gradient.contiguous()), None, None, None
