"""What every subcommand shares: the types of its flags and the form of its result."""

import argparse
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

# The kernels work in fp32.
_LARGEST_NUMBER = 1e38


@dataclass(frozen=True)
class Outcome:
    # `result` is printed with --json, and `summary` without it.
    result: dict[str, Any]
    summary: str
    status: int = 0


def whole_number(least: int, most: int = 2**31 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            value = int(text)
        except ValueError:
            value = least - 1
        if not least <= value <= most:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a whole number from {least} to {most}"
            )
        return value

    return parse


def _number_or_nan(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def non_negative_number(text: str) -> float:
    value = _number_or_nan(text)
    if not 0 <= value <= _LARGEST_NUMBER:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to {_LARGEST_NUMBER:g}")
    return value


def positive_number(text: str) -> float:
    number = non_negative_number(text)
    if number == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return number


def _share(text: str) -> float:
    value = _number_or_nan(text)
    if not 0 < value <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0 and at most 1")
    return value


def path(text: str) -> str:
    """Refuses "", which is usually a shell variable that was never set."""
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return text


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def given_flags(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Those of `names` that are on the command line. They must have no argparse default."""
    return {name: value for name in names if (value := getattr(args, name)) is not None}


# Keywords of `add_argument`, for the kinds of flag that several commands have.
COUNT: dict[str, Any] = {"type": whole_number(1), "metavar": "N"}
FILE: dict[str, Any] = {"type": path, "metavar": "FILE"}
FOLDER: dict[str, Any] = {"type": path, "metavar": "FOLDER"}
DENSITY: dict[str, Any] = {"type": _share, "metavar": "DENSITY", "nargs": "?", "const": 0.4}
