"""A sharded parameter's state as `DTensor`s, which can be loaded at another world size."""

import math
from typing import Any

from torch import Tensor

from slimstep import _torch_compat as compat
from slimstep._native import _C

Entries = dict[str, Any]


def to_dtensors(param: Any, entries: Entries, cuts: list[_C.StateCut]) -> Entries:
    """A tensor that is the same on all ranks stays plain."""
    return entries | {
        cut.name: compat.dtensor_in_place(
            entries[cut.name], param.device_mesh, _placements(param, cut), cut.sizes
        )
        for cut in cuts
        if cut.dims and cut.name in entries
    }


def to_local(param: Any, entries: Entries, cuts: list[_C.StateCut]) -> Entries:
    """This rank's part of tensors that are `DTensor`s or whole. Those without a cut come whole."""
    by_name = {cut.name: cut for cut in cuts if cut.dims}
    return {
        name: _own_part(param, value, by_name.get(name)) if isinstance(value, Tensor) else value
        for name, value in sorted(entries.items())  # All ranks gather in one order.
    }


def _own_part(param: Any, value: Any, cut: _C.StateCut | None) -> Any:
    if cut is not None and list(value.shape) != cut.sizes:
        cut = None  # The engine says what is wrong.
    if mesh := getattr(value, "device_mesh", None):
        if cut and mesh == param.device_mesh and list(value.placements) == _placements(param, cut):
            return value.to_local().reshape(cut.own_sizes)
        value = value.to(mesh.device_type).full_tensor()
    return cut.own_part(value) if cut else value


def _placements(param: Any, cut: _C.StateCut) -> list[Any]:
    from torch.distributed.tensor import Replicate

    def follow(axis: int, placement: Any) -> Any:
        if (dim := cut.dims.get(axis)) is None:
            return Replicate()
        later = (param.device_mesh.size(i) for i, it in cut.dims.items() if i > axis and it == dim)
        strided = {"split_factor": math.prod(later)} if hasattr(placement, "split_factor") else {}
        return type(placement)(dim, **strided)

    return [follow(*it) for it in enumerate(param.placements)]
