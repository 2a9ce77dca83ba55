"""Counts the bytes of the tensors that are alive while torch runs."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from slimstep._torch_compat import TorchDispatchMode, tree_leaves

# More than a deep transformer has. A model that loops over its tokens would take minutes.
_MOST_MOMENTS = 10_000


class Moment(NamedTuple):
    """Bytes in use, apart from the weights and the gradients that were completed earlier."""

    fixed: int
    per_sequence: int
    # The parameter whose gradient has just been completed, and is part of `fixed`.
    completed: str | None = None


class Recorder(TorchDispatchMode):
    """Takes a tensor whose size `batch` divides to grow with the batch, and any other not to."""

    def __init__(self, weights: list[Tensor], batch: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.moments: list[Moment] = []
        self._batch = batch
        self._known = {id(weight.untyped_storage()) for weight in weights}
        self._fixed = self._per_sequence = 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor):
                self._watch(tensor.untyped_storage())
        return result

    def now(self, completed: str | None = None) -> Moment:
        return Moment(self._fixed, self._per_sequence, completed)

    def complete(self, name: str, param: Tensor) -> None:
        self.moments.append(self.now(name))
        param.grad = None

    def _watch(self, storage: torch.UntypedStorage) -> None:
        if id(storage) in self._known:
            return
        if len(self.moments) >= _MOST_MOMENTS:
            raise RuntimeError("the model runs too many operations to be traced")
        size = storage.nbytes()
        fixed, per_sequence = (size, 0) if size % self._batch else (0, size // self._batch)
        self._known.add(id(storage))
        self._fixed += fixed
        self._per_sequence += per_sequence
        self.moments.append(self.now())
        weakref.finalize(storage, self._forget, id(storage), fixed, per_sequence)

    def _forget(self, key: int, fixed: int, per_sequence: int) -> None:
        self._known.remove(key)
        self._fixed -= fixed
        self._per_sequence -= per_sequence
