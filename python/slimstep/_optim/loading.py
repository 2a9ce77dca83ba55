"""Matches a state dict with an optimizer's groups and parameters."""

import copy
import gc
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from slimstep._native import _C
from slimstep._optim import foreign_keys
from slimstep._optim.grouping import ROLE_KEY, Group


def matched(
    core: _C.Core, own: list[Group], state_dict: dict[str, Any]
) -> tuple[list[Group], dict[Tensor, Any]]:
    """The groups as they would be after loading, and the saved state of each parameter."""
    if missing := {"state", "param_groups"} - state_dict.keys():
        raise ValueError(f"this is not an optimizer's checkpoint: it lacks {sorted(missing)}")
    saved_groups = state_dict["param_groups"]
    indices = {index for group in saved_groups for index in group["params"]}
    states = _with_original_keys(state_dict["state"], indices)
    # First, since another method's options would fail with a message that hides the cause.
    for entries in states.values():
        core.check_method(entries)
    own = _sorted_as_saved(own, saved_groups, states)
    if len(saved_groups) != len(own):
        raise ValueError(
            f"the checkpoint has {len(saved_groups)} parameter groups, but the optimizer has "
            f"{len(own)}; give it the same parameters or groups as the optimizer that was saved"
        )
    if strays := states.keys() - indices:
        raise ValueError(
            f"the checkpoint has state for {strays.pop()!r}, which is in none of its groups"
        )
    groups: list[Group] = []
    saved = {}
    kept = {"params", *core.options_that_survive_loading(), *foreign_keys.TRANSLATED}
    for group, loaded in zip(own, saved_groups, strict=True):
        _check_group(len(groups), group, loaded)
        for param, index in zip(group["params"], loaded["params"], strict=True):
            if index in states:
                saved[param] = states[index]
        merged = group | {key: copy.deepcopy(it) for key, it in loaded.items() if key not in kept}
        foreign_keys.refuse_unsupported(merged)
        groups.append(merged | core.repaired(merged))
    return groups, saved


def _with_original_keys(
    state: dict[Any, dict[str, Any]], keys: set[Any]
) -> dict[Any, dict[str, Any]]:
    """Given a bare `state_dict()`, torch.distributed.checkpoint puts entries under `str(key)`."""
    originals = {str(key): key for key in keys}
    merged: dict[Any, dict[str, Any]] = {}
    for key, entries in state.items():
        merged.setdefault(originals.get(str(key), key), {}).update(entries)
    return merged


def take_groups(optimizer: Optimizer, groups: list[Group]) -> None:
    """In place, since wrappers and schedulers hold on to the groups."""
    own = optimizer.param_groups
    if len(groups) != len(own):
        _refit_schedulers(optimizer, groups)
    for group, loaded in zip(own, groups, strict=False):
        group.update(loaded)
    own[:] = own[: len(groups)] + groups[len(own) :]


def _refit_schedulers(optimizer: Optimizer, groups: list[Group]) -> None:
    """They have lists with an entry for each group, and an optimizer is not told of them."""
    own = optimizer.param_groups
    index_of = {param: index for index, group in enumerate(own) for param in group["params"]}
    origins = [index_of.get(next(iter(group["params"]), None), 0) for group in groups]
    for scheduler in (it for it in gc.get_objects() if issubclass(type(it), LRScheduler)):
        scheduled = getattr(scheduler, "optimizer", None)
        if getattr(scheduled, "optimizer", scheduled) is not optimizer:  # accelerate wraps it.
            continue
        for name, entries in list(vars(scheduler).items()):
            if name.endswith(("lrs", "lambdas", "momentums")) and len(entries) == len(own):
                setattr(scheduler, name, [entries[origin] for origin in origins])


def _check_group(number: int, group: Group, loaded: Group) -> None:
    foreign_keys.refuse_other_method(loaded)
    names, saved_names = group.get("param_names", []), loaded.get("param_names", [])
    if names != saved_names and sorted(names) == sorted(saved_names):
        raise ValueError(f"group {number} has its parameters in another order")
    if len(loaded["params"]) != len(group["params"]):
        raise ValueError(
            f"group {number} has {len(loaded['params'])} parameters in the "
            f"checkpoint, but {len(group['params'])} in the optimizer"
        )
    # set_state_dict hands over the optimizer's own groups, and gives the saved options to some.
    if ROLE_KEY in group and loaded.keys() == {"params"} and loaded["params"]:
        raise ValueError(
            f"the checkpoint has no options for the {group[ROLE_KEY]}, since its parameters were "
            "sorted otherwise. Convert it with torch's dcp_to_torch_save, and give the optimizer's "
            "part to load_state_dict"
        )


def _sorted_as_saved(own: list[Group], saved: list[Group], states: dict[Any, Any]) -> list[Group]:
    """`own`, unless `param_groups` sorted the saved run otherwise."""
    if not all(any(ROLE_KEY in group for group in groups) for groups in (own, saved)):
        return own
    try:
        keys = [
            _C.SavedGroup(it["seed"], [states.get(at, {}).get("key", -1) for at in it["params"]])
            for it in saved
        ]
    except (KeyError, TypeError):
        return own  # The checks that follow say what is wrong.
    regrouped = _C.sorted_as_saved([group["params"] for group in own], keys)
    if regrouped is None:
        return own
    by_role = {group[ROLE_KEY]: group for group in own if ROLE_KEY in group}
    groups = []
    for found, loaded in zip(regrouped, saved, strict=True):
        role = loaded.get(ROLE_KEY)
        like = by_role.get(role, own[found.origin])
        if role is not None and role not in by_role:
            like = like | _C.options_of(role, like["state_bits"])
        groups.append(like | {"params": found.params})
    return groups
