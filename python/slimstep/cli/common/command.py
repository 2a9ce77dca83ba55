"""What every subcommand shares: the types of its flags and the form of its result."""

import argparse
import math
from collections.abc import Callable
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


def non_negative_number(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value <= _LARGEST_NUMBER:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to {_LARGEST_NUMBER:g}")
    return value


def positive_number(text: str) -> float:
    number = non_negative_number(text)
    if number == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return number


def share(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0 and at most 1")
    return value


def path(text: str) -> str:
    """Refuses "", which is usually a shell variable that was never set."""
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return text
