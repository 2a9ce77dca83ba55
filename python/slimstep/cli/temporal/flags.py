"""The flags of `slimstep temporal`, and how they combine with those of a saved run."""

import argparse
import re
from typing import Any

from slimstep.cli.common.command import (
    COUNT,
    FOLDER,
    flag_of,
    given_flags,
    path,
    positive_number,
    whole_number,
)
from slimstep.cli.common.errors import CommandError
from slimstep.cli.common.optimizers import OPTIMIZERS
from slimstep.temporal._evaluation import MOST_DRAWN, NEGATIVES
from slimstep.temporal._reader import DATE_ORDERS

OF_THE_FILE = ("source", "destination", "time", "features", "bipartite", "date_order")
OF_THE_MODEL = {"width": 100, "neighbours": 10, "pair_history": True, "static_memory": False}
_OF_THE_RUN = {"seed": 0, "batch": 600, "negatives": 3, "optimizer": "adamw", "lr": None}
_EPOCHS = 8


def _column(text: str) -> str | int:
    return int(text) if re.fullmatch(r"[0-9]+", text) else text


def _rivals(text: str) -> str | int:
    return text if text == "all" else whole_number(1, MOST_DRAWN)(text)


def _parallelism(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9][0-9]*([x×][1-9][0-9]*){2}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not three numbers, as in 1x1x2")
    return tuple(map(int, re.split("[x×]", text)))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    switch = argparse.BooleanOptionalAction
    parser.add_argument(
        "events", type=path, metavar="EVENTS", help="a table of sources, destinations and times"
    )
    add = parser.add_argument_group("training").add_argument
    add("--epochs", **COUNT, help=f"passes over the events, of all processes together ({_EPOCHS})")
    add(
        "--seed",
        type=whole_number(0),
        metavar="N",
        help="fixes the first weights, the negatives and dropout (0)",
    )
    add("--batch", **COUNT, help=f"events in each process's step ({_OF_THE_RUN['batch']})")
    add("--negatives", **COUNT, help=f"for each event in training ({_OF_THE_RUN['negatives']})")
    add(
        "--eval-negatives",
        type=_rivals,
        metavar="N",
        help=f"for each event in validation and the test, or 'all' ({NEGATIVES})",
    )
    add("--optimizer", choices=OPTIMIZERS, metavar="NAME", help=f"{', '.join(OPTIMIZERS)} (adamw)")
    add("--lr", type=positive_number, help="the learning rate (0.01 × √processes)")
    add("--device", default="cpu", help="cpu, cuda or cuda:N (cpu)")
    add("--threads", type=whole_number(1, 1024), metavar="N", help="CPU threads (torch's)")
    add(
        "--parallelism",
        type=_parallelism,
        metavar="IxJxK",
        help="under torchrun: mini-batch, epoch and memory parallelism (the largest K that fits)",
    )

    add = parser.add_argument_group("the model").add_argument
    width, neighbours = OF_THE_MODEL["width"], OF_THE_MODEL["neighbours"]
    add("--width", **COUNT, help=f"of the memory and the embedding ({width})")
    add("--neighbours", **COUNT, help=f"latest events that a node attends to ({neighbours})")
    add("--pair-history", action=switch, help="tell the model when two nodes have met (on)")
    add("--static-memory", action=switch, help="pre-train a fixed vector for each node (off)")

    add = parser.add_argument_group("saving and predicting").add_argument
    add("--out", **FOLDER, help="save here after each epoch")
    add("--resume", **FOLDER, help="go on with the run that is saved here")
    add("--next", metavar="NODE", help="with --resume: list its likeliest next destinations")
    add("--count", **COUNT, default=10, help="how many to list (10)")

    about = "A column is a name in the header, or a position from 1. They are usually found."
    add = parser.add_argument_group("the file", about).add_argument
    for role in ("source", "destination", "time"):
        add(f"--{role}", type=_column, metavar="COLUMN")
    add("--features", type=_column, nargs="*", metavar="COLUMN", help="(all others with numbers)")
    add("--bipartite", action=switch, help="sources and destinations are separate id spaces")
    add("--date-order", choices=DATE_ORDERS, help="for dates such as 01/02/2024")


def settings(args: argparse.Namespace, saved: dict[str, Any] | None) -> dict[str, Any]:
    """A resumed run keeps its own, apart from its length, its ranking and how the file is read."""
    fixed = OF_THE_MODEL | _OF_THE_RUN
    defaults = fixed | dict.fromkeys(OF_THE_FILE) | {"epochs": _EPOCHS, "eval_negatives": NEGATIVES}
    given = given_flags(args, defaults)
    for name in fixed.keys() & given.keys():
        if saved and given[name] != saved[name]:
            was = "its default" if saved[name] is None else saved[name]
            raise CommandError(f"{flag_of(name)} cannot change on --resume: it was {was}")
    return defaults | (saved or {}) | given
