"""Finds the flags that make a run fit, by predicting each change."""

from collections.abc import Callable, Collection
from dataclasses import replace

from slimstep.cli.common.formatting import format_bytes
from slimstep.cli.common.settings import Settings
from slimstep.cli.plan import savings
from slimstep.cli.plan.prediction import Predictor, Setup

# Shorter sequences teach a language model little.
_SHORTEST = 16


def remedy(
    setup: Setup,
    settings: Settings,
    predictor_in: Callable[[str], Predictor],
    memory: int,
    without: Collection[str] = (),
) -> str:
    """It keeps the type, the batch, the optimizer and the length for as long as it can."""
    predictor, changes, given = predictor_in(settings.dtype), list[str](), savings.flags(setup)

    def fitting(found: Setup, *more: str) -> str:
        added = [flag for flag in savings.flags(found) if flag not in given]
        return f"it would fit with {' '.join([*changes, *added, *more])}"

    def attempt(batch: int) -> str | None:
        barred = [*without, *["step_in_backward"] * bool(settings.adaptive_batch)]
        found = savings.mildest_fit(predictor, setup, batch, memory, barred)
        if found is None:
            return None
        if batch == settings.batch:
            return fitting(found)
        return fitting(found, f"--batch {predictor.predict(found).largest_batch(memory)}")

    advice = attempt(settings.batch)
    if not advice and settings.dtype == "fp32":
        predictor = predictor_in("bf16")
        changes.append("--dtype bf16")
        advice = attempt(settings.batch)
    advice = advice or attempt(1)
    if not advice and (setup.optimizer != "slim" or settings.adaptive_batch):
        changes += ["--optimizer slim"] * (setup.optimizer != "slim")
        setup = replace(setup, optimizer="slim", rank=None)
        if settings.adaptive_batch:
            changes.append("no --adaptive-batch")
            setup, settings = replace(setup, accumulate=1), replace(settings, adaptive_batch=None)
        advice = attempt(settings.batch) or attempt(1)
    if advice:
        return advice

    least = min(savings.variants(setup, without), key=lambda it: predictor.predict(it).peak(1))
    prediction = predictor.predict(least)
    shorter = (settings.seq_len >> halvings for halvings in range(1, settings.seq_len.bit_length()))
    for length in shorter:
        if length >= _SHORTEST and prediction.peak(length / settings.seq_len) <= memory:
            return fitting(least, *["--batch 1"] * (settings.batch > 1), f"--seq-len {length}")
    return (
        f"even the smallest set-up takes {format_bytes(prediction.peak(0))} before any "
        "activations, so it takes a smaller --model or more devices"
    )
