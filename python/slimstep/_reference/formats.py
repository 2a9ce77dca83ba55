"""The values that the stored codes stand for."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

BLOCK = 256  # elements that share their scales


def _per_element(scales: Tensor, length: int) -> tuple[Tensor, ...]:
    """Each field of (..., blocks, fields), repeated for the `length` elements of the blocks."""
    return scales.cpu().repeat_interleave(BLOCK, dim=-2)[..., :length, :].unbind(-1)


def int8_values(codes: Tensor, ranges: Tensor) -> Tensor:
    """Weights: 256 even levels in each block of a row."""
    scale, offset = _per_element(ranges.double(), codes.shape[-1])
    return codes.cpu() * scale + offset


def basis_values(codes: Tensor, ranges: Tensor, rows: int, rank: int) -> Tensor:
    """A 4-bit basis. The low halves of a block's 128 bytes come first, and then the high ones."""
    levels = torch.cat([codes & 15, codes >> 4], dim=-1).flatten()
    return int8_values(levels, ranges)[: rows * rank].view(rows, rank)


def exact_moment(state: Mapping[str, Any], key: str) -> Tensor:
    """A moment of `opt.state` in fp64, whatever its codec."""
    if "codec" in state:
        return moment_values(state[key], state["moment_scales"])
    return torch.as_tensor(state[key]).to("cpu", torch.float64, copy=True)


def moment_values(codes: Tensor, scales: Tensor) -> Tensor:
    """8-bit state: `M` from int8 codes, and `V` from uint8 ones."""
    # Scales of three dimensions say that each row or matrix starts a block.
    code = codes.cpu().long().reshape(*scales.shape[:-2], -1)
    largest_m, largest_v, least_v = _per_element(scales, code.shape[-1])
    if codes.dtype == torch.int8:
        return (code * code.abs() * largest_m.double() / 127**2).view(codes.shape)
    # V's codes are evenly spaced in a float's bits, which are close to its logarithm.
    top, bottom = largest_v.view(torch.int32), least_v.view(torch.int32)
    bits = top - (255 - code) * ((top - bottom) // 254).clamp(min=1)
    return bits.where(code > 0, 0).int().view(torch.float32).double().view(codes.shape)
