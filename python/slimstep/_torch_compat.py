"""Every private name of torch that slimstep uses, so that a new torch breaks one file at most.

tests/python/package/test_torch_compat.py tries each, and finds any that is used elsewhere.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

Subclass = TypeVar("Subclass", bound=Tensor)
Hooks = dict[int, Callable[..., Any]]

#: Unlike `torch.compiler.disable`, it does not import dynamo, which takes seconds.
disable_dynamo = _disable_dynamo

# Tensor subclasses.

NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
SET_DATA = torch._C.TensorBase.__dict__["data"].__set__
TO_COPY = torch.ops.aten._to_copy
#: The attribute that makes a subclass count as an `nn.Parameter`.
PARAMETER_MARK = "_is_param"
without_subclass_functions = torch._C.DisableTorchFunctionSubclass


def tensor_without_memory(
    cls: type[Subclass],
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    strides: Sequence[int] | None = None,
) -> Subclass:
    return Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)


def explain_missing_memory(tensor: Tensor, message: str) -> None:
    """Sets what asking for the address of its storage raises."""
    with without_subclass_functions():
        torch._C._set_storage_data_ptr_access_error_msg(tensor.untyped_storage()._cdata, message)


def written_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    return [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(operator._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


# Hooks and modules.

CONVOLUTION = nn.modules.conv._ConvNd
#: What torch.compile and activation checkpointing add to a parameter's name.
WRAPPER_NAMES = {"_orig_mod", "_checkpoint_wrapped_module"}
#: The attribute that a GradScaler asks an optimizer for before it steps.
GRAD_SCALER_QUESTION = "_step_supports_amp_scaling"


def accumulation_hooks(param: Tensor) -> Hooks:
    """Those of `register_post_accumulate_grad_hook`. Deleting one removes it."""
    return param._post_accumulate_grad_hooks or {}


def is_transforming() -> bool:
    """Inside `vmap` or another of torch.func's transforms."""
    return torch._C._are_functorch_transforms_active()


def gradient_hooks(param: Tensor) -> Hooks:
    """Those of `register_hook`."""
    return param._backward_hooks or {}


def forward_hooks(module: nn.Module) -> Hooks:
    """Deleting one removes it."""
    return module._forward_hooks


def first_forward_hook(module: nn.Module) -> Callable[..., Any] | None:
    """The one that sees what `forward` itself returned."""
    return next(
        iter((nn.modules.module._global_forward_hooks or module._forward_hooks).values()), None
    )


def reconnect_hooks(param: Tensor) -> None:
    """After `swap_tensors`. Setting either dictionary is what connects it to autograd."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := getattr(param, name):
            setattr(param, name, hooks)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Unlike `module.weight`, this runs no parametrization."""
    return module._parameters


def contents(module: nn.Module) -> tuple[list[Any], list[Any]]:
    """Its own parameters and children. It runs none of its code, since it may be unfinished."""
    params, children = (vars(module).get(it, {}) for it in ("_parameters", "_modules"))
    return list(params.values()), list(children.values())


def pre_hooks(module: nn.Module) -> tuple[Hooks, Hooks]:
    """Of `forward`, and of `load_state_dict`."""
    return module._forward_pre_hooks, module._load_state_dict_pre_hooks


def load_hooks(optimizer: torch.optim.Optimizer) -> tuple[Hooks, Hooks]:
    """Those that run before `load_state_dict`, and those that run after it."""
    return (
        optimizer._optimizer_load_state_dict_pre_hooks,
        optimizer._optimizer_load_state_dict_post_hooks,
    )


def has_native_cpu_products(dtype: torch.dtype) -> bool:
    """Whether the processor has instructions for this 16-bit type."""
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())


# torch.distributed.

#: Attributes of the parameters that FSDP1 has flattened.
FSDP1_MARKS = ("_fsdp_flattened", "_is_flat_param")


def local_part(dtensor: Any) -> Tensor:
    """Unlike `to_local`, this is no node in a graph, and costs nothing."""
    local: Tensor = dtensor._local_tensor
    return local


def dtensor_in_place(
    local: Tensor, mesh: Any, placements: Sequence[Any], shape: Sequence[int]
) -> Tensor:
    """`DTensor.from_local` would move offloaded state to the mesh's device."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    whole = torch.empty(shape, device="meta")
    spec = DTensorSpec(
        mesh, tuple(placements), TensorMeta(whole.shape, whole.stride(), local.dtype)
    )
    return DTensor(local, spec, requires_grad=False)


def is_joining(ddp_model: Any) -> bool:
    """Whether it is inside `join()`."""
    return bool(ddp_model._join_config.enable)
