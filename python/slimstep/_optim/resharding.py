"""A sharded parameter's state as `DTensor`s, which can be loaded at another world size."""

import inspect
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from slimstep import _torch_compat as compat
from slimstep._native import _C
from slimstep._optim.shards import Groups, Shard, State, dim_cut_by, dtensors_in, name_of

if TYPE_CHECKING:
    from slimstep._optim.base import Optimizer

Entries = dict[str, Any]


def is_asked_by_distributed_checkpoint() -> bool:
    """Its checkpoints must not depend on the world size, even where that is 1."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") != "torch.distributed.checkpoint.state_dict":
        frame = frame.f_back
    return frame is not None


def with_original_keys(state: dict[Any, Entries], keys: set[Any]) -> dict[Any, Entries]:
    """Given a bare `state_dict()`, it loads tensors in place but puts numbers under `str(key)`."""
    originals = {str(key): key for key in keys & state.keys()}
    merged: dict[Any, Entries] = {}
    for key, entries in state.items():
        merged.setdefault(originals.get(str(key), key), {}).update(entries)
    return merged


def exported(optimizer: "Optimizer") -> State:
    """The state with 8-bit moments decoded, since their runs belong to one shard."""
    core, groups = optimizer._core, optimizer.param_groups
    with optimizer._lent() as lent:
        decoded, all_cuts = core.decoded_states(*lent), core.state_cuts(lent[0], {})
    state = {}
    for param, entries, cuts in zip(_params(groups), decoded, all_cuts, strict=True):
        if entries:
            state[param] = (
                _as_dtensors(entries, optimizer._shards.of(param), cuts) if cuts else entries
            )
    return state


def imported(optimizer: "Optimizer", groups: Groups, saved: State) -> State:
    """This rank's part of state that `exported` gave, or that an unsharded optimizer saved."""
    if not dtensors_in(groups):
        return saved
    core, shards = optimizer._core, optimizer._shards
    with shards.lent(groups, {}) as lent:
        all_cuts = core.state_cuts(*lent)
    owners = (group for group in groups for _ in group["params"])
    state = dict(saved)
    for param, group, cuts in zip(_params(groups), owners, all_cuts, strict=True):
        if not cuts or param not in saved:
            continue
        entries = saved[param]
        if "moment_scales" in entries:
            whole = torch.empty((), dtype=param.dtype, device=param.device).expand(param.shape)
            _C.set_parameter_name(whole, name_of(param))
            (entries,) = core.decoded_states([group | {"params": [whole]}], {whole: entries})
        state[param] = _as_local(entries, shards.of(param), cuts)
    return state


def _params(groups: Groups) -> list[Tensor]:
    return [param for group in groups for param in group["params"]]


def _as_dtensors(entries: Entries, shard: Shard, cuts: Iterable["_C.Core.StateCut"]) -> Entries:
    """A tensor that is the same on all ranks stays plain."""
    result, mesh = dict(entries), shard.whole.device_mesh
    for cut in cuts:
        placements = _placements(shard, cut)
        if cut.name in entries and not all(it.is_replicate() for it in placements):
            local = entries[cut.name]
            result[cut.name] = compat.dtensor_in_place(local, mesh, placements, cut.sizes)
    return result


def _as_local(entries: Entries, shard: Shard, cuts: Iterable["_C.Core.StateCut"]) -> Entries:
    """This rank's part of decoded state, whose tensors are `DTensor`s or whole."""
    from torch.distributed.tensor import DTensor

    result = dict(entries)
    mesh = shard.whole.device_mesh
    for cut in cuts:
        value = entries.get(cut.name)
        if not isinstance(value, Tensor) or list(value.shape) != cut.sizes:
            continue  # The C++ optimizer says what is wrong.
        placements = _placements(shard, cut)
        if isinstance(value, DTensor):
            if value.device_mesh == mesh and list(value.placements) == placements:
                sizes = [length for _, length in _spans(shard, cut)]
                result[cut.name] = value.to_local().reshape(sizes + cut.sizes[len(sizes) :])
                continue
            value = value.full_tensor()
        result[cut.name] = value[tuple(slice(at, at + size) for at, size in _spans(shard, cut))]
    return result


def _placements(shard: Shard, cut: "_C.Core.StateCut") -> list[Any]:
    from torch.distributed.tensor import Replicate

    def follow(placement: Any) -> Any:
        dim = dim_cut_by(placement)
        if dim is None or dim not in cut.follows:
            return Replicate()
        factor = getattr(placement, "split_factor", None)
        strided = {} if factor is None else {"split_factor": factor}
        return type(placement)(cut.follows.index(dim), **strided)

    return list(map(follow, shard.whole.placements))


def _spans(shard: Shard, cut: "_C.Core.StateCut") -> list[tuple[int, int]]:
    """The offset and the length along each dimension that follows one of the parameter's."""
    spans = []
    for size, dim in zip(cut.sizes, cut.follows, strict=False):
        # A convolution's columns are all of its later dimensions together.
        factor = size // max(shard.whole.shape[dim], 1)
        spans.append((shard.offsets[dim] * factor, shard.local.shape[dim] * factor))
    return spans
