"""The neighbours' weighted sums: fused on a CPU, and in plain torch on any other device."""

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
    if states.device.type != "cpu":
        return attend_unfused(sample, queries, states, features, frequencies, keep)
    sums: Tensor = _Fused.apply(sample, queries, states, features, frequencies, keep)
    return sums


def attend_unfused(
    sample: _temporal.Sample,
    queries: Tensor,
    states: Tensor,
    features: Tensor,
    frequencies: Tensor,
    keep: Tensor | None,
) -> Tensor:
    roots, neighbours, events, ages, frequencies = (
        tensor.to(states.device)
        for tensor in (sample.roots, sample.neighbours, sample.events, sample.ages, frequencies)
    )
    codes = (ages[..., None] * frequencies).cos().to(states.dtype)
    vectors = torch.cat([states[neighbours], features[events], codes], dim=-1)
    scores = torch.nn.functional.leaky_relu(vectors @ queries[:, roots].permute(1, 2, 0), 0.2)
    is_present = neighbours[..., None] >= 0
    weights: Tensor = scores.where(is_present, -1e30).softmax(1).mul(is_present).transpose(1, 2)
    return torch.einsum("rhn,rnc->hrc", weights if keep is None else weights * keep, vectors)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, sample: _temporal.Sample, queries: Tensor, states: Tensor, *rest: Any
    ) -> Tensor:
        attention = _temporal.Attention(sample, queries.contiguous(), states.contiguous(), *rest)
        sums, ctx.scores = attention.forward()
        ctx.attention = attention
        return sums

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.attention.backward(ctx.scores, gradient.contiguous()), None, None, None
