"""The linear layers of the models that were sorted into groups, whose calls GaLore can follow."""

import weakref
from collections.abc import Callable, Collection, Iterator
from functools import partial
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from slimstep import _torch_compat as compat

Hook = Callable[..., Any]

_known: weakref.WeakSet[nn.Module] = weakref.WeakSet()
# The `forward`s that compute a product, add a bias, and do nothing else.
PLAIN_FORWARDS: set[Hook] = {nn.Linear.forward}


def remember(model: nn.Module) -> None:
    _known.update(filter(_is_plain, model.modules()))


def hook(weights: Collection[int], after: Hook) -> None:
    """`weights` has parameters' ids."""
    for layer in _layers_of(weights):
        if after not in compat.forward_hooks(layer).values():
            layer.register_forward_hook(after, prepend=True)


def unhook(weights: Collection[int], after: Hook) -> None:
    for layer in _layers_of(weights):
        hooks = compat.forward_hooks(layer)
        for key in [key for key, it in hooks.items() if it is after]:
            del hooks[key]


def is_plain_call(layer: nn.Module, inputs: tuple[Any, ...], output: Any, own: Hook) -> bool:
    """Whether the output that the hook `own` sees is the input's product and nothing else."""
    return (
        len(inputs) == 1
        and type(inputs[0]) is type(output) is Tensor
        and not output.is_nested
        and inputs[0].layout is output.layout
        and _is_plain(layer)
        and compat.first_forward_hook(layer) is own
    )


def _layers_of(weights: Collection[int]) -> Iterator[nn.Module]:
    for layer in list(_known) if weights else ():
        if id(compat.own_parameters(layer).get("weight")) in weights:
            yield layer


def _is_plain(layer: nn.Module) -> bool:
    """A subclass or a wrapper with a `forward` of its own may compute anything."""
    forward = vars(layer).get("forward", type(layer).forward)
    if isinstance(forward, partial) and forward.args == (layer,):
        forward = forward.func
    if not isinstance(forward, FunctionType):
        return False
    is_conv1d = forward.__qualname__ == "Conv1D.forward"
    return forward in PLAIN_FORWARDS or (
        is_conv1d and forward.__module__.startswith("transformers.")
    )
