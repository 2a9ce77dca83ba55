"""Sorts a model's parameters into those that are projected and those that are not."""

import re
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from slimstep import _torch_compat as compat
from slimstep._native import _C

# A tied weight takes the last of its roles, so that a tied embedding is never projected.
MATRICES, EXPERTS, EMBEDDINGS, VECTORS = _ROLES = ("matrices", "experts", "embeddings", "vectors")

# Apart from "name", which users give to groups of their own.
_ROLE_KEY = "slimstep_role"

_LAYERS = (nn.Linear, compat.CONVOLUTION, nn.MultiheadAttention)
_HEAD_NAMES = {"lm_head", "head", "classifier", "score"}


def param_groups(
    model: nn.Module, target_modules: str | Iterable[str] | None = None, **options: Any
) -> list[dict[str, Any]]:
    """The groups that an optimizer makes of a module, each with `options`.

    Weights of linear layers and convolutions, and stacks of experts, are projected: at `rank`,
    or else at the optimizer's, or else at 128. Embeddings, the output head and vectors are not,
    and vectors do not decay. `target_modules` picks the projected layers instead: a list of parts
    of their names or of regular expressions, or one expression to search for.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but it is a {type(model).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        model = model.module
    modules = dict(model.named_modules())
    layers = [
        path
        for path, module in modules.items()
        if any(_kind(path, module, *entry) for entry in module.named_parameters(recurse=False))
    ]
    if target_modules in (None, "all-linear", ["all-linear"]):
        chosen = set(layers) - _heads(modules)
    else:
        chosen = _targets(layers, target_modules or [])

    roles: dict[Tensor, str] = {}
    for path, module in modules.items():
        for name, param in module.named_parameters(recurse=False):
            kind = _kind(path, module, name, param) if path in chosen else None
            role = kind or (EMBEDDINGS if param.dim() >= 2 else VECTORS)
            roles[param] = max(role, roles.get(param, role), key=_ROLES.index)
    for name, param in model.named_parameters():
        set_name(param, name)

    own_options: dict[str, dict[str, Any]] = {
        MATRICES: {},
        EXPERTS: {"stacked": True},
        EMBEDDINGS: {"rank": None},
        VECTORS: {"rank": None, "weight_decay": 0.0},
    }
    if options.get("state_bits") == 8:
        # Rare tokens' rows are far smaller than their neighbours', which suits shared scales badly.
        own_options[EMBEDDINGS]["state_bits"] = 16
    if options.get("rank") is None:
        options.pop("rank", None)
    return [
        {"params": params, **options, "name": role, _ROLE_KEY: role, **own_options[role]}
        for role in _ROLES
        if (params := [param for param, its_role in roles.items() if its_role == role])
    ]


def set_name(param: Tensor, name: str) -> None:
    """The name makes the parameter's key, which must not depend on how the model is wrapped."""
    parts = (part for part in name.split(".") if part not in compat.WRAPPER_NAMES)
    _C.set_parameter_name(param, ".".join(parts))


def parameters_with_role(model: nn.Module, role: str) -> list[Tensor]:
    groups = param_groups(model)
    return [param for group in groups if group["name"] == role for param in group["params"]]


def is_conv1d(module: nn.Module) -> bool:
    """transformers' Conv1D is a linear layer; going by its name avoids importing transformers."""
    return any(cls.__name__ == "Conv1D" for cls in type(module).__mro__)


def complete(group: dict[str, Any], defaults: dict[str, Any]) -> None:
    """Gives one of `param_groups`' groups the options that depend on the optimizer."""
    if group.get(_ROLE_KEY) in (MATRICES, EXPERTS) and "rank" in defaults:
        group.setdefault("rank", defaults["rank"] or _C.DEFAULT_RANK)
    if group.get(_ROLE_KEY) == EMBEDDINGS and defaults["state_bits"] == 8:
        group.setdefault("state_bits", 16)


def _kind(path: str, module: nn.Module, name: str, param: Tensor) -> str | None:
    """The role that the parameter has if its module is chosen, where it can be projected."""
    if isinstance(module, _LAYERS) or is_conv1d(module):
        return MATRICES if param.dim() >= 2 and "weight" in name else None
    is_stack = param.dim() == 3 and "expert" in f"{path} {name} {type(module).__name__}".lower()
    return EXPERTS if is_stack else None


def _heads(modules: dict[str, nn.Module]) -> set[str]:
    declared = [
        getter()
        for module in modules.values()
        if callable(getter := getattr(module, "get_output_embeddings", None))
    ]
    return {
        path
        for path, module in modules.items()
        if module in declared
        or (isinstance(module, nn.Linear) and path.rpartition(".")[2] in _HEAD_NAMES)
    }


def _targets(layers: list[str], target_modules: str | Iterable[str]) -> set[str]:
    try:
        if isinstance(target_modules, str):
            chosen = {path for path in layers if re.search(target_modules, path)}
        else:
            target_modules = list(target_modules)
            chosen = {
                path
                for path in layers
                if any(target in path or re.fullmatch(target, path) for target in target_modules)
            }
    except re.error as error:
        raise ValueError(
            f"target_modules has {error.pattern!r}, which is not a regular expression: {error}"
        ) from None
    except TypeError:
        raise TypeError(
            f"target_modules must be a string or a list of strings, but it is {target_modules!r}"
        ) from None
    if not chosen:
        names = dict.fromkeys(re.sub(r"\b\d+\b", "N", path) for path in layers)
        raise ValueError(
            f"target_modules={target_modules!r} matches none of the model's layers: "
            + ", ".join(names)
        )
    return chosen
