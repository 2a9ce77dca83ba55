"""The inputs of `check`'s cases, and how far a result may lie from the reference."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import slimstep
from slimstep import _reference as reference
from slimstep._int8 import Int8Weight
from slimstep.cli.common.machine import DTYPES

WEIGHT_FORMATS = (*DTYPES, "int8")
STATE_BITS = (32, 16, 8)
# What fp32 arithmetic in any order may lose, as a share of the largest value of its kind.
ARITHMETIC = 1e-4


@dataclass(frozen=True)
class Case:
    name: str
    # Raises Mismatch if the device's kernels are wrong.
    run: Callable[[torch.device], None]


class Mismatch(Exception):
    def __init__(self, what: str, error: float, allowed: float) -> None:
        super().__init__(f"{what} is off by {error:.3g}, where {allowed:.3g} is allowed")
        self.error, self.allowed = error, allowed


def compare(what: str, actual: Tensor, expected: Tensor, allowed: Tensor | float = 0) -> None:
    """Element by element: a norm would hide one wrong element at the end of a row."""
    error = (exact(actual).reshape(expected.shape) - expected).abs()
    if (error <= allowed).all():
        return
    limit = torch.as_tensor(allowed, dtype=torch.float64).expand_as(error)
    worst = torch.unravel_index((error - limit).argmax(), error.shape)  # A NaN is the largest.
    place = f" at {[int(index) for index in worst]}" if worst else ""
    raise Mismatch(what + place, float(error[worst]), float(limit[worst]))


def exact(tensor: Tensor) -> Tensor:
    """A copy of the values in fp64, made without any of our kernels."""
    if isinstance(tensor, Int8Weight):
        codes, ranges, places, values = (part.cpu() for part in tensor.parts)
        return reference.int8_values(codes, ranges).put(places, values.double(), accumulate=True)
    return tensor.detach().to("cpu", torch.float64, copy=True)


def rounding(values: Tensor, stored: Tensor) -> Tensor:
    """The most that storing `values` as `stored` is stored may move each of them: one code."""
    size = values.abs()
    if isinstance(stored, Int8Weight):
        least, most = values.aminmax(dim=-1, keepdim=True)
        return (most - least) / 255 + 1e-6 * size.max()
    if stored.dtype == torch.int8:  # M, whose codes are square roots.
        return 2 * (size * size.max()).sqrt() / 127 + size.max() / 127**2
    if stored.dtype == torch.uint8:  # V, whose 254 steps span up to 32 octaves.
        return size * 32 / 254 + size.max() / 2**31
    limits = torch.finfo(stored.dtype)
    return limits.eps * size.clamp(min=limits.smallest_normal)


def noise(shape: tuple[int, ...], seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)


def placed(values: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor of an odd size starts one element into its memory, so it is not aligned either."""
    offset = values.numel() % 2
    memory = torch.empty(offset + values.numel(), dtype=dtype, device=device)
    return memory[offset:].view(values.shape).copy_(values)


def parameter(values: Tensor, weights: str, device: torch.device) -> Tensor:
    """With "int8", a matrix is quantized, and stands for bf16 as it does in most runs."""
    param = torch.nn.Parameter(placed(values, DTYPES.get(weights, torch.bfloat16), device))
    if weights != "int8" or values.dim() != 2:
        return param
    layer = torch.nn.Linear(1, 1, device="meta")
    layer.weight = param
    return slimstep.quantize_weights(layer).weight


def set_gradient(param: Tensor, values: Tensor) -> Tensor:
    param.grad = placed(values, param.dtype, param.device)
    return param.grad


def label(tensor: Tensor) -> str:
    return "x".join(map(str, tensor.shape))
