"""Counts the bytes that some code takes from torch's allocator, on a CPU or a GPU."""

import contextlib
import gc
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch


@dataclass
class Meter:
    """Adds up over the blocks that it watches, so other code may allocate between them.

    Resident size would not do: it depends on the holes that earlier code has left in the heap.
    """

    held_bytes: int = 0
    peak_bytes: int = 0

    @contextlib.contextmanager
    def watching(self, device: torch.device) -> Iterator[None]:
        """On a CPU this slows every operation in the block."""
        gc.freeze()  # Older garbage that was collected in the block would count as a saving.
        try:
            with _cuda_levels(device) if device.type == "cuda" else _cpu_levels() as levels:
                yield
        finally:
            gc.unfreeze()
        self.peak_bytes = max(self.peak_bytes, self.held_bytes + max(levels))
        self.held_bytes += levels[-1]


# Each yields a list that holds, once the block ends, levels above the one at its start: the
# highest among them, and the final one last.
@contextlib.contextmanager
def _cpu_levels() -> Iterator[list[int]]:
    # The CPU allocator keeps no statistics, and only reports to the profiler, which is chatty.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    profiler: Any = torch.autograd.profiler
    levels = [0]
    with profiler.profile(profile_memory=True) as profile:
        yield levels
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    levels += accumulate(event.nbytes() for event in events)


@contextlib.contextmanager
def _cuda_levels(device: torch.device) -> Iterator[list[int]]:
    # cuBLAS keeps the workspaces of its first products, which whoever comes first would pay for.
    square = torch.ones(16, 16, device=device)
    torch.addmm(square[0], square, square @ square)
    torch.cuda.reset_peak_memory_stats(device)
    start = torch.cuda.memory_allocated(device)
    levels = [0]
    yield levels
    levels.append(torch.cuda.max_memory_allocated(device) - start)
    levels.append(torch.cuda.memory_allocated(device) - start)
