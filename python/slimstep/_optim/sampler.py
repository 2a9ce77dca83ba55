"""The hooks behind `AdaptiveSampler`. Its estimates are made in C++."""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from slimstep._native import _C
from slimstep._optim.parts import dtensors_in

_STATE_KEYS = ("version", "count", "signal", "noise")

#: Each model under Radius, and the ids of its parameters.
SPARSIFIERS: weakref.WeakKeyDictionary[nn.Module, set[int]] = weakref.WeakKeyDictionary()


class AdaptiveSampler:
    """Chooses how many micro-batches each step averages, for any optimizer: enough that the noise
    in their average is at most `theta` times the true gradient's norm. The count stays
    between `min_micro_batches` and `max_micro_batches`. `params` is a module or its parameters.

        count = sampler.next_count()
        for _ in range(count):
            (loss() / count).backward()
            sampler.observe()
    """

    def __init__(
        self,
        params: nn.Module | Iterable[Tensor],
        theta: float,
        min_micro_batches: int = 2,
        max_micro_batches: int = 64,
    ) -> None:
        _check_type("theta", theta, int | float, "a number")
        _check_type("min_micro_batches", min_micro_batches, int, "an integer")
        _check_type("max_micro_batches", max_micro_batches, int, "an integer")
        given = list(params.parameters() if isinstance(params, nn.Module) else params)
        if isinstance(params, Tensor) or not all(isinstance(it, Tensor) for it in given):
            raise TypeError("params must be a module, or an iterable of tensors")
        trained = [param for param in dict.fromkeys(given) if param.requires_grad]
        if dtensors_in([{"params": trained}]):
            raise ValueError("AdaptiveSampler cannot take sharded parameters; it works under DDP")
        self._ids = set(map(id, trained))
        self._refuse_radius()
        self._test = _C.BatchEstimator(trained, theta, min_micro_batches, max_micro_batches)
        # Weak, since the collector cannot free a cycle that runs through a tensor's hooks.
        test = weakref.proxy(self._test)
        for param in trained:
            hook = param.register_hook(lambda gradient: test.add(gradient))  # type: ignore[no-untyped-call]
            weakref.finalize(self, hook.remove)

    def observe(self) -> None:
        """Call it after each micro-batch's backward, on every rank."""
        self._refuse_radius()
        self._test.observe(_all_reduce if dist.is_available() and dist.is_initialized() else None)

    def _refuse_radius(self) -> None:
        if any(not self._ids.isdisjoint(ids) for ids in SPARSIFIERS.values()):
            raise ValueError(
                "AdaptiveSampler needs whole gradients, and Radius sends only a part of each: "
                "leave one of the two out"
            )

    def next_count(self) -> int:
        """Call it once a step. Under DDP it is each rank's count, and the same on all."""
        return self._test.next_count()

    @property
    def critical_count(self) -> float | None:
        """The batch size past which a larger one is wasted, in all ranks' micro-batches."""
        return self._test.critical_count()

    def state_dict(self) -> dict[str, Any]:
        """The count and the estimates, as plain numbers."""
        return dict(zip(_STATE_KEYS, self._test.state(), strict=True))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Goes on from what `state_dict` gave."""
        if missing := [key for key in _STATE_KEYS if key not in state_dict]:
            raise ValueError(f"this is not a checkpoint of AdaptiveSampler: it lacks {missing}")
        self._test.load(*(state_dict[key] for key in _STATE_KEYS))


def _all_reduce(values: Tensor) -> None:
    dist.all_reduce(values)


def _check_type(name: str, value: object, kind: Any, allowed: str) -> None:
    if not isinstance(value, kind) or isinstance(value, bool):
        raise TypeError(f"{name} must be {allowed}, but it is {value!r}")
