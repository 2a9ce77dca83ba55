"""Lends the C++ optimizer this rank's part of each `DTensor`, with its place in the whole."""

import contextlib
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from slimstep import _torch_compat as compat
from slimstep._native import _C
from slimstep._optim.presence import lacking_here

Groups = list[dict[str, Any]]
State = dict[Tensor, Any]

_FLAT_MARKS = (*compat.FSDP1_MARKS, "ds_id")


def dtensors_in(groups: Groups) -> list[Any]:
    # Importing it takes a second, and without it there are none.
    module = sys.modules.get("torch.distributed.tensor")
    if module is None:
        return []
    plain, dtensor = torch.nn.Parameter, module.DTensor
    params = (param for group in groups for param in group["params"])
    return [param for param in params if type(param) is not plain and isinstance(param, dtensor)]


def dim_cut_by(placement: Any) -> int | None:
    return None if placement.is_replicate() else int(placement.dim)


@dataclass
class Shard:
    whole: Any  # Held so that its id stays its own.
    local: Tensor
    offsets: list[int]

    def is_current(self) -> bool:
        # An empty tensor has the same address on every device.
        parts = compat.local_part(self.whole), self.local
        now, then = ((it.data_ptr(), it.dtype, it.device) for it in parts)
        return now == then

    def zeros(self) -> Tensor:
        """In the type that other ranks' gradients have."""
        return torch.zeros_like(self.local, dtype=getattr(self.whole, "grad_dtype", None))

    def gradient(self) -> Tensor | None:
        gradient, whole = self.whole.grad, self.whole
        if gradient is None:
            return None
        if getattr(gradient, "device_mesh", None) != whole.device_mesh:
            raise ValueError(f"the gradient of {_describe(whole)} is no DTensor on its device mesh")
        if gradient.placements != whole.placements:  # Sequence parallelism leaves partial sums.
            gradient = gradient.redistribute(whole.device_mesh, whole.placements)
        local = compat.local_part(gradient)
        return local if local.shape == self.local.shape else local.view(self.local.shape)


class _Original:
    """A group as it was given. Wrappers swap its parameters afterwards, when they shard them."""

    def __init__(self, group: dict[str, Any]) -> None:
        self._group = group  # Held so that its id stays its own.
        params = group["params"]
        self._names = [name_of(param) for param in params]
        self._had_matrices = any(param.dim() >= 2 for param in params)

    def pass_names_to(self, params: list[Tensor]) -> None:
        if len(params) == len(self._names) and dtensors_in([{"params": params}]):
            for param, name in zip(params, self._names, strict=True):
                if name and not name_of(param):
                    _C.set_parameter_name(param, name)

    def refuse_flattened(self, params: list[Tensor]) -> None:
        """FSDP1 and ZeRO-3 mark their parameters. ZeRO-1 and 2 leave a group one vector."""
        first = next(iter(params), None)
        is_one_vector = isinstance(first, Tensor) and len(params) == first.dim() == 1
        if (is_one_vector and self._had_matrices) or any(hasattr(first, it) for it in _FLAT_MARKS):
            raise ValueError(
                "the parameters have been flattened, as FSDP1 and DeepSpeed ZeRO do, and slimstep "
                "needs to see the matrices. Use FSDP2 (fully_shard), tensor parallelism, DDP or "
                "torch's ZeroRedundancyOptimizer"
            )


class Shards:
    def __init__(self) -> None:
        self._by_id: dict[int, Shard] = {}
        self._originals: dict[int, _Original] = {}

    def remember(self, group: dict[str, Any]) -> None:
        self._originals[id(group)] = _Original(group)

    def follow_swaps(self, groups: Groups) -> None:
        for group in groups:
            if original := self._originals.get(id(group)):
                original.refuse_flattened(group["params"])
                original.pass_names_to(group["params"])

    def of(self, param: Any) -> Shard:
        shard = self._by_id.get(id(param))
        if shard is None or not shard.is_current():
            shard = self._by_id[id(param)] = _make_shard(param)
        return shard

    def local(self, param: Tensor) -> Tensor:
        return self._by_id[id(param)].local if id(param) in self._by_id else param

    @contextlib.contextmanager
    def lent(
        self, groups: Groups, state: State, stepping: bool = False
    ) -> Iterator[tuple[Groups, State]]:
        """The groups and the state, with local tensors in the place of `DTensor`s."""
        self._by_id = {id(param): self.of(param) for param in dtensors_in(groups)}
        if not self._by_id:
            yield groups, state
            return
        local_groups = [
            group | {"params": list(map(self.local, group["params"]))} for group in groups
        ]
        local_state = {self.local(param): entries for param, entries in state.items()}
        wholes = [shard.whole for shard in self._by_id.values()]
        lacking = set(map(id, lacking_here(wholes))) if stepping else set()
        try:
            for shard in self._by_id.values():
                shard.local.requires_grad_(
                    shard.whole.requires_grad and shard.local.is_floating_point()
                )
                if not stepping:
                    continue
                gradient = shard.zeros() if id(shard.whole) in lacking else shard.gradient()
                if gradient is not None:
                    _C.lend_gradient(shard.local, gradient)
                    torch.autograd.graph.increment_version(shard.whole)
            yield local_groups, local_state
        finally:
            for shard in self._by_id.values():
                _C.lend_gradient(shard.local, None)
            state.update(self.by_parameter(local_state))

    def by_parameter(self, local_state: State) -> State:
        wholes = {id(shard.local): shard.whole for shard in self._by_id.values()}
        return {wholes.get(id(local), local): entries for local, entries in local_state.items()}


def name_of(param: Any) -> str:
    """What `param_groups` left on it, or nothing."""
    return param.name or ""


def _describe(param: Tensor) -> str:
    name = name_of(param)
    return f"parameter {name!r}" if name else f"a parameter of shape {list(param.shape)}"


def _make_shard(param: Any) -> Shard:
    mesh = param.device_mesh
    coordinates = mesh.get_coordinate()
    if coordinates is None:
        raise ValueError(f"{_describe(param)} is on a device mesh that this rank is not part of")
    sizes, offsets = _block(param, coordinates)
    local = compat.local_part(param).detach()
    if list(local.shape) != sizes:
        if local.numel() > 0 or math.prod(sizes) > 0:
            raise ValueError(
                f"{_describe(param)} has a shard of shape {list(local.shape)}, but its placements "
                f"{param.placements} give this rank {sizes}"
            )
        local = local.view(sizes).detach()
    axes = []
    for index, placement in enumerate(param.placements):
        if mesh.size(index) > 1:
            group = mesh.get_group(index)
            add = partial(_all_reduce, group, mesh.device_type)
            dim = dim_cut_by(placement)
            axes.append(_C.Axis(group.group_name, dim, mesh.size(index), coordinates[index], add))
    _C.attach_placement(local, param, offsets, axes)
    _C.set_parameter_name(local, name_of(param))
    return Shard(param, local, offsets)


def _all_reduce(group: Any, device_type: str, values: Tensor) -> None:
    # Offloaded shards are on the CPU, which NCCL cannot send from.
    sent = values if values.device.type == device_type else values.to(device_type)
    torch.distributed.all_reduce(sent, group=group)
    if sent is not values:
        values.copy_(sent)


def _block(param: Any, coordinates: Sequence[int]) -> tuple[list[int], list[int]]:
    """The sizes and the offsets of this rank's part."""
    mesh, placements = param.device_mesh, param.placements
    strided: list[int] = []
    plain: list[int] = []
    for index, placement in enumerate(placements):
        if placement.is_replicate():
            continue
        is_block = hasattr(placement, "dim") and not placement.is_partial()
        factor = getattr(placement, "split_factor", 1)
        if is_block and factor > 1:
            # FSDP2 cuts what tensor parallelism, on later axes, has already cut.
            later = range(index + 1, mesh.ndim)
            cuts = (mesh.size(i) for i in later if placements[i].is_shard(placement.dim))
            is_block = factor == math.prod(cuts)
        if not is_block:
            raise ValueError(
                f"{_describe(param)} has the placements {placements}; slimstep takes those that "
                "give each rank one block: Shard, Replicate, and FSDP2's over tensor parallelism"
            )
        (strided if factor > 1 else plain).append(index)
    sizes, offsets = list(param.shape), [0] * param.dim()
    for index in plain + strided:
        dim = placements[index].dim
        length = -(-sizes[dim] // mesh.size(index))
        start = min(coordinates[index] * length, sizes[dim])
        offsets[dim] += start
        sizes[dim] = min(length, sizes[dim] - start)
    return sizes, offsets
