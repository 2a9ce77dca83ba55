"""Plain-text output, for the commands that must work without rich."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any, TextIO


class Expendable:
    """A stream for progress, whose loss must not end a run: a closed terminal, or a broken pipe."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def note(message: str) -> None:
    """Progress and advice go to stderr, which keeps stdout for the result."""
    print(message, file=sys.stderr, flush=True)


def format_bytes(count: int) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.2f} {unit}"
    return f"{count} B"


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Names on the left, figures aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    )
