"""Times optimizers against each other on the same weights and gradients."""

import contextlib
import random
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

import slimstep
from slimstep._free_memory import free_bytes
from slimstep.cli.bench import caches
from slimstep.cli.bench.allocations import Meter
from slimstep.cli.common.errors import CommandError, first_line
from slimstep.cli.common.formatting import format_bytes
from slimstep.cli.common.machine import synchronize
from slimstep.cli.common.optimizers import Recipe

# The first step makes the state and the projection; the second finds them in place.
WARM_UP_STEPS = 2
# Small, so that no contender moves the weights that the others use out of their usual range.
_LR = 1e-5
# The most that a contender is expected to take: two fp32 moments and int8 weights of its own, for
# each element of all the weights, and a dozen fp32 temporaries for each one of the largest.
_STATE_BYTES, _TEMPORARY_BYTES = 9, 48


@dataclass
class Contender:
    name: str
    recipe: Recipe
    rank: int | None
    renewing: bool = False
    optimizer: torch.optim.Optimizer | None = None
    memory: Meter = field(default_factory=Meter)
    seconds: list[float] = field(default_factory=list)
    error: str | None = None

    @property
    def median_seconds(self) -> float | None:
        return None if self.error else statistics.median(self.seconds)

    def warm_up(self, weights: list[torch.nn.Parameter]) -> None:
        """Builds the optimizer and takes the steps that are not timed, which show its memory."""
        with self._recording_failure():
            _require_room_for_a_contender(weights)
            params = self._own_parameters(weights)
            with self.memory.watching(weights[0].device):
                self.optimizer = self._build(params)
                for _ in range(WARM_UP_STEPS):
                    self.optimizer.step()

    def take_timed_step(self, device: torch.device) -> None:
        with self._recording_failure():
            assert self.optimizer is not None
            synchronize(device)
            started = time.perf_counter()
            self.optimizer.step()
            synchronize(device)
            self.seconds.append(time.perf_counter() - started)

    @contextlib.contextmanager
    def _recording_failure(self) -> Iterator[None]:
        """A failure takes only this contender out."""
        try:
            yield
        except Exception as error:
            kind = "" if isinstance(error, CommandError) else f"{type(error).__name__}: "
            self.error = kind + first_line(error)
            self.optimizer = None

    def _own_parameters(self, weights: list[torch.nn.Parameter]) -> list[torch.nn.Parameter]:
        """The same memory under other parameters, since some peers rebind `.data` and `.grad`."""
        params = [torch.nn.Parameter(weight.detach()) for weight in weights]
        for param, weight in zip(params, weights, strict=True):
            param.grad = weight.grad
            if self.recipe.int8_weights:
                layer = torch.nn.Linear(1, 1)
                layer.weight = param
                slimstep.quantize_weights(layer)
        return params

    def _build(self, params: list[torch.nn.Parameter]) -> torch.optim.Optimizer:
        projection = {} if self.rank is None else {"rank": self.rank}
        with warnings.catch_warnings():
            # Some peers warn on import about parts of them that are not used here.
            warnings.simplefilter("ignore")
            optimizer = self.recipe.build([{"params": params, **projection}], _LR, self.rank)
        if self.renewing and self.rank is not None:
            # A lazy renewal would see that the gradient never changes, and widen the gap.
            optimizer.param_groups[0].update(update_proj_gap=1, lazy_renewal=False)
        return optimizer


def _require_room_for_a_contender(weights: list[torch.nn.Parameter]) -> None:
    sizes = [weight.numel() for weight in weights]
    needed = _STATE_BYTES * sum(sizes) + _TEMPORARY_BYTES * max(sizes)
    if shortage := _shortage(needed, weights[0].device):
        raise CommandError(f"it may need {shortage}: name fewer --optimizers")


def require_room_for_weights(
    name: str, shapes: list[tuple[int, int]], dtype: torch.dtype, device: torch.device
) -> None:
    needed = 2 * dtype.itemsize * sum(rows * columns for rows, columns in shapes)
    if shortage := _shortage(needed, device):
        raise CommandError(f"the weights and gradients of {name} need {shortage}")


def _shortage(needed: int, device: torch.device) -> str | None:
    # A GPU that runs out raises an error, but Linux kills the process without a word.
    free = free_bytes(device) if device.type == "cpu" else None
    if free is None or needed <= free:
        return None
    return f"{format_bytes(needed)} of memory, and {format_bytes(free)} is free"


def random_weights(
    shapes: list[tuple[int, int]], dtype: torch.dtype, device: torch.device
) -> list[torch.nn.Parameter]:
    """With gradients that are not zero, since a zero one can take a shorter path."""
    generator = torch.Generator(device).manual_seed(0)

    def draw(shape: tuple[int, int]) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=device).normal_(0, 0.02, generator=generator)

    weights = [torch.nn.Parameter(draw(shape)) for shape in shapes]
    for weight, shape in zip(weights, shapes, strict=True):
        weight.grad = draw(shape)
    return weights


def race(
    contenders: list[Contender],
    weights: list[torch.nn.Parameter],
    repeats: int,
    announce: Callable[[str], None],
) -> None:
    """Contenders take turns, so that a machine whose speed drifts slows them all alike."""
    device = weights[0].device
    evict = caches.evictor(device)
    for contender in contenders:
        announce(f"warming up {contender.name}")
        contender.warm_up(weights)
    announce("timing")
    # Each step starts with cold caches, and a new order in each turn spreads whatever else a
    # contender leaves to the next one, such as the heap's state or a hot core.
    shuffler = random.Random(0)
    for _ in range(repeats):
        for contender in shuffler.sample(contenders, len(contenders)):
            if not contender.error:
                evict()
                contender.take_timed_step(device)


def state_bytes(optimizer: torch.optim.Optimizer) -> int:
    """Counted the same way for ours and for peers: every tensor that the state holds."""
    tensors = {id(tensor): tensor for tensor in _tensors_in(optimizer.state, set())}
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())


def _tensors_in(value: Any, seen: set[int]) -> Iterator[torch.Tensor]:
    if id(value) in seen:
        return
    seen.add(id(value))
    if hasattr(value, "__tensor_flatten__"):  # A subclass reports its float size, and holds codes.
        for name in value.__tensor_flatten__()[0]:
            yield from _tensors_in(getattr(value, name), seen)
    elif isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item, seen)
    elif hasattr(value, "__dict__"):  # Peers keep their projection inside an object.
        yield from _tensors_in(vars(value), seen)
