"""The `P` that a parameter's key gives. It is part of the stored format, and never changes."""

import math

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF
_NORMAL, _SIGN, _SHIFT = range(3)


def _multiply(words: Tensor, factor: int) -> tuple[Tensor, Tensor]:
    """The product's high and low word. It is taken in halves, since int64 would overflow."""
    low = words * (factor & 0xFFFF)
    high = words * (factor >> 16) + (low >> 16)
    return high >> 16, (high & 0xFFFF) << 16 | low & 0xFFFF


def philox(counters: Tensor, key: int) -> Tensor:
    """Philox4x32-10 (Salmon et al. 2011) of each row of four 32-bit words."""
    a, b, c, d = counters.unbind(-1)
    for turn in range(10):
        key_low = (key + turn * 0x9E3779B9) & _WORD
        key_high = ((key >> 32) + turn * 0xBB67AE85) & _WORD
        a_high, a_low = _multiply(a, 0xD2511F53)
        c_high, c_low = _multiply(c, 0xCD9E8D57)
        a, b, c, d = c_high ^ b ^ key_low, c_low, a_high ^ d ^ key_high, a_low
    return torch.stack([a, b, c, d], dim=-1)


def _words(count: int, key: int, renewal: int, stream: int) -> Tensor:
    """Blocks x 4 x 16 words, for at least `count` entries: a counter fills a column of a block."""
    index = torch.arange(math.ceil(count / 64) * 16)
    rest = [torch.full_like(index, word) for word in (renewal, stream)]
    counters = torch.stack([index & _WORD, index >> 32, *rest], dim=-1)
    return philox(counters, key).view(-1, 16, 4).mT


def _uniform(words: Tensor) -> Tensor:
    return ((words >> 9).double() + 0.5) / 2**23


def random_projection(rows: int, rank: int, key: int, renewal: int, matrix: int = 0) -> Tensor:
    """Normals of variance 1 / rank, by Box-Muller from each pair of a counter's words."""
    words = _words(rows * rank, key, renewal, 4 * matrix + _NORMAL)
    size, turn = words[:, 0::2], words[:, 1::2]
    radius = (-2 * _uniform(size).log() / rank).sqrt() * (1 - (turn & 2))
    angle = (_uniform(turn) - 0.5) * math.pi / 2
    swapped, cosine, sine = turn & 1 == 1, radius * angle.cos(), radius * angle.sin()
    pairs = torch.stack([sine.where(swapped, cosine), cosine.where(swapped, sine)], dim=2)
    return pairs.flatten()[: rows * rank].view(rows, rank)


def sketch_projection(rows: int, rank: int, key: int, renewal: int, matrix: int = 0) -> Tensor:
    """Row k has one sign, in column (k + shift[k // rank]) mod rank."""
    row = torch.arange(rows)
    signs = 1 - 2 * (_words(rows, key, renewal, 4 * matrix + _SIGN).flatten()[row] >> 31)
    shifts = _words(rows, key, renewal, 4 * matrix + _SHIFT).flatten() * rank >> 32
    projection = torch.zeros(rows, rank, dtype=torch.float64)
    projection[row, (row + shifts[row // rank]) % rank] = signs.double()
    return projection
