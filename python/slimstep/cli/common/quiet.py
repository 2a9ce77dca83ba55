"""Keeps transformers' own reports from burying ours."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """A terminal keeps the progress bars, since a download can take minutes."""
    import transformers

    logging: Any = transformers.logging
    with contextlib.ExitStack() as restore:
        restore.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled() and not sys.stderr.isatty():
            restore.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield
