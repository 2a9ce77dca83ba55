"""This trainer's place among i × j × k, and what it exchanges with the others."""

import os
import socket
from collections import Counter
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from slimstep import _temporal
from slimstep._free_memory import free_bytes
from slimstep.temporal._model import require_whole

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    """k groups of consecutive ranks. In each, j shifts take turns, and each has i parts."""

    parts: int = 1
    shifts: int = 1
    groups: int = 1
    rank: int = 0

    @property
    def group_size(self) -> int:
        return self.parts * self.shifts

    @property
    def size(self) -> int:
        return self.group_size * self.groups

    @property
    def group(self) -> int:
        return self.rank // self.group_size

    @property
    def member(self) -> int:
        return self.rank % self.group_size

    @property
    def shift(self) -> int:
        return self.member // self.parts

    @property
    def part(self) -> int:
        return self.member % self.parts

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def sum_in_place(self, tensor: Tensor) -> None:
        if self.size > 1:
            dist.all_reduce(tensor)

    def copy_from_first(self, model: torch.nn.Module) -> None:
        for tensor in model.state_dict().values() if self.size > 1 else ():
            if tensor.numel():
                dist.broadcast(tensor, 0)

    def average_gradients(self, params: list[Tensor], active: int) -> None:
        """A trainer whose shift has not begun has none, and is not among the `active`."""
        if self.size == 1:
            return
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in params]
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        dist.all_reduce(flat)
        parts = flat.div_(active).split_with_sizes([p.numel() for p in params])
        for param, gradient in zip(params, parts, strict=True):
            param.grad = gradient.view_as(param)

    def shared_memory(self, nodes: int, width: int) -> _temporal.NodeMemory:
        """The group's first member makes it, and the others join."""
        shape = (nodes, width, self.parts, self.group_size, self.member)
        memory = _temporal.NodeMemory(*shape, "") if self.member == 0 else None
        paths = self.gather(memory and memory.path())
        memory = memory or _temporal.NodeMemory(*shape, str(paths[self.rank - self.member]))
        self.gather(None)  # A member that has not joined yet would be taken for dead.
        return memory


def form_team(parallelism: tuple[int, int, int] | None, memory_bytes: int) -> Team:
    """Of all processes of the default group. Without `parallelism`, as many groups as fit."""
    is_alone = not (dist.is_available() and dist.is_initialized())
    everyone = Team() if is_alone else Team(groups=dist.get_world_size(), rank=dist.get_rank())
    # Processes can share memory only if they see each other's /proc.
    machine = (socket.gethostname(), os.stat("/proc/self/ns/pid").st_ino)
    machines, rooms = zip(*everyone.gather((machine, free_bytes(torch.device("cpu")))), strict=True)
    if parallelism is None:
        parts = smallest_group(list(machines), list(rooms), memory_bytes)
        parallelism = (parts, 1, everyone.size // parts)
    if len(parallelism) != 3:
        raise ValueError(f"parallelism must be three numbers, i, j and k, and is {parallelism}")
    require_whole(1, **dict(zip("ijk", parallelism, strict=True)))
    team = Team(*parallelism, rank=everyone.rank)
    spelled = "×".join(map(str, parallelism))
    if team.size != everyone.size:
        raise ValueError(
            f"{spelled} needs {team.size} processes, and there are {everyone.size}: "
            f"start it with torchrun --nproc-per-node={team.size}"
        )
    if not _stay_on_one_machine(list(machines), team.group_size):
        raise ValueError(f"{spelled} would share a node memory between machines: make i×j smaller")
    return team


def smallest_group(machines: list[Any], rooms: list[int | None], memory_bytes: int) -> int:
    """A group has a memory to train with and one to evaluate with, and may take half of the RAM."""
    counts = Counter(machines)
    sizes = [n for n in range(1, len(machines) + 1) if _stay_on_one_machine(machines, n)]
    for size in sizes:
        needs = (2 * memory_bytes * counts[machine] // size for machine in machines)
        if all(room is None or need <= room / 2 for need, room in zip(needs, rooms, strict=True)):
            return size
    return sizes[-1]


def _stay_on_one_machine(machines: list[Any], group_size: int) -> bool:
    return len(machines) % group_size == 0 and all(
        machine == machines[rank - rank % group_size] for rank, machine in enumerate(machines)
    )
