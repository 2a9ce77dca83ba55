"""A `DTensor`'s mesh and placements, as the axes and collectives that the engine takes."""

import math
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from slimstep._native import _C


def name_of(param: Any) -> str:
    """What `param_groups` left on it, or nothing."""
    return param.name or ""


def describe(param: Tensor) -> str:
    name = name_of(param)
    return f"parameter {name!r}" if name else f"a parameter of shape {list(param.shape)}"


def axes_of(param: Any) -> list[_C.Axis]:
    mesh, placements = param.device_mesh, param.placements
    coordinates = mesh.get_coordinate()
    if coordinates is None:
        raise ValueError(f"{describe(param)} is on a device mesh that this rank is not part of")
    axes = []
    for index, placement in enumerate(placements):
        dim, factor = getattr(placement, "dim", None), getattr(placement, "split_factor", 1)
        later = (mesh.size(i) for i in range(index + 1, mesh.ndim) if placements[i].is_shard(dim))
        is_block = dim is not None and (factor == 1 or factor == math.prod(later))
        if not (is_block or placement.is_replicate()):
            raise ValueError(
                f"{describe(param)} has the placements {placements}; slimstep takes those that "
                "give each rank one block: Shard, Replicate, and FSDP2's over tensor parallelism"
            )
        group = mesh.get_group(index)
        axis = _C.Axis(group.group_name, dim, mesh.size(index), coordinates[index], factor > 1)
        axis.sum = partial(_in_place, "all_reduce", group, mesh.device_type)
        axis.broadcast = partial(_in_place, "broadcast", group, mesh.device_type, group_src=0)
        axis.gather = partial(_gather, group, mesh.device_type)
        axes.append(axis)
    return axes


def _on(device_type: str, values: Tensor) -> Tensor:
    """Offloaded shards are on the CPU, which NCCL cannot send from."""
    return values if values.device.type == device_type else values.to(device_type)


def _in_place(collective: str, group: Any, device_type: str, values: Tensor, **how: int) -> None:
    getattr(dist, collective)(sent := _on(device_type, values), group=group, **how)
    if sent is not values:
        values.copy_(sent)


def _gather(group: Any, device_type: str, part: Tensor) -> Tensor | None:
    sent = _on(device_type, part)
    stack = sent.new_empty(group.size(), *part.shape) if group.rank() == 0 else None
    dist.gather(sent, None if stack is None else list(stack), group=group, group_dst=0)
    return None if stack is None else stack.to(part.device)
