"""Turns a model's linear layers into int8 and back."""

import warnings
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from slimstep import _int8_export
from slimstep import _torch_compat as compat
from slimstep._int8 import Int8Weight, as_parameter
from slimstep._native import _C
from slimstep._optim import grouping, roles

Model = TypeVar("Model", bound=nn.Module)


def quantize_weights(model: Model) -> Model:
    """Stores linear layers' weights and stacks of experts in int8, in place and one at a time.

    Embeddings, the output head and whatever is tied to them stay as they are. A model on the meta
    device stays there: `to_empty` then allocates the int8 form alone, to initialise or load into.
    """
    matrices = grouping.parameters_with_role(model, roles.MATRICES)
    linear = {
        _weight_of(module)
        for module in model.modules()
        if isinstance(module, nn.Linear) or roles.is_conv1d(module)
    }
    chosen = [param for param in matrices if param in linear]
    chosen += [it for it in grouping.parameters_with_role(model, roles.EXPERTS) if it.dim() == 3]
    if not chosen:
        raise ValueError("the model has no linear layers to quantize, apart from its output head")
    chosen = [param for param in chosen if not isinstance(param, Int8Weight)]
    for param in chosen:
        _check(param)
    del matrices, linear
    while chosen:
        param = chosen.pop()
        weight = Int8Weight.like(param, param.device, param.dtype).copy_(param.detach())
        _replace(model, param, as_parameter(weight, param.requires_grad))
    for layer in _int8_layers(model):
        _remove_module_hooks(layer)
        layer.register_forward_pre_hook(_reconnect)
        layer.register_load_state_dict_pre_hook(_quantize_incoming)  # type: ignore[no-untyped-call]
    _int8_export.install(model)
    return model


def dequantize_weights(model: Model) -> Model:
    """Makes each int8 weight an ordinary parameter again, in place."""
    _int8_export.remove(model)
    for layer in _int8_layers(model):
        _remove_module_hooks(layer)
    for param in [param for param in model.parameters() if isinstance(param, Int8Weight)]:
        _replace(model, param, nn.Parameter(param.decoded(), param.requires_grad))
    return model


def _int8_layers(model: nn.Module) -> list[nn.Module]:
    return [it for it in model.modules() if _int8_weights(it)]


def _int8_weights(layer: nn.Module) -> dict[str, Int8Weight]:
    own = compat.own_parameters(layer)
    return {name: param for name, param in own.items() if isinstance(param, Int8Weight)}


def _weight_of(layer: nn.Module) -> Any:
    return compat.own_parameters(layer).get("weight")


# Models that are pickled whole name these two hooks.
def _reconnect(layer: nn.Module, inputs: object) -> None:
    """`Module.to` gives a subclass new insides, which have lost the tensor's hooks."""
    if not torch.compiler.is_compiling():
        for weight in _int8_weights(layer).values():
            compat.reconnect_hooks(weight)


def _quantize_incoming(layer: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """So that floats load in the same way beside a gradient, and with `assign=True`."""
    for name, own in _int8_weights(layer).items():
        incoming = state.get(prefix + name)
        is_float = isinstance(incoming, Tensor) and not isinstance(incoming, Int8Weight)
        if is_float and state[prefix + name].shape == own.shape:
            floats = state[prefix + name].detach()
            device = floats.device if own.is_meta else own.device
            state[prefix + name] = own.blank_on(device).copy_(floats)


def _remove_module_hooks(layer: nn.Module) -> None:
    for hooks in compat.pre_hooks(layer):
        for key, hook in list(hooks.items()):
            if getattr(hook, "hook", hook) in (_reconnect, _quantize_incoming):
                del hooks[key]


def _name(param: Tensor) -> str:
    return getattr(param, "name", None) or ""


def _check(param: Tensor) -> None:
    name = f"parameter '{_name(param)}'"
    if type(param.detach()) is not Tensor:
        raise ValueError(
            f"{name} is a {type(param).__name__}: sharded weights and other subclasses cannot be "
            "quantized"
        )
    if param.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f"{name} has type {param.dtype}; it must be float32, bfloat16 or float16")
    if not param.is_meta and param.numel() > 0:
        least, most = param.detach().aminmax()
        if not (most.float() - least.float()).isfinite():
            raise ValueError(f"{name} is not finite, so it cannot be quantized")


def _replace(model: nn.Module, old: Tensor, new: Tensor) -> None:
    """Keeps the Python object where torch allows it, so that an optimizer made earlier follows."""
    _C.set_parameter_name(new, _name(old))
    new.grad = old.grad
    own = (compat.PARAMETER_MARK, "_alias_of")
    vars(new).update({key: value for key, value in vars(old).items() if key not in own})
    try:
        torch.utils.swap_tensors(old, new)  # type: ignore[no-untyped-call]
    except RuntimeError:
        warnings.warn(
            "a graph, a view or a wrapper still holds some of the weights, so they were replaced "
            "by new parameters: make the optimizer anew before you train on",
            stacklevel=3,
        )
        for module in model.modules():
            for name, param in compat.own_parameters(module).items():
                if param is old:
                    compat.own_parameters(module)[name] = new
    else:
        compat.reconnect_hooks(old)
