"""Reads an event file."""

import os
from collections.abc import Sequence
from pathlib import Path

from slimstep.temporal._events import Events

DATE_ORDERS = ("dmy", "mdy")


def read_events(
    path: str | os.PathLike[str],
    *,
    source: str | int | None = None,
    destination: str | int | None = None,
    time: str | int | None = None,
    features: Sequence[str | int] | None = None,
    bipartite: bool | None = None,
    date_order: str | None = None,
) -> Events:
    """Reads a text or Parquet table, with an event on each row. A ValueError names the line.

    `source`, `destination` and `time` are columns, and `features` is a list of them. A column is a
    name in the header or a position from 1, and is found if it is not given.
    `bipartite` makes sources and destinations separate id spaces. `date_order` is "dmy" or "mdy".
    """
    if date_order not in (None, *DATE_ORDERS):
        raise ValueError(f"date_order is {date_order!r}, and must be 'dmy' or 'mdy'")
    if isinstance(features, str):
        raise TypeError(f"features must be a list of columns, as in [{features!r}]")
    try:
        from slimstep.temporal._reading.events import read
    except ModuleNotFoundError as error:
        raise ImportError(
            f"reading a file needs {error.name}, from slimstep's 'temporal' extra: "
            "pip install pyarrow numpy python-dateutil"
        ) from None
    asked = {"time": time, "source": source, "destination": destination}
    return read(Path(path), asked, features, bipartite, date_order)
