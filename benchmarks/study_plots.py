"""Draws the study's loss against tokens, and against the size of the state."""

import math
import statistics
from pathlib import Path

import torch

from runs import Result

# A title, a marker and a line. An 8-bit curve lies on its float one, so it is dotted.
LOOKS = {
    "adamw": ("AdamW", "o", "-"),
    "adamw-0.99": ("AdamW, β2 = 0.99", "8", "--"),
    "adamw-8bit": ("8-bit AdamW", "o", ":"),
    "scs-adamw": ("SCSAdamW", "p", "--"),
    "slim": ("Slim", "*", "-"),
    "apollo-mini": ("APOLLO-Mini", "v", "-"),
    "apollo-sketch": ("APOLLO, sketch", "D", "--"),
    "galore": ("GaLore", "^", "--"),
    "torch-muon": ("torch's Muon", "s", "-."),
    "torch-adafactor": ("torch's Adafactor", "x", "-."),
}


def draw(results: dict[str, list[Result]], path: Path) -> None:
    """`results` has each optimizer's, by seed."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    figure = Figure(figsize=(12, 4.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    ends, keys = [], []
    for name, by_seed in results.items():
        losses = [result.validation_loss for result in by_seed]
        if not math.isfinite(mean := statistics.fmean(losses)):
            continue
        title, marker, dashes = LOOKS[name]
        _, tokens, curve = torch.tensor([result.curve for result in by_seed]).mean(0).T.tolist()
        (line,) = left.plot(tokens, curve, dashes, linewidth=2.2 if dashes == ":" else 1.4)
        look = {"color": line.get_color(), "marker": marker, "markersize": 9, "fillstyle": "none"}
        keys.append(Line2D([], [], linestyle=dashes, label=title, **look))
        ends.append(curve[-1])
        spread = [[mean - min(losses)], [max(losses) - mean]] if len(losses) > 1 else None
        right.errorbar(by_seed[0].state_bytes / 1e6, mean, spread, capsize=3, **look)
    # The first steps' losses would flatten the rest.
    limits = (min(ends) - 0.05, max(max(ends) + 0.1, min(ends) + 0.9)) if ends else None
    left.set(xlabel="tokens", ylabel="training loss, nats per token", ylim=limits)
    right.set(xlabel="optimizer state, MB", xscale="log")
    right.set(ylabel="validation loss; a bar is the range over seeds")
    for axes in (left, right):
        axes.grid(alpha=0.3)
    figure.legend(handles=keys, loc="outside right upper")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
