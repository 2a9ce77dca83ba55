"""Tunes every optimizer alike, over the matrices' rate and the rest's, and compares their best.

    python benchmarks/study.py TRAIN.txt VALID.txt LONG.txt --results study.jsonl --plots images

The small model learns the bytes of TRAIN.txt. The larger one makes one pass over 2 million tokens
of LONG.txt, which needs about 8 MB. Runs use one thread and are appended to the results file, so
the script goes on where it stopped, and several can share out the --parts or the --optimizers. The
file does not notice a change to the code: start a new one after that.
"""

import argparse
import statistics
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from runs import Result, Runs
from slimstep.cli.bench.peers import PEERS
from slimstep.cli.common.errors import CommandError, require_train_extra
from slimstep.cli.common.formatting import format_table
from slimstep.cli.common.models import MODELS, Llama
from slimstep.cli.common.optimizers import OPTIMIZERS, Recipe, ours
from slimstep.cli.common.plot import require_drawable
from slimstep.cli.common.settings import Settings
from slimstep.cli.train.text import load_corpus
from study_plots import draw
from study_setups import ByTokens, MixedPrecision, MuonWithAdamW, ShortTrial, tokenized
from tuning import Rates, search

# Slim's averages forget at this rate, which may suit short runs better than AdamW's 0.999.
RECIPES = (
    OPTIMIZERS
    | PEERS
    | {
        "adamw-0.99": Recipe(ours("AdamW", betas=(0.9, 0.99)), 2e-3),
        "torch-muon": Recipe(MuonWithAdamW, 4e-3),
    }
)
LARGER = Llama(256, 688, heads=4, layers=4, vocabulary=4096)
SETTINGS = {
    "small": Settings(),
    "larger": Settings(model="llama-5m", steps=ShortTrial.WHOLE_STEPS, batch=32),
    "batches": Settings("adamw", steps=1200),
}
# Where each search starts, on the small model and on the larger one.
FIRST_RATES = {
    "adamw": (Rates(2e-3, 3e-2), Rates(1e-3, 3e-2)),
    "adamw-0.99": (Rates(2e-3, 3e-2), Rates(1e-3, 3e-2)),
    "adamw-8bit": (Rates(2e-3, 3e-2), Rates(1e-3, 3e-2)),
    "scs-adamw": (Rates(2e-3, 3e-2), Rates(1e-3, 3e-2)),
    "slim": (Rates(4e-3, 3e-2), Rates(1e-3, 3e-2)),
    "apollo-mini": (Rates(5e-3, 3e-2), Rates(5e-3, 3e-2)),
    "apollo-sketch": (Rates(1e-2, 3e-2), Rates(1e-2, 3e-2)),
    "galore": (Rates(2e-2, 3e-2), Rates(1e-2, 3e-2)),
    "torch-muon": (Rates(8e-3, 3e-2), Rates(4e-3, 3e-2)),
    "torch-adafactor": (Rates(4e-2, 1e-1), Rates(4e-2, 1e-1)),
}
BATCHES = {
    "fixed 16": ({"batch": 16}, Rates(2e-3, 3e-2)),
    "fixed 64": ({"batch": 16, "accumulate": 4}, Rates(4e-3, 3e-2)),
    "adaptive": ({"batch": 8, "adaptive_batch": 1.0}, Rates(2e-3, 3e-2)),
}
# The others get one seed on the larger model.
CONTENDERS = ("adamw", "slim", "apollo-mini")
SEEDS = 3
# These run there at AdamW's rates, with no search of their own.
ADAMW_VARIANTS = ("adamw-0.99", "adamw-8bit", "scs-adamw")
# The larger model's search uses shorter runs.
TRIAL_STEPS = 250


@dataclass
class Entry:
    name: str
    rates: Rates
    by_seed: list[Result]
    by_rates: dict[Rates, float]

    @property
    def losses(self) -> list[float]:
        return [result.validation_loss for result in self.by_seed]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text")
    parser.add_argument("valid_text")
    parser.add_argument("long_text", type=Path)
    parser.add_argument("--results", type=Path, required=True, help="a JSON Lines file")
    parser.add_argument("--plots", type=Path, help="a folder to draw in")
    parser.add_argument("--parts", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--optimizers", nargs="+", choices=FIRST_RATES, default=list(FIRST_RATES))
    return parser.parse_args()


def tuned(
    name: str, settings: Settings, first: Rates, seeds: int, runs: Runs, trials: Runs | None
) -> Entry:
    def result(of: Runs, rates: Rates, **changes: int) -> Result:
        chosen = replace(settings, lr=rates.matrices, embedding_lr=rates.rest, **changes)
        return of.result(chosen, RECIPES[settings.optimizer])

    steps = settings.steps if trials is runs else TRIAL_STEPS
    losses = {}
    if trials:
        losses = search(lambda rates: result(trials, rates, steps=steps).validation_loss, first)
    best = min(losses, key=losses.__getitem__, default=first)
    return Entry(name, best, [result(runs, best, seed=seed) for seed in range(seeds)], losses)


def entries_of(part: str, args: argparse.Namespace) -> list[Entry]:
    settings, is_larger = SETTINGS[part], part == "larger"
    if is_larger:
        corpus = tokenized(args.long_text, LARGER.vocabulary)
    else:
        corpus = load_corpus(args.text, args.valid_text, settings.seq_len)
    runs = Runs(args.results, corpus, ByTokens if part == "batches" else MixedPrecision)
    if part == "batches":
        return [
            tuned(name, replace(settings, **changes), first, 1, runs, runs)
            for name, (changes, first) in BATCHES.items()
        ]
    trials = Runs(args.results, corpus, ShortTrial) if is_larger else runs
    return [
        tuned(
            name,
            replace(settings, optimizer=name),
            FIRST_RATES[name][is_larger],
            1 if is_larger and name not in CONTENDERS else SEEDS,
            runs,
            None if is_larger and name in ADAMW_VARIANTS else trials,
        )
        for name in args.optimizers
    ]


def table(entries: list[Entry]) -> str:
    rows = [["", "rates", "loss", "max - min", "state bytes", "steps", "trials"]]
    for entry in entries:
        first = entry.by_seed[0]
        rows.append(
            [
                entry.name,
                str(entry.rates),
                f"{statistics.fmean(entry.losses):.3f}",
                f"{max(entry.losses) - min(entry.losses):.3f}" if len(entry.losses) > 1 else "",
                f"{first.state_bytes:,}",
                f"{first.steps:,}",
                "  ".join(f"{it}: {loss:.3f}" for it, loss in sorted(entry.by_rates.items())),
            ]
        )
    return format_table(rows)


def main() -> None:
    args = parse_arguments()
    require_train_extra()
    if args.plots:
        require_drawable(args.plots / "study-small.png")
    torch.set_num_threads(1)
    MODELS[SETTINGS["larger"].model] = LARGER
    for part in args.parts:
        entries = entries_of(part, args)
        print(f"{part}\n{table(entries)}\n")
        if args.plots and part != "batches":
            draw({it.name: it.by_seed for it in entries}, args.plots / f"study-{part}.png")


if __name__ == "__main__":
    try:
        main()
    except (CommandError, OSError) as error:
        sys.exit(f"study.py: {error}")
