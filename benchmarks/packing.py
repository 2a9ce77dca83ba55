"""Times Radius's kernels beside a `copy_` of the gradient, on the "1B layer" shapes."""

import statistics
import time

import torch

from slimstep import _C
from slimstep.cli.common.formatting import format_table

SHAPES = [(2048, 2048)] * 4 + [(5461, 2048)] * 2 + [(2048, 5461)]
DENSITY = 0.4
REPEATS = 15


def measure(dtype: torch.dtype) -> list[str]:
    sizes = [rows * cols for rows, cols in SHAPES]
    bucket = torch.randn(sum(sizes)).to(dtype)
    copy = torch.zeros_like(bucket)
    gradients = list(bucket.split(sizes))
    masks = [_C.SparseMask(size, round(DENSITY * size), bucket.device) for size in sizes]
    masked = _C.MaskedGradients(gradients, masks)
    updates = [
        _C.AdamWUpdate(
            g,
            {"exp_avg": torch.randn(len(g)), "exp_avg_sq": torch.rand(len(g)), "step": 9},
            0.9,
            0.999,
            1e-8,
            0.1,
        )
        for g in gradients
    ]
    packed = masked.packed_buffer()
    actions = {
        "select": lambda: [mask.select(it) for mask, it in zip(masks, updates, strict=True)],
        "copy": lambda: copy.copy_(bucket),
        "pack": lambda: masked.pack(packed, 1.0),
        "unpack": lambda: masked.unpack(packed),
    }
    seconds: dict[str, list[float]] = {name: [] for name in actions}
    for _ in range(REPEATS):
        for name, action in actions.items():
            started = time.perf_counter()
            action()
            seconds[name].append(time.perf_counter() - started)
    select, one_copy, pack, unpack = map(statistics.median, seconds.values())
    ratios = [time / one_copy for time in (pack, unpack, pack + unpack, select)]
    return [str(dtype), f"{1e3 * one_copy:.1f}", *(f"{ratio:.2f}" for ratio in ratios)]


if __name__ == "__main__":
    header = ["gradient", "copy_, ms", "pack", "unpack", "both", "select"]
    print(format_table([header, measure(torch.float32), measure(torch.bfloat16)]))
