"""Empties a device's caches, so that a timing does not depend on what ran before it."""

import os
from collections.abc import Callable
from pathlib import Path

import torch

# A cache does not simply drop its oldest line, so reading its own size would leave much behind.
_MARGIN = 4
_MOST_BYTES = 1 << 30
_ASSUMED_CACHE_BYTES = 64 << 20


def evictor(device: torch.device) -> Callable[[], object]:
    """It reads and does not write, which would leave lines for the next step to write back."""
    if device.type == "cuda":
        cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    else:
        cache_bytes = _cpu_cache_bytes() or _ASSUMED_CACHE_BYTES
    floats = min(_MARGIN * cache_bytes, _MOST_BYTES) // 4
    return torch.ones(floats, dtype=torch.float32, device=device).sum


def _cpu_cache_bytes() -> int:
    """Of all the caches that this process's cores have, or 0 where the system does not say."""
    sizes = {}
    try:
        for cpu in os.sched_getaffinity(0):
            for cache in Path(f"/sys/devices/system/cpu/cpu{cpu}/cache").glob("index*"):
                which = cache.name, (cache / "shared_cpu_list").read_text()
                sizes[which] = int((cache / "size").read_text().strip().removesuffix("K")) << 10
    except (OSError, ValueError):
        return 0
    return sum(sizes.values())
