"""Tunes each optimizer's learning rate alike, and compares them at their best.

    python benchmarks/study.py TRAIN.txt VALID.txt --results study.jsonl --plots docs/images

Each optimizer gets the same number of rates, a factor of two apart: a first guess and half of
it, and then one at a time beside the best so far. Runs use one thread and are appended to the
results file, so the script goes on where it stopped, and two can share out the --parts. The file
does not notice a change to the code: start a new one after that.
"""

import argparse
import math
import statistics
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from runs import Result, Runs
from slimstep.cli.common.errors import CommandError, require_train_extra
from slimstep.cli.common.formatting import format_bytes, format_table
from slimstep.cli.common.models import MODELS, Llama
from slimstep.cli.common.optimizers import OPTIMIZERS, Recipe, ours
from slimstep.cli.common.plot import require_drawable
from slimstep.cli.common.settings import Settings
from slimstep.cli.train.text import load_corpus

LARGER = "llama-3m"
RECIPES = OPTIMIZERS | {"scs-adamw-pure": Recipe(ours("SCSAdamW", max_lambda=1.0), 2e-3)}
MAIN = ["adamw", "apollo", "apollo-sketch", "apollo-mini", "galore"]
OTHERS = ["adamw-8bit", "apollo-svd", "galore-8bit", "scs-adamw", "scs-adamw-pure"]
# A title, a marker and a line. An 8-bit curve lies on its float one, so it is dotted.
LOOKS = {
    "adamw": ("AdamW", "o", "-"),
    "adamw-8bit": ("8-bit AdamW", "o", ":"),
    "apollo": ("APOLLO, random", "s", "-"),
    "apollo-sketch": ("APOLLO, sketch", "D", "--"),
    "apollo-svd": ("APOLLO, SVD", "x", "--"),
    "apollo-mini": ("APOLLO-Mini", "v", "-"),
    "galore": ("GaLore", "^", "-"),
    "galore-8bit": ("8-bit GaLore", "^", ":"),
    "scs-adamw": ("SCSAdamW", "p", "-"),
    "scs-adamw-pure": ("SCSAdamW, max_lambda=1", "p", "--"),
}
BATCHES = {
    "fixed 16": {"batch": 16},
    "fixed 128": {"batch": 16, "accumulate": 8, "lr": 8e-3},
    "adaptive": {"batch": 8, "adaptive_batch": 1.0, "lr": 4e-3},
}


@dataclass
class Entry:
    name: str
    lr: float
    by_seed: list[Result]
    by_rate: dict[float, float]

    @property
    def losses(self) -> list[float]:
        return [result.validation_loss for result in self.by_seed]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text")
    parser.add_argument("valid_text")
    parser.add_argument("--results", type=Path, required=True, help="a JSON Lines file")
    parser.add_argument("--plots", type=Path, help="a folder to draw in")
    parts = ["small", "larger", "batches"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--optimizers", nargs="+", choices=MAIN + OTHERS, default=MAIN + OTHERS)
    parser.add_argument("--rates", type=int, default=4, help="how many each optimizer gets")
    parser.add_argument("--steps", type=int, default=Settings.steps)
    return parser.parse_args()


def next_rate(losses: dict[float, float], first: float) -> float:
    """Beyond the end of the grid that is nearer to the best rate, or whose loss is the lower."""
    for rate in (first, first / 2):
        if rate not in losses:
            return rate
    rates = sorted(losses)
    best = rates.index(min(rates, key=losses.__getitem__))
    below, above = (best, losses[rates[0]]), (len(rates) - 1 - best, losses[rates[-1]])
    return rates[0] / 2 if below < above else rates[-1] * 2


def tuned(runs: Runs, name: str, settings: Settings, rates: int, seeds: int) -> Entry:
    recipe = RECIPES[settings.optimizer]
    losses: dict[float, float] = {}
    for _ in range(rates):
        rate = next_rate(losses, settings.lr or recipe.lr)
        losses[rate] = runs.result(replace(settings, lr=rate), recipe).validation_loss
    best = min(losses, key=losses.__getitem__)
    by_seed = [runs.result(replace(settings, lr=best, seed=seed), recipe) for seed in range(seeds)]
    return Entry(name, best, by_seed, losses)


def table(entries: list[Entry]) -> str:
    rows = [["", "lr", "loss", "max - min", "state", "tokens", "loss by rate, seed 0"]]
    for entry in entries:
        rates, first = sorted(entry.by_rate), entry.by_seed[0]
        on_edge = " (at the edge: raise --rates)" if entry.lr in (rates[0], rates[-1]) else ""
        rows.append(
            [
                entry.name,
                f"{entry.lr:g}{on_edge}",
                f"{statistics.fmean(entry.losses):.3f}",
                f"{max(entry.losses) - min(entry.losses):.3f}" if len(entry.losses) > 1 else "",
                format_bytes(first.state_bytes),
                f"{first.curve[-1][1]:,}" if first.curve else "",
                " ".join(f"{rate:g}:{entry.by_rate[rate]:.3f}" for rate in rates),
            ]
        )
    return format_table(rows)


def draw(entries: list[Entry], part: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    has_seeds = len(entries[0].by_seed) > 1
    figure = Figure(figsize=(12, 4.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    ends, keys = [], []
    for entry in entries:
        title, marker, dashes = LOOKS.get(entry.name, (entry.name, "", "-"))
        curves = torch.tensor([result.curve for result in entry.by_seed])
        steps, tokens, losses = curves.mean(0).T.tolist()
        (line,) = left.plot(tokens, losses, dashes, linewidth=2.2 if dashes == ":" else 1.4)
        look = {"color": line.get_color(), "marker": marker, "markersize": 9, "fillstyle": "none"}
        keys.append(Line2D([], [], linestyle=dashes, label=title, **look))
        ends.append(losses[-1])
        if part == "batches":
            right.plot(steps, losses)
            continue
        mean = statistics.fmean(entry.losses)
        spread = [[mean - min(entry.losses)], [max(entry.losses) - mean]]
        size = entry.by_seed[0].state_bytes / 1e6
        right.errorbar(size, mean, spread if has_seeds else None, capsize=3, **look)
    # The first steps' losses would flatten the rest.
    limits = (min(ends) - 0.05, max(max(ends) + 0.1, min(ends) + 0.9))
    left.set(xlabel="tokens", ylabel="training loss, nats per byte", ylim=limits)
    if part == "batches":
        left.set(xscale="log")
        right.set(xlabel="steps", ylim=limits)
    else:
        of_what = "and its range over seeds" if has_seeds else "of one seed"
        right.set(xlabel="optimizer state, MB", ylabel=f"validation loss, {of_what}")
    for axes in (left, right):
        axes.grid(alpha=0.3)
    figure.legend(handles=keys, loc="outside right upper")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def cases_of(part: str, args: argparse.Namespace) -> dict[str, Settings]:
    common = Settings("adamw", steps=args.steps)
    if part == "batches":
        return {name: replace(common, **changes) for name, changes in BATCHES.items()}
    if part == "small":
        return {name: replace(common, optimizer=name) for name in args.optimizers}
    # Twice the width wants about half the rate.
    return {
        name: replace(common, optimizer=name, model=LARGER, lr=RECIPES[name].lr / 2)
        for name in args.optimizers
        if name in MAIN
    }


def main() -> None:
    args = parse_arguments()
    require_train_extra()
    if args.plots:
        require_drawable(args.plots / "study-small.png")
    torch.set_num_threads(1)
    MODELS[LARGER] = Llama(256, 688, heads=4, layers=4, vocabulary=256)
    runs = Runs(args.results, load_corpus(args.text, args.valid_text, Settings.seq_len))
    for part in args.parts:
        seeds = 3 if part == "small" else 1
        cases = cases_of(part, args).items()
        entries = [tuned(runs, name, settings, args.rates, seeds) for name, settings in cases]
        print(f"{part}\n{table(entries)}\n")
        finished = [entry for entry in entries if math.isfinite(sum(entry.losses))]
        if args.plots and finished:
            draw(finished, part, args.plots / f"study-{part}.png")


if __name__ == "__main__":
    try:
        main()
    except (CommandError, OSError) as error:
        sys.exit(f"study.py: {error}")
