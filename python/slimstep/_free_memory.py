"""How much more memory this process can have on a device."""

from collections.abc import Iterator
from pathlib import Path

import torch

# For each version of cgroups, by the controller's name in /proc/self/cgroup: the files with the
# limit and the use, and the prefix of the statistics that include the groups below.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def free_bytes(device: torch.device, root: Path = Path("/")) -> int | None:
    """None where the system does not say. Swap does not count: a step touches every page."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    try:
        available = _numbers(root / "proc/meminfo")["MemAvailable:"] * 1024
    except (OSError, KeyError):
        return None
    return max(0, min([available, *_room_in_cgroups(root)]))


def _room_in_cgroups(root: Path) -> Iterator[int]:
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controller, path in (line.split(":", 2) for line in memberships):
        if controller not in _CGROUP_FILES:
            continue
        limit, use, prefix = _CGROUP_FILES[controller]
        own = Path(path.lstrip("/"))
        # Any ancestor may set the limit, and a container sees its own group as the top one.
        for group in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / controller / group
            try:
                room = int((folder / limit).read_text()) - int((folder / use).read_text())
                stats = _numbers(folder / "memory.stat")
            except (OSError, ValueError):  # No such group here, or the limit is "max".
                continue
            # Cached files count as used, but give way.
            yield room + sum(stats.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))


def _numbers(file: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, file.read_text().splitlines())}
