"""The ways to make a set-up smaller, and how each is asked for."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from slimstep.cli.common.command import flag_of
from slimstep.cli.common.models import checkpointing_method
from slimstep.cli.common.optimizers import OPTIMIZERS
from slimstep.cli.plan.prediction import Predictor, Setup

# The mildest first: it costs nothing, the next costs time, and the others change the result.
SAVINGS = ("step_in_backward", "checkpoint_activations", "no_hold_gradients", "int8_weights")


def mildest_fit(
    predictor: Predictor, setup: Setup, batch: int, memory: int, without: Collection[str] = ()
) -> Setup | None:
    """`setup` with the least drastic savings that make it fit, if any do."""
    fitting = (it for it in variants(setup, without) if predictor.predict(it).peak(batch) <= memory)
    return next(fitting, None)


def variants(setup: Setup, without: Collection[str] = ()) -> list[Setup]:
    """`setup` with each set of savings, the mildest first."""
    candidates = [setup]
    for name in SAVINGS:
        if name not in without and not getattr(setup, name):
            added: dict[str, Any] = {name: True}
            candidates += [replace(it, **added) for it in candidates]
    return [
        it
        for it in candidates
        if it.no_hold_gradients == setup.no_hold_gradients
        or (it.step_in_backward and it.accumulate > 1)
    ]


def severity(setup: Setup) -> list[bool]:
    """A sort key that puts the least drastic first."""
    return [getattr(setup, name) for name in reversed(SAVINGS)]


def flags(setup: Setup) -> list[str]:
    return [flag_of(name) for name in SAVINGS if getattr(setup, name)]


def code(setup: Setup, is_fine_tuning: bool) -> list[str]:
    """The lines of Python that give a user's own `model` this set-up."""
    lines = []
    if setup.int8_weights:
        lines.append("slimstep.quantize_weights(model)")
    if setup.checkpoint_activations:
        lines.append(f'model.{checkpointing_method()}({{"use_reentrant": False}})')
    lines.append(f"opt = {OPTIMIZERS[setup.optimizer].code(setup.rank, is_fine_tuning)}")
    if setup.step_in_backward:
        given = [str(setup.accumulate)] * (setup.accumulate > 1)
        given += ["hold_gradients=False"] * setup.no_hold_gradients
        lines.append(f"opt.step_in_backward({', '.join(given)})")
    return lines
