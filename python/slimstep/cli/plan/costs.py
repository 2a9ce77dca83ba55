"""Asks an optimizer's rule what a parameter's step takes, by running it on the meta device."""

from typing import Any

import torch
from torch import Tensor

from slimstep._native import _C
from slimstep._optim.parts import Lent

# A mesh axis: the dimension that it cuts or None, its ranks, and whether it cuts after the others.
Axis = tuple[int | None, int, bool]


class Costs:
    """Parameters of one group, shape and type cost the same, so each kind is run once."""

    def __init__(self, optimizer: Any) -> None:
        self._core = optimizer._core
        self._groups = {param: it for it in optimizer.param_groups for param in it["params"]}
        self._known: dict[Any, tuple[int, _C.Costs]] = {}

    def kind(self, param: Tensor) -> Any:
        return id(self._groups[param]), type(param), param.shape, param.dtype

    def of(self, param: Tensor, axes: tuple[Axis, ...] = ()) -> tuple[int, _C.Costs]:
        """The elements and the costs of the first rank, which has the largest part."""
        if (key := (self.kind(param), axes)) not in self._known:
            mesh = [
                _C.Axis(str(i), dim, ranks, 0, last) for i, (dim, ranks, last) in enumerate(axes)
            ]
            part = _C.LocalPart(param.shape, mesh)
            part.weights = torch.empty(part.sizes, dtype=param.dtype, device="meta")
            lent: Lent = (
                [self._groups[param] | {"params": [param]}],
                {},
                {id(param): part} if axes else {},
            )
            self._known[key] = part.weights.numel(), self._core.costs(lent)
        return self._known[key]
