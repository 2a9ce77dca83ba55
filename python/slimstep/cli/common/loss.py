"""A language model's loss, from the logits of a few tokens at a time."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from slimstep import _torch_compat as compat

#: How many logits exist at once.
MOST_LOGITS = 1 << 24

# What models do to logits after the head, such as a scale or a soft cap.
_ELEMENTWISE = {"mul", "div", "true_divide", "tanh", "float", "contiguous"}
_ELEMENTWISE |= {"__mul__", "__rmul__", "__truediv__"}
_QUESTIONS = {"size", "dim", "numel", "__len__", "shape", "dtype", "device", "ndim"}


def cross_entropy(logits: Tensor, targets: Tensor, reduction: str = "mean") -> Tensor:
    return nn.functional.cross_entropy(
        logits.flatten(0, -2).float(), targets.flatten(), reduction=reduction
    )


def tokens_at_once(vocabulary: int) -> int:
    return max(1, MOST_LOGITS // vocabulary)


class _ZerosFirst(torch.autograd.Function):
    """Gives the weight a first gradient that autograd can add the chunks' to in place. Theirs are
    views, so adding two of them would make a third."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, weight: Tensor) -> Tensor:
        ctx.shape, ctx.dtype = weight.shape, weight.dtype
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor | None]:
        (gradient,) = gradients
        is_trained = ctx.needs_input_grad[1]
        return gradient, gradient.new_zeros(ctx.shape, dtype=ctx.dtype) if is_trained else None


@dataclass(frozen=True)
class Logits:
    """How to compute them from the last hidden states."""

    hidden: Tensor
    head: nn.Linear
    afterwards: tuple[Callable[[Tensor], Tensor], ...] = ()

    @property
    def suits_torch(self) -> bool:
        """With 16-bit weights on a CPU, torch's own chunked loss holds fp32 copies of the head."""
        weight, is_plain = self.head.weight, not self.afterwards and self.head.bias is None
        is_there = hasattr(nn.functional, "linear_cross_entropy")
        return is_there and is_plain and (weight.is_cuda or weight.dtype == torch.float32)

    def of(self, hidden: Tensor) -> Tensor:
        logits: Tensor = type(self.head).forward(self.head, hidden)
        for operation in self.afterwards:
            logits = operation(logits)
        return logits

    def loss(self, targets: Tensor, reduction: str) -> Tensor:
        weight = self.head.weight
        rows = tokens_at_once(len(weight))
        if targets.numel() <= rows:
            return cross_entropy(self.of(self.hidden), targets, reduction)
        hidden, targets = self.hidden.flatten(0, -2), targets.flatten()
        if self.suits_torch:
            options = nn.LinearCrossEntropyOptions(batch_chunk_size=rows, chunking_method=None)
            return nn.functional.linear_cross_entropy(
                hidden, weight, targets, reduction=reduction, options=options
            )
        losses = [
            checkpoint(self._summed_loss, *chunk, use_reentrant=False)
            for chunk in zip(torch.split(hidden, rows), torch.split(targets, rows), strict=True)
        ]
        total: Tensor = _ZerosFirst.apply(torch.stack(losses).sum(), weight)
        return total / (len(targets) if reduction == "mean" else 1)

    def _summed_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(self.of(hidden), targets, "sum")


class _Deferred(Tensor):
    """What a head returns in place of logits. An operation that it does not know computes them."""

    logits: Logits

    @staticmethod
    def of(logits: Logits) -> "_Deferred":
        hidden = logits.hidden
        shape = (*hidden.shape[:-1], len(logits.head.weight))
        self = compat.tensor_without_memory(_Deferred, shape, hidden.dtype, hidden.device)
        self.logits = logits
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise RuntimeError(f"the model gave its logits to {func} before they were computed")

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__
        with compat.without_subclass_functions():
            if name in _QUESTIONS:
                return func(*args, **(kwargs or {}))
            first, rest = args[0], args[1:]
            is_simple = not kwargs and all(isinstance(it, int | float) for it in rest)
            if name in _ELEMENTWISE and isinstance(first, cls) and is_simple:
                if name in ("float", "contiguous") and not first.logits.afterwards:
                    return first
                afterwards = (*first.logits.afterwards, lambda it: func(it, *rest))
                return cls.of(replace(first.logits, afterwards=afterwards))
            args, kwargs = compat.tree_map_only(
                cls, lambda it: it.logits.of(it.logits.hidden), (args, kwargs or {})
            )
            return func(*args, **kwargs)


@contextlib.contextmanager
def returning_loss(
    model: Any,
    targets: Tensor,
    reduction: str = "mean",
    loss_of: Callable[[Logits, Tensor, str], Tensor] = Logits.loss,
) -> Iterator[None]:
    """Inside, a transformers model returns its loss. DDP and FSDP2 then see that as its output."""

    def finish(module: nn.Module, inputs: Any, output: Any) -> Tensor:
        if isinstance(output.logits, _Deferred):
            return loss_of(output.logits.logits, targets, reduction)
        return cross_entropy(output.logits, targets, reduction)

    with contextlib.ExitStack() as undo:
        undo.callback(model.register_forward_hook(finish, prepend=True).remove)
        head = model.get_output_embeddings()
        # Tensor parallelism's hooks need the real output.
        if isinstance(head, nn.Linear) and compat.first_forward_hook(head) is None:
            vars(head)["forward"] = lambda hidden: _Deferred.of(Logits(hidden, head))
            undo.callback(vars(head).pop, "forward")
        yield
