"""Reads an event file."""

import gzip
import os
import re
import unicodedata
import zlib
from array import array
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from slimstep.temporal import _values
from slimstep.temporal._columns import (
    Column,
    Columns,
    Wanted,
    find_columns,
    is_header,
    names_a_role,
)
from slimstep.temporal._events import Events
from slimstep.temporal._table import Table, read_table

_WHOLE_FLOAT = re.compile(r"(-?\d+)\.0+")


def read_events(
    path: str | os.PathLike[str],
    *,
    source: Column | None = None,
    destination: Column | None = None,
    time: Column | None = None,
    features: Sequence[Column] | None = None,
    bipartite: bool | None = None,
    date_order: str | None = None,
) -> Events:
    """Reads a text table with an event on each row. A ValueError names the file and the line.

    A column is a name in the header or a position from 1, and is found if it is not given.
    `bipartite` makes sources and destinations separate id spaces. `date_order` is "dmy" or "mdy".
    """
    if date_order not in (None, *_values.DATE_ORDERS):
        raise ValueError(f"date_order is {date_order!r}, and must be 'dmy' or 'mdy'")
    if isinstance(features, str):
        raise TypeError(f"features must be a list of columns, as in [{features!r}]")
    wanted = Wanted(source, destination, time, features, bipartite)
    opened = gzip.open if Path(path).suffix == ".gz" else open
    try:
        with opened(path, "rt", encoding="utf-8-sig", newline="") as file:
            table = read_table(file, lambda cells: is_header(cells, wanted))
            if bipartite is None and table.is_marked_bipartite:
                wanted = replace(wanted, bipartite=True)
            columns = find_columns(table.header, table.first_rows, wanted)
            has_names = not _values.is_number(table.first_rows[0][columns.source])
            is_explained = names_a_role(table.header) or (source, destination, time) != (None,) * 3
            if table.unknown and has_names and not is_explained:
                raise ValueError(
                    f"line {table.unknown[0]}: {table.unknown[1]} has no time: if it is a header, "
                    "give --source, --destination and --time"
                )
            return _events(table, columns, date_order)
    except UnicodeDecodeError:
        raise ValueError(f"{path}: it is not UTF-8 text: save it in that encoding") from None
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path}: {error}") from None


class _Numbers:
    """Columns of numbers. Cells that `float` refuses wait until all of their column is known."""

    def __init__(self, width: int, typecode: str) -> None:
        self.width = width
        self.values: array[float] = array(typecode)
        self.waiting: list[dict[int, _values.Cell]] = [{} for _ in range(width)]

    def add(self, cells: list[str], line: int) -> None:
        try:
            self.values.extend(list(map(float, cells)))
        except ValueError:
            for cell, waiting in zip(cells, self.waiting, strict=True):
                try:
                    self.values.append(float(cell))
                except ValueError:
                    waiting[len(self.values)] = (cell, line)
                    self.values.append(0)

    def settle(self, column: int, values: list[float]) -> None:
        for place, value in zip(self.waiting[column], values, strict=True):
            self.values[place] = value

    def matrix(self, lines: Sequence[int], what: str) -> Tensor:
        if not self.width:
            return torch.empty(len(lines), 0)
        dtype = torch.float64 if self.values.typecode == "d" else torch.float32
        matrix = torch.frombuffer(self.values, dtype=dtype).view(len(lines), self.width)
        for row in matrix.isfinite().all(1).logical_not().nonzero()[:1]:
            raise ValueError(f"line {lines[int(row)]}: {what} is not a finite number")
        return matrix


def _events(table: Table, columns: Columns, date_order: str | None) -> Events:
    source_ids: dict[str, int] = {}
    destination_ids = {} if columns.bipartite else source_ids
    lines, sources, destinations = array("q"), array("q"), array("q")
    times, features = _Numbers(1, "d"), _Numbers(len(columns.features), "f")
    used = [columns.source, columns.destination, columns.time, columns.clock or 0]
    needed = 1 + max(used + columns.features)
    allowed = max(len(table.first_rows[0]), len(table.header))
    for line, cells in table.rows:
        if len(cells) < needed or any(cells[allowed:]):
            raise ValueError(f"line {line}: it has {len(cells)} cells, and the others {allowed}")
        source, destination = cells[columns.source], cells[columns.destination]
        if not (source and destination) or "\n" in source or "\n" in destination:
            raise ValueError(f"line {line}: an id is empty, or has a quote that is not closed")
        lines.append(line)
        sources.append(source_ids.setdefault(source, len(source_ids)))
        destinations.append(destination_ids.setdefault(destination, len(destination_ids)))
        time = cells[columns.time]
        times.add([time if columns.clock is None else f"{time} {cells[columns.clock]}"], line)
        if columns.features:
            features.add([cells[i] for i in columns.features], line)

    for i, column in enumerate(columns.features):
        waiting = list(features.waiting[i].values())
        features.settle(i, _values.numbers(waiting, f"column {column + 1}"))
    names, source_nodes = _in_order(source_ids)
    destination_nodes, first_destination = source_nodes, None
    if columns.bipartite:
        more_names, destination_nodes = _in_order(destination_ids)
        first_destination = len(names)
        names, destination_nodes = names + more_names, destination_nodes + first_destination
    values = [
        source_nodes[torch.frombuffer(sources, dtype=torch.int64)],
        destination_nodes[torch.frombuffer(destinations, dtype=torch.int64)],
        _seconds(times, lines, columns, date_order),
        features.matrix(lines, "a feature"),
    ]
    order = _order_within_a_time(values[0] * len(names) + values[1], values[3])
    sorted_values = [column[order] for column in values]
    events = Events(*sorted_values, names=names, first_destination=first_destination)
    events._read_as = columns.describe(table.header)
    return events


def _seconds(
    times: _Numbers, lines: Sequence[int], columns: Columns, date_order: str | None
) -> Tensor:
    waiting = list(times.waiting[0].values())
    if 2 * len(waiting) <= len(lines) or not any(_values.is_date(it) for it, _ in waiting[:100]):
        times.settle(0, _values.numbers(waiting, "the time"))
        return _values.in_seconds(times.matrix(lines, "the time")[:, 0], columns.is_called_date)
    for row, line in enumerate(lines):
        if row not in times.waiting[0]:
            raise ValueError(f"line {line}: the time is a number, and the others are dates")
    return torch.tensor(_values.dates(waiting, date_order), dtype=torch.float64)


def _in_order(ids: dict[str, int]) -> tuple[list[str], Tensor]:
    """The sorted names, and each id's place among them. "7.0" is how a spreadsheet may write 7."""
    spelled = [found[1] if (found := _WHOLE_FLOAT.fullmatch(it)) else it for it in ids]
    spelled = [unicodedata.normalize("NFC", name.replace("\u00a0", " ")) for name in spelled]
    names = sorted(set(spelled), key=lambda name: (len(name), name))
    places = {name: place for place, name in enumerate(names)}
    return names, torch.tensor([places[name] for name in spelled])


def _order_within_a_time(pairs: Tensor, features: Tensor) -> Tensor:
    """One that does not depend on the order of the rows."""
    mixed = features @ torch.arange(2, features.shape[1] + 2).log()
    order = mixed.argsort(stable=True)
    return order[pairs[order].argsort(stable=True)]
