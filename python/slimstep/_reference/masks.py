"""Which elements of a gradient Radius sends."""

import torch
from torch import Tensor


def update_sizes(
    weight: Tensor,
    moments: tuple[Tensor, Tensor],
    step: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
) -> Tensor:
    """The size of AdamW's update of each element. The largest are sent."""
    first, second = (
        moment.cpu().double() / (1 - beta**step)
        for moment, beta in zip(moments, betas, strict=True)
    )
    direction: Tensor = first / (second.sqrt() + eps)
    return (direction + weight_decay * weight.detach().cpu().double()).abs()


def mask_values(bits: Tensor, count: int) -> Tensor:
    """Bit i % 8 of byte i // 8 says whether element i is sent."""
    return (bits.cpu()[:, None] >> torch.arange(8) & 1).flatten()[:count].bool()
