"""The hooks behind `step_in_backward`. What happens in them is decided in C++."""

import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from slimstep import _torch_compat as compat
from slimstep._native import _C
from slimstep._optim.parts import Lent


class _Host(Protocol):
    """What the hooks need of their optimizer."""

    param_groups: list[dict[str, Any]]
    state: Any
    _core: _C.Core
    _backward: "BackwardHandle | None"

    def _lent(self) -> Lent: ...
    def _check_keys(self, group: dict[str, Any]) -> None: ...


class BackwardHandle:
    """Controls what `step_in_backward` started. Dropping it changes nothing."""

    def __init__(self, optimizer: _Host, accumulation_steps: int) -> None:
        # Weak, so that an optimizer which the program has dropped stops changing the weights.
        self._optimizer = weakref.ref(optimizer)
        self._accumulation_steps = accumulation_steps
        # Numbers only: the collector cannot free a cycle that runs through a tensor's hooks.
        self._places: dict[int, tuple[int, int]] = {}
        # Autograd has a thread for each device.
        self._lock = threading.Lock()
        # For a trainer that knows when a window ends early.
        self._ends_window: Callable[[], bool] = lambda: False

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

    def _owner(self) -> _Host | None:
        optimizer = self._optimizer()
        return optimizer if optimizer is not None and optimizer._backward is self else None

    def _hook_parameters(self, optimizer: _Host, take_over: bool = False) -> None:
        """Parameters get added, unfrozen and swapped, so this runs after every step too."""
        for group in optimizer.param_groups:
            for param in group["params"]:
                # Whichever optimizer's hook runs first frees the gradient, so there can be one.
                handles = _handles(param)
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
            if id(param) in self._places:
                group, position = self._places[id(param)]
                alone = [optimizer.param_groups[group] | {"params": [param]}]
                optimizer._core.take_gradient((alone, optimizer.state, {}), position)

    def _begin_backward(self, optimizer: _Host) -> None:
        groups = optimizer.param_groups
        for group in groups:
            optimizer._check_keys(group)
        members = ((param, index) for index, it in enumerate(groups) for param in it["params"])
        self._places = {id(param): (group, index) for index, (param, group) in enumerate(members)}
        optimizer._core.begin_backward(optimizer._lent(), self._end_backward, self._ends_window())

    def _end_backward(self) -> None:
        if (optimizer := self._owner()) is not None:
            marked = optimizer._core.end_backward(optimizer._lent())
            if marked is not None:
                self._guard_marker(marked)

    def _guard_marker(self, marked: Tensor) -> None:
        """In a loop without step(), the next gradient would be added to the marker."""
        assert marked.grad is not None
        memory = marked.grad.data

        def before_accumulation(_: Tensor) -> None:
            hook.remove()
            with self._lock:
                if (optimizer := self._owner()) is not None and optimizer._core.has_marker():
                    optimizer._core.check_marker(optimizer._lent())
            memory.zero_()  # The optimizer may be gone.

        hook = marked.register_hook(before_accumulation)  # type: ignore[no-untyped-call]


def checked_steps(steps: object) -> int:
    if not isinstance(steps, int) or isinstance(steps, bool):
        raise TypeError(f"accumulation_steps must be an integer, at least 1, but it is {steps!r}")
    return steps


def checked_norm(norm: object) -> float | None:
    if norm is not None and (not isinstance(norm, int | float) or isinstance(norm, bool)):
        raise TypeError(
            f"approx_max_grad_norm must be None or a number above 0, but it is {norm!r}"
        )
    return norm


def _handles(param: Tensor) -> dict[int, BackwardHandle]:
    hooks = compat.accumulation_hooks(param)
    owners = {key: getattr(hook, "__self__", None) for key, hook in hooks.items()}
    return {key: owner for key, owner in owners.items() if isinstance(owner, BackwardHandle)}


def _unhook(param: Tensor, handles: list[BackwardHandle]) -> None:
    for key, handle in _handles(param).items():
        if handle in handles:
            del compat.accumulation_hooks(param)[key]
