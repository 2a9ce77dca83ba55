"""The memory that a step borrows, which an optimizer can only report after it has taken one.

It follows csrc/optim/projection.cpp and renewal.cpp for the default `proj_type` on a CPU, and
counts only the terms that grow with the product of two sizes.
"""

from typing import Any

import torch
from torch import Tensor

_EXTRA_COLUMNS = 16


def workspace_bytes(param: Tensor, group: dict[str, Any]) -> int:
    """R, P, and the tile in which a matrix that is not fp32 is converted."""
    if not _is_projected(param, group):
        return 0
    small, large, rank = _sizes(param, group)
    tile = 0 if param.dtype == torch.float32 or rank == 1 else min(large // 8, 1024) * small
    return 4 * ((small + large) * rank + tile)


def renewal_bytes(param: Tensor, group: dict[str, Any]) -> int:
    """The temporaries of finding a new SVD basis."""
    if not _is_projected(param, group) or group.get("proj", "svd") != "svd":
        return 0
    small, large, rank = _sizes(param, group)
    fp32_copy = 0 if param.dtype == torch.float32 else 4 * small * large
    width = rank + _EXTRA_COLUMNS
    # eigh holds four fp64 squares: its input, its vectors and twice that as work space.
    if small <= 256 or 2 * width > small:
        return fp32_copy + 32 * small**2
    return fp32_copy + 4 * width * (3 * small + max(large, 8 * width))


def _is_projected(param: Tensor, group: dict[str, Any]) -> bool:
    return group.get("rank") is not None and param.dim() >= 2 and param.numel() > 0


def _sizes(param: Tensor, group: dict[str, Any]) -> tuple[int, int, int]:
    shape = param.shape[1:] if group.get("stacked") else param.shape
    small, large = sorted((shape[0], shape[1:].numel()))
    return small, large, min(group["rank"], small)
