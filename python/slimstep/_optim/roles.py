"""The facts about a model's parameters, from which csrc/roles decides what each one is."""

import re
from collections.abc import Iterable

from torch import Tensor, nn

from slimstep import _torch_compat as compat
from slimstep._native import _C

MATRICES, EXPERTS, EMBEDDINGS, VECTORS = ROLES = ("matrices", "experts", "embeddings", "vectors")

# The modules in which PEFT, parametrizations and torch's wrappers hide a layer's own weights.
_HIDING_PLACE = re.compile(
    r"(?:^|\.)(?:(?:modules_to_save|parametrizations)\.[^.]+|original_module|base_layer|"
    + "|".join(compat.WRAPPER_NAMES)
    + r")(?=\.|$)"
)


def roles_of(model: nn.Module, targets: str | Iterable[str] | None = None) -> dict[Tensor, str]:
    """In the model's order. With `targets`, what they leave out is not projected."""
    modules = dict(model.named_modules())
    indices: dict[Tensor, int] = {}
    uses = []
    for path, module in modules.items():
        for name, param in module.named_parameters(recurse=False):
            # A parametrization or a container says nothing of what it holds.
            is_holder = isinstance(module, nn.ParameterList | nn.ParameterDict | nn.ModuleList)
            layer = modules.get(_layer_of(path), module) if is_holder else module
            own_name = f"{path.rpartition('.')[2]}.{name}" if is_holder else name
            names = path, f"{path}.{name}".lstrip("."), own_name, _layer_of(path)
            index = indices.setdefault(param, len(indices))
            uses.append(_C.Use(index, param.shape, *names, type(layer).__name__, _kind_of(layer)))
    heads = _declared(modules, "get_output_embeddings") | _declared(modules, "get_classifier")
    facts = _C.ModelFacts(uses, _declared(modules, "get_input_embeddings"), heads)

    def matches(target: str, text: str) -> bool:
        if isinstance(targets, str):
            return bool(re.search(target, text))
        return target in text or bool(re.fullmatch(target, text))

    try:
        return dict(zip(indices, _C.roles_of(facts, _listed(targets), matches), strict=True))
    except re.error as error:
        raise ValueError(
            f"target_modules has {error.pattern!r}, which is not a regular expression: {error}"
        ) from None


def roles_by_name(params: dict[str, Tensor]) -> dict[Tensor, str]:
    """Where nothing is known but the names."""
    uses = []
    for index, (name, param) in enumerate(params.items()):
        path, own_name = name.rpartition(".")[0], ".".join(name.split(".")[-2:])
        names = path, name, own_name, _layer_of(path)
        uses.append(_C.Use(index, param.shape, *names, "", _C.LayerKind.OTHER))
    roles = _C.roles_of(_C.ModelFacts(uses, set(), set()), None, lambda *_: False)
    return dict(zip(params.values(), roles, strict=True))


def _listed(targets: object) -> list[str] | None:
    if targets in (None, "all-linear", ["all-linear"]):
        return None
    is_many = isinstance(targets, Iterable) and not isinstance(targets, str)
    listed = list(targets) if is_many else [targets]  # type: ignore[call-overload]
    if not all(isinstance(it, str) for it in listed):
        raise TypeError(
            f"target_modules must be a string or a list of strings, but it is {targets!r}"
        )
    return list(map(str, listed))


def is_conv1d(module: nn.Module) -> bool:
    """transformers' Conv1D is a linear layer; going by its name avoids importing transformers."""
    return any(cls.__name__ == "Conv1D" for cls in type(module).__mro__)


def _kind_of(module: nn.Module) -> _C.LayerKind:
    layers = (nn.Linear, compat.CONVOLUTION, nn.MultiheadAttention)
    if isinstance(module, layers) or is_conv1d(module):
        return _C.LayerKind.WEIGHTS
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return _C.LayerKind.TABLE
    return _C.LayerKind.NORM if isinstance(module, nn.LayerNorm) else _C.LayerKind.OTHER


def _layer_of(path: str) -> str:
    return _HIDING_PLACE.sub("", path).lstrip(".")


def _declared(modules: dict[str, nn.Module], getter: str) -> set[str]:
    """The layers that a method of this name gives, as transformers' and timm's models have."""
    found = []
    for module in modules.values():
        try:
            found.append(getattr(module, getter)())
        except (AttributeError, NotImplementedError, TypeError):
            continue
    return {
        _layer_of(path) for path, module in modules.items() if any(module is it for it in found)
    }
