"""Finds the roles of parameters that came without their module, as frameworks hand them over.

The user's groups stay as they are, since schedulers and checkpoints count on them.
"""

import gc
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from slimstep import _torch_compat as compat
from slimstep._optim import linear_layers
from slimstep._optim.grouping import ROLE_KEY, Group
from slimstep._optim.roles import EXPERTS, MATRICES, ROLES, roles_by_name, roles_of

#: For each group, its parameters' roles. By place, since wrappers swap the parameters.
Found = list[list[str | None]]


def says_what_to_project(group: Group) -> bool:
    return not {ROLE_KEY, "rank", "stacked"}.isdisjoint(group)


def find_roles(groups: list[Group]) -> Found:
    wanted = {id(param) for group in groups for param in group["params"]}
    roles: dict[Tensor, str] = {}
    for group in groups:
        roles |= roles_by_name(
            dict(zip(group.get("param_names", ()), group["params"], strict=False))
        )
    for model in reversed(_holders_of(wanted)):
        roles |= roles_of(model)
        linear_layers.remember(model)
    return [[roles.get(param) for param in group["params"]] for group in groups]


def by_id(found: Found, groups: list[Group]) -> dict[int, int]:
    return {
        id(param): ROLES.index(role)
        for group, roles in zip(groups, found, strict=False)
        for param, role in zip(group["params"], roles, strict=False)
        if role is not None
    }


def agrees_with(roles: Mapping[int, int], saved: Mapping[Tensor, Mapping[str, Any]]) -> bool:
    """Whether a saved run projected what these roles would."""
    for param, entries in saved.items():
        if id(param) in roles and entries.get("step"):
            role = ROLES[roles[id(param)]]
            was = "rank" in entries, bool(entries.get("stacked"))
            if was != (role in (MATRICES, EXPERTS), role == EXPERTS):
                return False
    return True


def _holders_of(wanted: set[int]) -> list[nn.Module]:
    """The smallest module that has them all, or else a few. A tensor knows nothing of its module,
    so the garbage collector is asked."""
    modules = [it for it in gc.get_objects() if issubclass(type(it), nn.Module)]
    held: dict[int, tuple[set[int], int]] = {}

    def survey(module: nn.Module) -> tuple[set[int], int]:
        """Which of them it has, and how many modules it is."""
        if id(module) not in held:
            held[id(module)] = set(), 0  # A module may hold its parent.
            params, children = compat.contents(module)
            below = [survey(child) for child in children if isinstance(child, nn.Module)]
            own = wanted.intersection(map(id, params)).union(*(it[0] for it in below))
            held[id(module)] = own, 1 + sum(it[1] for it in below)
        return held[id(module)]

    holders, left = [], set(wanted)
    for module in sorted(modules, key=lambda it: (-len(survey(it)[0]), survey(it)[1])):
        if not left.isdisjoint(survey(module)[0]):
            holders.append(module)
            left -= survey(module)[0]
    return holders
