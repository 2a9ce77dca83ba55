"""This rank's part of each `DTensor` and of its gradient, which the engine takes in its place."""

import contextlib
import math
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from slimstep import _torch_compat as compat
from slimstep._native import _C
from slimstep._optim.placements import axes_of, describe
from slimstep._optim.presence import lacking_here

Groups = list[dict[str, Any]]
State = dict[Tensor, Any]
#: What each call lends to the engine. The parts go by their parameters' ids.
Lent = tuple[Groups, State, dict[int, _C.LocalPart]]


def dtensors_in(groups: Groups) -> list[Any]:
    # Importing it takes a second, and without it there are none.
    module = sys.modules.get("torch.distributed.tensor")
    if module is None:
        return []
    plain, dtensor = torch.nn.Parameter, module.DTensor
    params = (param for group in groups for param in group["params"])
    return [param for param in params if type(param) is not plain and isinstance(param, dtensor)]


class LocalParts:
    def __init__(self) -> None:
        self._wholes: list[Any] = []  # Held so that their ids stay their own.
        self._parts: dict[int, _C.LocalPart] = {}

    def of(self, groups: Groups) -> dict[int, _C.LocalPart]:
        wholes = dtensors_in(groups)
        self._parts = {id(whole): self._current(whole) for whole in wholes}
        self._wholes = wholes
        return self._parts

    def __contains__(self, param: Tensor) -> bool:
        return id(param) in self._parts

    def _current(self, whole: Any) -> _C.LocalPart:
        if (part := self._parts.get(id(whole))) is None:
            return _part_of(whole)
        # An empty tensor has the same address on every device.
        both = compat.local_part(whole), part.weights
        now, then = ((it.data_ptr(), it.dtype, it.device) for it in both)
        return part if now == then else _part_of(whole)

    @contextlib.contextmanager
    def with_gradients(self) -> Iterator[None]:
        """For the parts that `of` gave last."""
        lacking = set(map(id, lacking_here(self._wholes))) if self._wholes else set()
        try:
            for whole in self._wholes:
                part = self._parts[id(whole)]
                if id(whole) in lacking:  # In the type that other ranks' gradients have.
                    dtype = getattr(whole, "grad_dtype", None)
                    part.gradient = torch.zeros_like(part.weights, dtype=dtype)
                elif whole.grad is not None:
                    part.gradient = _gradient_of(whole, part.weights.shape)
                if part.gradient is not None:
                    torch.autograd.graph.increment_version(whole)
            yield
        finally:
            for part in self._parts.values():
                part.gradient = None

    @contextlib.contextmanager
    def with_gradient_of(self, param: Tensor) -> Iterator[dict[int, _C.LocalPart]]:
        """The parts to lend with one parameter, whose gradient all ranks have just got."""
        part = self._parts[id(param)]
        try:
            if param.grad is not None:
                part.gradient = _gradient_of(param, part.weights.shape)
                torch.autograd.graph.increment_version(param)
            yield {id(param): part}
        finally:
            part.gradient = None


def _part_of(whole: Any) -> _C.LocalPart:
    part = _C.LocalPart(whole.shape, axes_of(whole))
    local = compat.local_part(whole).detach()
    if list(local.shape) != part.sizes:
        if local.numel() > 0 or math.prod(part.sizes) > 0:
            raise ValueError(
                f"{describe(whole)} has a shard of shape {list(local.shape)}, but its placements "
                f"{whole.placements} give this rank {part.sizes}"
            )
        local = local.view(part.sizes).detach()
    part.weights = local
    return part


def _gradient_of(whole: Any, shape: torch.Size) -> Tensor:
    gradient = whole.grad
    if getattr(gradient, "device_mesh", None) != whole.device_mesh:
        raise ValueError(f"the gradient of {describe(whole)} is no DTensor on its device mesh")
    if gradient.placements != whole.placements:  # Sequence parallelism leaves partial sums.
        gradient = gradient.redistribute(whole.device_mesh, whole.placements)
    local = compat.local_part(gradient)
    return local if local.shape == shape else local.view(shape)
