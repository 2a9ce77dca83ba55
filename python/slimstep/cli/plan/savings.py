"""The ways to make a set-up smaller, and how each is asked for."""

from collections.abc import Collection
from dataclasses import replace
from itertools import product

from slimstep.cli.common.models import checkpointing_method
from slimstep.cli.common.optimizers import OPTIMIZERS
from slimstep.cli.plan.prediction import Predictor, Setup

# The mildest first: it costs nothing, the next costs time, and the last changes the result.
SAVINGS = ("step_in_backward", "checkpoint_activations", "int8_weights")


def mildest_fit(
    predictor: Predictor, setup: Setup, batch: int, memory: int, without: Collection[str] = ()
) -> Setup | None:
    """`setup` with the least drastic savings that make it fit, if any do."""
    for int8, checkpoint, in_backward in product((False, True), repeat=3):
        added = [n for n, on in zip(SAVINGS, (in_backward, checkpoint, int8), strict=True) if on]
        if any(name in without or getattr(setup, name) for name in added):
            continue
        candidate = replace(
            setup,
            step_in_backward=setup.step_in_backward or in_backward,
            checkpoint_activations=setup.checkpoint_activations or checkpoint,
            int8_weights=setup.int8_weights or int8,
        )
        if predictor.predict(candidate).peak(batch) <= memory:
            return candidate
    return None


def severity(setup: Setup) -> list[bool]:
    """A sort key that puts the least drastic first."""
    return [getattr(setup, name) for name in reversed(SAVINGS)]


def flags(setup: Setup) -> list[str]:
    return ["--" + name.replace("_", "-") for name in SAVINGS if getattr(setup, name)]


def code(setup: Setup, is_fine_tuning: bool) -> list[str]:
    """The lines of Python that give a user's own `model` this set-up."""
    lines = []
    if setup.int8_weights:
        lines.append("slimstep.quantize_weights(model)")
    if setup.checkpoint_activations:
        lines.append(f'model.{checkpointing_method()}({{"use_reentrant": False}})')
    lines.append(f"opt = {OPTIMIZERS[setup.optimizer].code(setup.rank, is_fine_tuning)}")
    if setup.step_in_backward:
        lines.append(f"opt.step_in_backward({setup.accumulate if setup.accumulate > 1 else ''})")
    return lines
