"""The hooks behind `step_in_backward`. What happens in them is decided in C++."""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn

from slimstep import _torch_compat as compat
from slimstep._native import _C
from slimstep._optim import linear_layers
from slimstep._optim.parts import Lent, LocalParts


class _Host(Protocol):
    """What the hooks need of their optimizer."""

    param_groups: list[dict[str, Any]]
    state: Any
    _core: _C.Core
    _backward: "BackwardHandle | None"
    _parts: LocalParts

    def _lent(self) -> Lent: ...
    def _check_keys(self, group: dict[str, Any]) -> None: ...


class BackwardHandle:
    """Controls what `step_in_backward` started. Dropping it changes nothing."""

    def __init__(self, optimizer: _Host, accumulation_steps: int, holds_gradients: bool) -> None:
        # Weak, so that an optimizer which the program has dropped stops changing the weights.
        self._optimizer = weakref.ref(optimizer)
        self._accumulation_steps = accumulation_steps
        self._holds_gradients = holds_gradients
        # Numbers only: the collector cannot free a cycle that runs through a tensor's hooks. They
        # are a parameter's group, its place in that, and its place in all.
        self._places: dict[int, tuple[int, int, int]] = {}
        # Autograd has a thread for each device.
        self._lock = threading.Lock()
        # For a trainer that knows where its windows end.
        self._ends_window: Callable[[], bool | None] = lambda: None

    @property
    def accumulation_steps(self) -> int:
        """Backward passes in each step."""
        return self._accumulation_steps

    @accumulation_steps.setter
    def accumulation_steps(self, steps: int) -> None:
        optimizer = self._owner()
        if optimizer is None:
            raise RuntimeError("this step_in_backward has been removed")
        optimizer._core.set_accumulation_steps(checked_steps(steps))
        self._accumulation_steps = steps

    def remove(self) -> None:
        """Goes back to stepping in `step()`, which also applies what has been accumulated."""
        if (optimizer := self._owner()) is not None:
            optimizer._core.stop_backward_mode(optimizer._lent())
            optimizer._backward = None
            for group in optimizer.param_groups:
                for param in group["params"]:
                    _unhook(param, [self])
            linear_layers.unhook(self._places.keys(), _after_linear)

    def _owner(self) -> _Host | None:
        optimizer = self._optimizer()
        return optimizer if optimizer is not None and optimizer._backward is self else None

    def _hook_parameters(self, optimizer: _Host, take_over: bool = False) -> None:
        """Parameters get added, unfrozen and swapped, so this runs after every step too."""
        self._find_places(optimizer)
        if not self._holds_gradients:
            projected = optimizer._core.summed_parameters(optimizer._lent())
            linear_layers.hook(set(map(id, projected)), _after_linear)
        for group in optimizer.param_groups:
            for param in group["params"]:
                # Whichever optimizer's hook runs first frees the gradient, so there can be one.
                handles = _handles(param)
                if len(handles) == 1 and self in handles.values() and not take_over:
                    continue
                _unhook(param, [it for it in handles.values() if take_over or not it._owner()])
                if param.requires_grad and not _handles(param):
                    param.register_post_accumulate_grad_hook(self._on_gradient)

    @compat.disable_dynamo
    def _on_gradient(self, param: Tensor) -> None:
        if (optimizer := self._owner()) is None:
            return
        with self._lock:
            if not optimizer._core.is_in_backward():
                self._begin_backward(optimizer)
            if not (alone := self._alone(optimizer, param)):
                return
            position = self._places[id(param)][2]
            if param not in optimizer._parts:
                optimizer._core.take_gradient(alone, position)
                return
            with optimizer._parts.with_gradient_of(param) as parts:
                optimizer._core.take_gradient((*alone[:2], parts), position)

    def _on_projection(self, key: int, projected: Tensor, formed_at: int) -> None:
        if (optimizer := self._owner()) is None:
            raise RuntimeError("step_in_backward was removed between forward and backward")
        with self._lock:
            if not optimizer._core.is_in_backward():
                self._begin_backward(optimizer)
            group, index, _ = self._places[key]
            alone = self._alone(optimizer, optimizer.param_groups[group]["params"][index])
            assert alone is not None
            optimizer._core.take_projection(alone, projected, formed_at)

    def _with_projected_gradient(self, layer: Any, input: Tensor, output: Tensor) -> Tensor:
        optimizer = self._owner()
        if optimizer is None or not (alone := self._alone(optimizer, layer.weight)):
            return output
        deliver = partial(self._on_projection, id(layer.weight))
        is_transposed = not isinstance(layer, nn.Linear)
        return optimizer._core.with_projected_gradient(
            alone, input, output, layer.bias, is_transposed, deliver
        )

    def _alone(self, optimizer: _Host, param: Tensor) -> Lent | None:
        """Lends one parameter, if the optimizer has it where it was."""
        try:
            group, index, _ = self._places[id(param)]
            if optimizer.param_groups[group]["params"][index] is not param:
                return None
        except LookupError:
            return None
        return [optimizer.param_groups[group] | {"params": [param]}], optimizer.state, {}

    def _find_places(self, optimizer: _Host) -> None:
        self._places = {}
        for number, group in enumerate(optimizer.param_groups):
            for index, param in enumerate(group["params"]):
                self._places[id(param)] = number, index, len(self._places)

    def _begin_backward(self, optimizer: _Host) -> None:
        for group in optimizer.param_groups:
            optimizer._check_keys(group)
        self._find_places(optimizer)
        groups, _, parts = optimizer._lent()  # Reading all states would be most of its cost.
        optimizer._core.begin_backward((groups, {}, parts), self._end_backward, self._ends_window())

    def _end_backward(self) -> None:
        if (optimizer := self._owner()) is not None:
            lent = optimizer._lent()
            with optimizer._parts.with_gradients():
                marked = optimizer._core.end_backward(lent)
            if id(marked) in lent[2]:
                optimizer._core.watch_marker(compat.local_part(cast(Tensor, marked).grad))
            elif marked is not None:
                _MarkerGuard(self, marked)


class _MarkerGuard:
    """In a loop without step(), the next gradient would be added to the marker."""

    def __init__(self, handle: BackwardHandle, marked: Tensor) -> None:
        assert marked.grad is not None
        self._handle, self._memory = handle, marked.grad.data
        self._hook = marked.register_hook(self)  # type: ignore[no-untyped-call]

    def __call__(self, _: Tensor) -> None:
        self._hook.remove()
        with self._handle._lock:
            if (optimizer := self._handle._owner()) is not None and optimizer._core.has_marker():
                optimizer._core.check_marker(optimizer._lent())
        self._memory.zero_()  # The optimizer may be gone.


# A model that is pickled whole names this hook.
def _after_linear(layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> Tensor | None:
    """Puts the output in a graph that forms R and no gradient, if nothing else wants that."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled() or compat.is_transforming():
        return None
    weight = compat.own_parameters(layer).get("weight")
    if weight is None or not weight.requires_grad or len(handles := _handles(weight)) != 1:
        return None
    is_watched = len(compat.accumulation_hooks(weight)) > 1 or not all(
        isinstance(hook, _MarkerGuard) for hook in compat.gradient_hooks(weight).values()
    )
    if is_watched or not linear_layers.is_plain_call(layer, inputs, output, _after_linear):
        return None
    (handle,) = handles.values()
    return handle._with_projected_gradient(layer, inputs[0], output)


def checked_steps(steps: object) -> int:
    if not isinstance(steps, int) or isinstance(steps, bool):
        raise TypeError(f"accumulation_steps must be an integer, at least 1, but it is {steps!r}")
    return steps


def checked_flag(holds: object) -> bool:
    if not isinstance(holds, bool):
        raise TypeError(f"hold_gradients must be True or False, but it is {holds!r}")
    return holds


def checked_norm(norm: object) -> float | None:
    if norm is not None and (not isinstance(norm, int | float) or isinstance(norm, bool)):
        raise TypeError(
            f"approx_max_grad_norm must be None or a number above 0, but it is {norm!r}"
        )
    return norm


def _handles(param: Tensor) -> dict[int, BackwardHandle]:
    return {
        key: owner
        for key, hook in compat.accumulation_hooks(param).items()
        if isinstance(owner := getattr(hook, "__self__", None), BackwardHandle)
    }


def _unhook(param: Tensor, handles: list[BackwardHandle]) -> None:
    for key, handle in _handles(param).items():
        if handle in handles:
            del compat.accumulation_hooks(param)[key]
