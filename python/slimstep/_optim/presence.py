"""Has ranks agree on which sharded parameters have gradients. They would otherwise meet in
different collectives, and hang or add different parameters' sums."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

_NONE, _READY, _UNREDUCED = range(3)


def lacking_here(params: Sequence[Any]) -> list[Any]:
    """The `DTensor`s that have no gradient on this rank, though they have one on another."""
    own = [_kind_of_gradient(param) for param in params]
    # The largest kind of gradient that any rank has, and whether any has none.
    found = torch.tensor([[kind, kind == _NONE] for kind in own], dtype=torch.uint8, device="cpu")
    by_mesh: dict[int, list[int]] = defaultdict(list)
    for index, param in enumerate(params):
        by_mesh[id(param.device_mesh)].append(index)
    rows: dict[tuple[Any, str], list[int]] = defaultdict(list)
    for indices in by_mesh.values():
        mesh = params[indices[0]].device_mesh
        for group in _groups_of(mesh):
            rows[group, mesh.device_type] += indices
    for (group, device_type), indices in rows.items():
        # Through gloo where the group has it, so that the host need not wait for the GPU.
        sent = found[indices].to("cpu" if "cpu:" in dist.get_backend_config(group) else device_type)
        dist.all_reduce(sent, dist.ReduceOp.MAX, group=group)
        found[indices] = sent.cpu()

    lacking = []
    for param, kind, (largest, is_missing) in zip(params, own, found.tolist(), strict=True):
        if largest == _UNREDUCED and is_missing:
            raise ValueError(
                f"only some ranks have a gradient for {param.name or 'a parameter'}, and its "
                "placements differ from the parameter's, so all are needed to redistribute it. "
                "Give the others a gradient of zeros"
            )
        if largest != kind == _NONE:
            lacking.append(param)
    return lacking


def _kind_of_gradient(param: Any) -> int:
    if param.grad is None:
        return _NONE
    placements = getattr(param.grad, "placements", param.placements)
    return _READY if placements == param.placements else _UNREDUCED


def _groups_of(mesh: Any) -> list[Any]:
    if mesh.ndim > 1 and mesh.size() == dist.get_world_size() > 1:
        return [dist.group.WORLD]
    return [mesh.get_group(axis) for axis in range(mesh.ndim) if mesh.size(axis) > 1]
