"""Compares optimizers by the small LLaMA's validation loss, over several seeds.

    python benchmarks/quality.py TRAIN.txt VALID.txt --results quality.jsonl \\
        --optimizers apollo-mini apollo-torch-mini

Each run uses one thread and the loop of `slimstep train`. Its result is appended to the results
file, and runs that are already there are not repeated: use a new file after changing an optimizer.
"""

import argparse
import statistics
import sys
from dataclasses import replace
from pathlib import Path

import torch

from runs import Runs
from slimstep.cli.bench.peers import PEERS
from slimstep.cli.common.errors import CommandError, require_train_extra
from slimstep.cli.common.formatting import format_table
from slimstep.cli.common.optimizers import OPTIMIZERS, Recipe, ours, quarter_rank
from slimstep.cli.common.settings import Settings
from slimstep.cli.train.text import load_corpus

# The small LLaMA's matrices are too small for svd_method="auto" to choose this.
RANDOMIZED = Recipe(ours("GaLoreAdamW", svd_method="randomized"), 1e-2, quarter_rank, "galore")


RECIPES = OPTIMIZERS | PEERS | {"galore-randomized": RANDOMIZED}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", help="the training text")
    parser.add_argument("valid_text", help="the validation text")
    parser.add_argument("--results", type=Path, required=True, help="a JSON Lines file")
    parser.add_argument(
        "--optimizers",
        nargs="+",
        choices=RECIPES,
        required=True,
        metavar="NAME",
        help=", ".join(RECIPES),
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=Settings.steps)
    parser.add_argument("--int8-weights", action="store_true")
    return parser.parse_args()


def summary(losses: dict[str, list[float]]) -> str:
    means = {name: statistics.fmean(values) for name, values in losses.items()}
    rows = [["optimizer", "mean", "max - min", "above its peer", "by seed"]]
    for name, values in losses.items():
        peer = RECIPES[name].peer
        rows.append(
            [
                name,
                f"{means[name]:.3f}",
                f"{max(values) - min(values):.3f}",
                f"{means[name] - means[peer]:+.3f}" if peer in means else "",
                " ".join(f"{value:.3f}" for value in values),
            ]
        )
    return format_table(rows)


def main() -> None:
    args = parse_arguments()
    require_train_extra()
    torch.set_num_threads(1)
    runs = Runs(args.results, load_corpus(args.text, args.valid_text, Settings.seq_len))
    common = Settings(steps=args.steps, int8_weights=args.int8_weights)
    losses = {
        name: [
            runs.result(replace(common, optimizer=name, seed=seed), RECIPES[name]).validation_loss
            for seed in args.seeds
        ]
        for name in args.optimizers
    }
    print(summary(losses))


if __name__ == "__main__":
    try:
        main()
    except (CommandError, OSError) as error:
        sys.exit(f"quality.py: {error}")
