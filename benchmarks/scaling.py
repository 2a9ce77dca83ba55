"""Weak and strong scaling of `slimstep train` from one process to two, at one thread each.

    python benchmarks/scaling.py --steps 100

Strong scaling keeps the step's batch, and weak scaling doubles it. Efficiency is the tokens a
second of two processes over twice those of one. The ranks talk through gloo on loopback, and need
two idle cores. Flags that are not listed here, such as --model or --optimizer, go to every run.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys

from slimstep.cli.common.command import whole_number
from slimstep.cli.common.formatting import format_table, note

LAYOUTS = ("dp", "fsdp", "tp", "pp")


def tokens_per_second(layout: str | None, flags: list[str]) -> float:
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr", "127.0.0.1", "--nproc-per-node", "2" if layout else "1"]
    command += ["-m", "slimstep", "train", "--json", *flags]
    command += [f"--{layout}", "2"] if layout else []
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return float(json.loads(done.stdout)["tokens_per_second"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    count = whole_number(1)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument("--steps", type=count, default=100)
    parser.add_argument("--batch", type=count, default=16, help="that of one process")
    parser.add_argument("--rounds", type=count, default=3, help="the table has their medians")
    args, flags = parser.parse_known_args()

    cases: list[tuple[str | None, str, int]] = [(None, "", args.batch)]
    for layout in args.layouts:
        cases += [(layout, "strong", args.batch), (layout, "weak", 2 * args.batch)]
    rates: list[list[float]] = [[] for _ in cases]
    # The cases take turns, and each is compared within its round, since a machine's speed drifts.
    for _ in range(args.rounds):
        for (layout, _, batch), found in zip(cases, rates, strict=True):
            sizes = ["--steps", str(args.steps), "--batch", str(batch)]
            found.append(tokens_per_second(layout, [*sizes, *flags]))
            note(f"{layout or 'one process'}, batch {batch}: {found[-1]:,.0f} tokens/s")

    rows = [["layout", "scaling", "batch", "tokens/s", "efficiency"]]
    for (layout, scaling, batch), found in zip(cases, rates, strict=True):
        speed_up = statistics.median(two / one for two, one in zip(found, rates[0], strict=True))
        name, efficiency = (f"--{layout} 2", f"{speed_up / 2:.0%}") if layout else ("one", "")
        rows.append([name, scaling, str(batch), f"{statistics.median(found):,.0f}", efficiency])
    print(format_table(rows))


if __name__ == "__main__":
    main()
