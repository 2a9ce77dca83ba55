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
from slimstep._optim.roles import EMBEDDINGS, EXPERTS, MATRICES, ROLES, roles_by_name, roles_of

#: For each group, its parameters' roles. By place, since wrappers swap the parameters.
Found = list[list[str | None]]


def says_what_to_project(group: Group) -> bool:
    return not {ROLE_KEY, "rank", "stacked"}.isdisjoint(group)


def find_roles(groups: list[Group]) -> Found:
    wanted = {id(param) for group in groups for param in group["params"]}
    roles: dict[Tensor, str] = {}
    for model in _holders_of(wanted):
        if not any(map(nn.parameter.is_lazy, model.parameters())):
            linear_layers.remember(model)
            # A mere list of parameters takes them for matrices, so the later role wins.
            for param, role in roles_of(model).items():
                roles[param] = max(role, roles.get(param, role), key=ROLES.index)
    for group in groups:
        named = zip(group.get("param_names", ()), group["params"], strict=False)
        roles = roles_by_name({name: it for name, it in named if it not in roles}) | roles
    return [[roles.get(param) for param in group["params"]] for group in groups]


def refreshed(found: Found, groups: list[Group]) -> Found:
    """Looks again if the groups were edited. A group that says what to project has no roles."""
    if len(found) != len(groups):
        return find_roles(groups)
    if all(len(it) in (0, len(group["params"])) for it, group in zip(found, groups, strict=True)):
        return found
    return [was and new for was, new in zip(found, find_roles(groups), strict=True)]


def by_id(found: Found, groups: list[Group], states: Mapping[Tensor, Any]) -> dict[int, int]:
    """A parameter that has had a step goes on as it was projected then, whatever is found now."""
    roles = {}
    for group, own in zip(groups, found, strict=False):
        for param, role in zip(group["params"], own, strict=False):
            if "rank" in group and (entries := states.get(param)) and entries.get("step"):
                is_stack = entries.get("stacked")
                role = EMBEDDINGS if "rank" not in entries else EXPERTS if is_stack else MATRICES
            if role is not None:
                roles[id(param)] = ROLES.index(role)
    return roles


def _holders_of(wanted: set[int]) -> list[nn.Module]:
    """The outermost modules that have any of them, and the smallest that has the most. A tensor
    knows nothing of its module, so the garbage collector is asked."""
    modules = [it for it in gc.get_objects() if issubclass(type(it), nn.Module)]
    held: dict[int, tuple[set[int], int]] = {}
    inner: set[int] = set()

    def survey(module: nn.Module) -> tuple[set[int], int]:
        """Which of them it has, and how many modules it is."""
        if id(module) not in held:
            held[id(module)] = set(), 0  # A module may hold its parent.
            params, children = compat.contents(module)
            inner.update(map(id, children))
            below = [survey(child) for child in children if isinstance(child, nn.Module)]
            own = wanted.intersection(map(id, params)).union(*(it[0] for it in below))
            held[id(module)] = own, 1 + sum(it[1] for it in below)
        return held[id(module)]

    holders = [it for it in modules if survey(it)[0]]
    holders.sort(key=lambda it: (-len(survey(it)[0]), survey(it)[1]))
    return holders[:1] + [it for it in holders[1:] if id(it) not in inner]
