"""Draws a run's loss."""

import os
from collections.abc import Sequence
from typing import Any

import torch

from slimstep.cli.common.settings import Settings

_LONGEST_NAME = 32


def figure(settings: Settings, losses: Sequence[float], validation_loss: float | None) -> Any:
    # Not pyplot, which would look for a display.
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    drawing = Figure(figsize=(8, 4.5), layout="constrained")
    axes = drawing.subplots()
    last, span = len(losses), len(losses) // 25
    steps = range(1, last + 1)
    marker = "." if last < 50 else None
    axes.plot(steps, losses, "C0", marker=marker, alpha=0.3 if span > 1 else 1, label="training")
    if span > 1:
        means = torch.tensor(losses).unfold(0, span, 1).mean(1).tolist()
        middles = [index + (span + 1) / 2 for index in range(len(means))]
        axes.plot(middles, means, "C0", label=f"training, mean of {span} steps")
    if validation_loss is not None:
        axes.plot(last, validation_loss, "C1o", label=f"validation, {validation_loss:.3f}")
    text = _short(settings.text) if settings.text else "the built-in text"
    title = f"{_short(settings.model)} on {text}\n{settings.optimizer}, lr {settings.lr:g}"
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="step", ylabel="loss, nats per token")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.grid(alpha=0.3)
    axes.legend(loc="upper right")
    return drawing


def _short(path: str) -> str:
    name = "".join(c if c.isprintable() else "?" for c in os.path.basename(path))
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"
