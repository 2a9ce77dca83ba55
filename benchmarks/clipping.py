"""Times a step with max_grad_norm against clip_grad_norm_ followed by a step.

python benchmarks/clipping.py --threads 2
"""

import argparse
from dataclasses import replace
from functools import partial

import torch

from slimstep.cli.bench import timing
from slimstep.cli.bench.main import SHAPES
from slimstep.cli.common.formatting import format_table, note
from slimstep.cli.common.machine import DTYPES, available_device
from slimstep.cli.common.optimizers import OPTIMIZERS

LIMIT = 1.0


def inside(build, *arguments):
    optimizer = build(*arguments)
    optimizer.max_grad_norm = LIMIT
    return optimizer


def before(build, *arguments):
    def clip(optimizer, *_):
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], LIMIT, foreach=True)

    optimizer = build(*arguments)
    optimizer.register_step_pre_hook(clip)
    return optimizer


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = partial(parser.add_argument, nargs="+")
    add("--optimizers", choices=OPTIMIZERS, default=["slim", "apollo-mini", "adamw"])
    add("--shapes", choices=SHAPES, default=["60m", "1b-layer"])
    add("--dtype", choices=DTYPES, default=["fp32", "bf16"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    rows = [["max_grad_norm / the pair", *args.optimizers]]
    for shapes, dtype in ((shapes, dtype) for shapes in args.shapes for dtype in args.dtype):
        size, device = SHAPES[shapes], available_device(args.device)
        contenders = [
            timing.Contender(
                name,
                replace(OPTIMIZERS[name], build=partial(clipping, OPTIMIZERS[name].build)),
                OPTIMIZERS[name].default_rank(size.hidden),
            )
            for name in args.optimizers
            for clipping in (inside, before)
        ]
        weights = timing.random_weights(size.matrices, DTYPES[dtype], device)
        timing.race(contenders, weights, args.repeats, note)
        times = [it.median_seconds for it in contenders]
        ratios = (ours / pair for ours, pair in zip(times[::2], times[1::2], strict=True))
        rows.append([f"{shapes}, {dtype}", *(f"{ratio:.2f}" for ratio in ratios)])
    print(format_table(rows))


if __name__ == "__main__":
    main()
