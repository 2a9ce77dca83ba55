"""Sorts a model's parameters into groups: those that are projected, and those that are not."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from slimstep import _torch_compat as compat
from slimstep._native import _C
from slimstep._optim import linear_layers
from slimstep._optim.roles import ROLES, roles_of

Group = dict[str, Any]

# Apart from "name", which users give to groups of their own.
ROLE_KEY = "slimstep_role"


def param_groups(
    model: nn.Module, target_modules: str | Iterable[str] | None = None, **options: Any
) -> list[Group]:
    """The groups that an optimizer makes of a module, each with `options`.

    Hidden matrices, convolutions and stacks of experts are projected: at `rank`, or else at the
    optimizer's, or else at 128. Embeddings, the output head and vectors are not, and vectors do
    not decay. `target_modules` picks what is projected instead: a list of parts of modules' or
    parameters' names or of regular expressions, or one expression to search for.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but it is a {type(model).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        model = model.module
    roles = roles_of(model, target_modules)
    for name, param in model.named_parameters():
        set_name(param, name)
    linear_layers.remember(model)
    return groups_by_role(roles, **options)


def groups_by_role(roles: dict[Tensor, str], **options: Any) -> list[Group]:
    bits = options.get("state_bits")
    if options.get("rank") is None:
        options.pop("rank", None)
    return [
        {
            "params": params,
            **options,
            "name": role,
            ROLE_KEY: role,
            **_C.options_of(role, bits if isinstance(bits, int) else None),
        }
        for role in ROLES
        if (params := [param for param, its_role in roles.items() if its_role == role])
    ]


def set_name(param: Tensor, name: str) -> None:
    """The name makes the parameter's key, which must not depend on how the model is wrapped."""
    parts = (part for part in name.split(".") if part not in compat.WRAPPER_NAMES)
    _C.set_parameter_name(param, ".".join(parts))


def parameters_with_role(model: nn.Module, role: str) -> list[Tensor]:
    groups = param_groups(model)
    return [param for group in groups if group["name"] == role for param in group["params"]]


def complete(group: Group, defaults: dict[str, Any]) -> None:
    """Gives one of `param_groups`' groups the options that depend on the optimizer."""
    if group.get(ROLE_KEY) not in ROLES:
        return
    own = _C.options_of(group[ROLE_KEY], defaults["state_bits"])
    if "rank" in defaults:
        own.setdefault("rank", defaults["rank"] or _C.DEFAULT_RANK)
    for key in own.keys() & {"rank", "state_bits"}:
        group.setdefault(key, own[key])
