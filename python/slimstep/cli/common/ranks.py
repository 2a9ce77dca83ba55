"""How the ranks of a run agree. Without a process group, this process is the only rank."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from slimstep.cli.common.errors import CommandError, failing_as
from slimstep.cli.common.launch import Launch, on_this_rank

T = TypeVar("T")


@contextlib.contextmanager
def greetings_on_stderr() -> Iterator[None]:
    """For each new group, torch 2.8's gloo prints a line to stdout, where the result belongs."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


@contextlib.contextmanager
def joined(launch: Launch, device: torch.device) -> Iterator[None]:
    if not dist.is_available():
        raise CommandError("this torch was built without torch.distributed")
    if dist.is_initialized():
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # Agreements go through gloo beside NCCL too, so that they do not wait for the GPU.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    store = None if launch.by_torchrun else dist.HashStore()  # type: ignore[attr-defined]
    with failing_as("cannot join the other ranks", RuntimeError, ValueError), greetings_on_stderr():
        dist.init_process_group(backend, store=store, rank=launch.rank, world_size=launch.size)
    yield
    # Not after a failure: the others may be in a collective, and leaving can wait for them.
    dist.destroy_process_group()


def _is_alone() -> bool:
    return not (dist.is_available() and dist.is_initialized())


def is_first() -> bool:
    return _is_alone() or dist.get_rank() == 0


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    if _is_alone():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def largest(*values: int) -> list[int]:
    if _is_alone():
        return list(values)
    tensor = torch.tensor(values)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def total(value: float) -> float:
    tensor = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(tensor)
    return tensor.item()


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """A CommandError on any rank is raised on all, so that none waits for one that has left."""
    failure = None
    try:
        yield
    except CommandError as error:
        failure = on_this_rank(str(error))
    for message in filter(None, gather(failure)):
        raise CommandError(message)


def by_first(action: Callable[[], T]) -> T:
    """Rank 0 acts, and every rank gets its result or its failure."""
    with failing_together():
        result = action() if is_first() else None
    return cast(T, gather(result)[0])
