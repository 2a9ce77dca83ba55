"""Follows the wrappers that swap an optimizer's parameters for sharded or flattened ones."""

from typing import Any

from torch import Tensor

from slimstep import _torch_compat as compat
from slimstep._native import _C
from slimstep._optim.parts import dtensors_in
from slimstep._optim.placements import name_of

_FLAT_MARKS = (*compat.FSDP1_MARKS, "ds_id")


class Original:
    """A group as it was given. Wrappers swap its parameters afterwards, when they shard them."""

    def __init__(self, group: dict[str, Any]) -> None:
        self._group = group  # Held so that its id stays its own.
        params = group["params"]
        self._names = [name_of(param) for param in params]
        self._had_matrices = any(param.dim() >= 2 for param in params)

    def follow(self) -> None:
        self._refuse_flattened(self._group["params"])
        self._pass_names_to(self._group["params"])

    def _pass_names_to(self, params: list[Tensor]) -> None:
        if len(params) == len(self._names) and dtensors_in([{"params": params}]):
            for param, name in zip(params, self._names, strict=True):
                if name and not name_of(param):
                    _C.set_parameter_name(param, name)

    def _refuse_flattened(self, params: list[Tensor]) -> None:
        """FSDP1 and ZeRO-3 mark their parameters. ZeRO-1 and 2 leave a group one vector."""
        first = next(iter(params), None)
        is_one_vector = isinstance(first, Tensor) and len(params) == first.dim() == 1
        if (is_one_vector and self._had_matrices) or any(hasattr(first, it) for it in _FLAT_MARKS):
            raise ValueError(
                "the parameters have been flattened, as FSDP1 and DeepSpeed ZeRO do, and slimstep "
                "needs to see the matrices. Use FSDP2 (fully_shard), tensor parallelism, DDP or "
                "torch's ZeroRedundancyOptimizer"
            )
