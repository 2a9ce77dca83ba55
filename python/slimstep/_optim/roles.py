"""What each of a model's parameters is. docs/reference.md has the rules."""

import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn

from slimstep import _torch_compat as compat

# A tied weight takes the last of its roles, so that a tied embedding is never projected.
MATRICES, EXPERTS, EMBEDDINGS, VECTORS = ROLES = ("matrices", "experts", "embeddings", "vectors")

Targets = str | Iterable[str] | None

_LAYERS = (nn.Linear, compat.CONVOLUTION, nn.MultiheadAttention)
# The modules in which PEFT, parametrizations and torch's wrappers hide a layer's own weights.
_HIDING_PLACE = re.compile(
    r"(?:^|\.)(?:(?:modules_to_save|parametrizations)\.[^.]+|original_module|base_layer|"
    + "|".join(compat.WRAPPER_NAMES)
    + r")(?=\.|$)"
)
_HEAD = re.compile(
    r"((?:.*\.)?(?:(?:lm_|classification_)?head|(?:cls_|distillation_)?classifier|score"
    r"|seq_relationship))(\..*)?"
)
# A word in a parameter's name. The last is for state-space models' decay rates.
_TABLE = re.compile(r"(^|[_.])(emb[a-z]*|pos|position[a-z]*|tokens?|table|codebook|log)($|[_.\d])")
# These mean the head only on a model's last layer, outside its numbered blocks.
_LAST_LAYER = re.compile(r"([^.]*[^.\d][^.]*\.)*(fc|output|qa_outputs)")


@dataclass
class _Use:
    """A parameter in one of the modules that hold it."""

    param: Tensor
    path: str
    name: str
    role: str

    @property
    def layer(self) -> str:
        return _layer_of(self.path)

    @property
    def is_projectable(self) -> bool:
        return self.role in (MATRICES, EXPERTS)


def roles_of(model: nn.Module, targets: Targets = None) -> dict[Tensor, str]:
    """In the model's order. With `targets`, what they leave out is not projected."""
    modules = dict(model.named_modules())
    tables = _declared(modules, "get_input_embeddings")
    uses = []
    for path, module in modules.items():
        for name, param in module.named_parameters(recurse=False):
            # A parametrization or a container says nothing of what it holds.
            is_holder = isinstance(module, nn.ParameterList | nn.ParameterDict | nn.ModuleList)
            layer = modules.get(_layer_of(path), module) if is_holder else module
            own_name = f"{path.rpartition('.')[2]}.{name}" if is_holder else name
            role = _own_role(layer, path, own_name, param)
            if role == MATRICES and _layer_of(path) in tables and not _is_layer(module):
                role = EMBEDDINGS
            uses.append(_Use(param, path, f"{path}.{name}".lstrip("."), role))
    candidates = [use for use in uses if use.is_projectable]
    if targets in (None, "all-linear", ["all-linear"]):
        heads = _heads(modules, candidates)
        left_out = [use for use in candidates if use.layer in heads]
    else:
        left_out = _not_targeted(candidates, targets or [])
    for use in left_out:
        use.role = EMBEDDINGS
    roles: dict[Tensor, str] = {}
    for use in uses:
        roles[use.param] = max(use.role, roles.get(use.param, use.role), key=ROLES.index)
    return roles


def is_conv1d(module: nn.Module) -> bool:
    """transformers' Conv1D is a linear layer; going by its name avoids importing transformers."""
    return any(cls.__name__ == "Conv1D" for cls in type(module).__mro__)


def _is_layer(module: nn.Module) -> bool:
    return isinstance(module, _LAYERS) or is_conv1d(module)


def _layer_of(path: str) -> str:
    return _HIDING_PLACE.sub("", path).lstrip(".")


def _own_role(module: nn.Module, path: str, name: str, param: Tensor) -> str:
    """The role that the parameter has unless it is a head's, or targets leave it out."""
    kind = type(module).__name__.lower()
    if param.dim() < 2:
        return VECTORS
    if _is_layer(module) and name.endswith("weight"):
        return MATRICES
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return EMBEDDINGS
    if sum(size > 1 for size in param.shape) < 2 or isinstance(module, nn.LayerNorm):
        return VECTORS
    if _TABLE.search(name.lower()) or re.search("embedding|router", kind):
        return EMBEDDINGS
    if "bias" in name:
        return VECTORS
    if param.dim() == 3 and "expert" in f"{path} {name} {kind}".lower():
        return EXPERTS
    # A first size of 1 is that of a table which is added to every sample of a batch.
    return EMBEDDINGS if param.shape[0] == 1 else MATRICES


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


def _heads(modules: dict[str, nn.Module], candidates: list[_Use]) -> set[str]:
    heads = _declared(modules, "get_output_embeddings") | _declared(modules, "get_classifier")
    # An adapter is no layer of the model's own.
    layers = [use.layer for use in candidates if use.role == MATRICES and ".lora_" not in use.path]
    last_in_head = {match[1]: layer for layer in layers if (match := _HEAD.fullmatch(layer))}
    if len(set(layers)) > 1 and _LAST_LAYER.fullmatch(layers[-1]):
        heads.add(layers[-1])
    return heads | set(last_in_head.values())


def _not_targeted(candidates: list[_Use], targets: str | Iterable[str]) -> list[_Use]:
    def matches(target: str, text: str) -> bool:
        if isinstance(targets, str):
            return bool(re.search(target, text))
        return bool(re.fullmatch(target, text)) if target not in text else True

    try:
        listed = [targets] if isinstance(targets, str) else list(targets)
        hits = [
            {it for it in listed if matches(it, use.path) or matches(it, use.name)}
            for use in candidates
        ]
    except re.error as error:
        raise ValueError(
            f"target_modules has {error.pattern!r}, which is not a regular expression: {error}"
        ) from None
    except TypeError:
        raise TypeError(
            f"target_modules must be a string or a list of strings, but it is {targets!r}"
        ) from None
    names = ", ".join(dict.fromkeys(re.sub(r"\b\d+\b", "N", use.name) for use in candidates))
    if not any(hits):
        raise ValueError(f"target_modules={targets!r} matches none of the model's layers: {names}")
    if unmatched := [target for target in listed if not any(target in hit for hit in hits)]:
        warnings.warn(
            f"the target_modules {unmatched} match nothing. The model's matrices are: {names}",
            stacklevel=4,
        )
    return [use for use, hit in zip(candidates, hits, strict=True) if not hit]
