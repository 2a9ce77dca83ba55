"""The one kind of failure that the commands report without a traceback."""

import contextlib
import importlib.util
from collections.abc import Iterator


class CommandError(Exception):
    """Something the user can put right. The message is one line that names the cause."""


def first_line(error: BaseException) -> str:
    """The gist of another library's exception, to quote inside a one-line message."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    # A first line that ends in a colon only announces the cause.
    return " ".join(map(str.strip, lines[:2])) if lines[0].endswith(":") else lines[0]


@contextlib.contextmanager
def failing_as(message: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turns an exception of these kinds into a CommandError: the message, and then its gist."""
    try:
        yield
    except kinds as error:
        raise CommandError(f"{message}: {first_line(error)}") from None


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def require_train_extra() -> None:
    missing = [module for module in ("transformers", "rich") if not is_installed(module)]
    if missing:
        raise CommandError(
            f"training needs {' and '.join(missing)}, from slimstep's 'train' extra: "
            f"pip install {' '.join(missing)}"
        )
