"""Refuses a size that cannot fit, before anything of that size is allocated."""

import torch

from slimstep._free_memory import free_bytes


def require_room(least_bytes: int, what: str, device: torch.device | str = "cpu") -> None:
    room = free_bytes(torch.device(device))
    if room is not None and least_bytes > room:
        raise ValueError(
            f"{what} would need at least {least_bytes // 10**6:,} MB, "
            f"and {room // 10**6:,} MB are free on {device}"
        )
