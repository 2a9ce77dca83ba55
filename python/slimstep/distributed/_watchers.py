"""What Radius must know of the training loop, and is not told."""

import inspect
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler


def stepping_scaler() -> GradScaler | None:
    """The enabled scaler whose `step` is running. torch tells an optimizer nothing of it."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not GradScaler.step.__code__:
        frame = frame.f_back
    scaler: GradScaler | None = frame.f_locals["self"] if frame else None
    return scaler if scaler and scaler.is_enabled() else None


class Deliveries:
    """The parameters whose gradients hold their residuals, until a step or `zero_grad()`."""

    def __init__(self) -> None:
        self._hooks: dict[Tensor, Any] = {}

    def __contains__(self, param: Tensor) -> bool:
        return param in self._hooks and param.grad is not None

    def add(self, params: Iterable[Tensor]) -> None:
        for param in params:
            self._forget(param)
            self._hooks[param] = param.register_hook(  # type: ignore[no-untyped-call]
                lambda _, param=param: self._forget(param) if _is_blank(param) else None
            )

    def end(self) -> list[Tensor]:
        """After a step. Returns those whose gradients it has used."""
        delivered = list(self._hooks)
        for param in delivered:
            self._forget(param)
        return [param for param in delivered if not _is_blank(param)]

    def _forget(self, param: Tensor) -> None:
        if hook := self._hooks.pop(param, None):
            hook.remove()


def _is_blank(param: Tensor) -> bool:
    """Cleared, unused by every rank, or so spoilt that the optimizer skips all of it."""
    return param.grad is None or not param.grad.nan_to_num(0, 0, 0).any()
