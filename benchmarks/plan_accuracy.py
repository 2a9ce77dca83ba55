"""Compares the peak that `slimstep plan` predicts with the one that `slimstep train` measures.

    python benchmarks/plan_accuracy.py --batch 1 --seq-len 256

Each run is a process of its own, and takes two steps. Its peak is counted above the interpreter's
own, which is that of a run of the smallest model on eight tokens. Flags that are not listed here,
such as --dtype or --step-in-backward, go to both commands. Exits with 1 if an error is above 10%.
"""

import argparse
import json
import subprocess
import sys
from typing import Any

from slimstep.cli.common.formatting import format_bytes, format_table, note

TARGET = 0.1


def slimstep(*arguments: str) -> Any:
    command = [sys.executable, "-m", "slimstep", *arguments, "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"slimstep {' '.join(arguments)} failed:\n{done.stderr}")
    return json.loads(done.stdout)


def measured_peak(*flags: str) -> int:
    return int(slimstep("train", "--steps", "2", *flags)["peak_bytes"])


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--models", nargs="+", default=["llama-60m", "llama-130m", "llama-350m"])
    parser.add_argument("--optimizers", nargs="+", default=["adamw", "galore-8bit", "apollo-mini"])
    args, flags = parser.parse_known_args()

    interpreter = measured_peak("--model", "small", "--batch", "1", "--seq-len", "8")
    note(f"The interpreter's own peak is {format_bytes(interpreter)}")
    rows, worst = [["model", "optimizer", "predicted", "measured", "error"]], 0.0
    for model in args.models:
        plan = slimstep("plan", "--model", model, *flags, "--optimizer", *args.optimizers)
        for prediction in plan["predictions"]:
            optimizer, predicted = prediction["optimizer"], prediction["peak_bytes"]
            peak = measured_peak("--model", model, "--optimizer", optimizer, *flags) - interpreter
            error = predicted / peak - 1
            worst = max(worst, abs(error))
            rows.append([model, optimizer, *map(format_bytes, (predicted, peak)), f"{error:+.1%}"])
            note("  ".join(rows[-1]))
    print(format_table(rows))
    return int(worst > TARGET)


if __name__ == "__main__":
    sys.exit(main())
