"""An event file's table as a graph."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
import torch

from slimstep.temporal._events import Events
from slimstep.temporal._reading.columns import (
    Column,
    find_roles,
    is_feature,
    is_header,
    named,
    place_of,
)
from slimstep.temporal._reading.table import read_text
from slimstep.temporal._reading.values import MARK, Cells, as_id, is_value


def read(
    path: Path,
    asked: dict[str, Column | None],
    features: Sequence[Column] | None,
    bipartite: bool | None,
    date_order: str | None,
) -> Events:
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            if file.peek(4).startswith(b"PAR1"):
                table = pyarrow.parquet.read_table(file)
                table = table.add_column(0, "", pa.arange(1, 1 + len(table)))
            else:
                names = [*asked.values(), *(features or ())]
                with io.TextIOWrapper(file, json.detect_encoding(file.peek(4))) as text:
                    table = read_text(text, lambda cells: is_header(cells, names))
        return _events(table, asked, features, bipartite, date_order)
    except UnicodeDecodeError:
        raise ValueError(f"{path}: it is not UTF-8 or UTF-16 text: save it as UTF-8") from None
    except (
        ValueError,
        pa.ArrowException,
        csv.Error,
        EOFError,
        gzip.BadGzipFile,
        zlib.error,
    ) as error:
        raise ValueError(f"{path}: {error}") from None


def _events(
    table: pa.Table,
    asked: dict[str, Column | None],
    features: Sequence[Column] | None,
    bipartite: bool | None,
    date_order: str | None,
) -> Events:
    if len(table) == 0:
        raise ValueError("it has no events")
    (lines, *columns), header = table.columns, table.column_names[1:]
    first = [["" if it is None else str(it).strip() for it in c[:200].to_pylist()] for c in columns]
    given = {role: place_of(it, header) for role, it in asked.items() if it is not None}
    roles = find_roles(header, first, given)
    source, destination, time = (roles[it] for it in ("source", "destination", "time"))
    if any(header) and not (named(header) or given or is_value(first[source][0])):
        raise ValueError(
            f"line {lines[0].as_py() - 1}: {header} has no time: if it is a header, "
            "give --source, --destination and --time"
        )
    last_named = max((i for i, name in enumerate(header) if name), default=-1)
    names = [name if i <= last_named else None for i, name in enumerate(header)]
    free = [i for i in range(len(header)) if i not in roles.values()]
    chosen = [place_of(it, header) for it in features or ()]
    chosen += [i for i in free if features is None and is_feature(names[i], first[i])]
    if bipartite is None:
        has_items = re.match(
            r"(?i)user.*/(item|movie|product)", f"{names[source]}/{names[destination]}"
        )
        bipartite = (
            bool(has_items) or (table.schema.metadata or {}).get(b"top", b"")[:5] == b"% bip"
        )

    ids, ends = _nodes(
        [Cells(columns[it], lines, "an id") for it in (source, destination)], bipartite
    )
    if "clock" in roles:
        parts = (columns[it].cast("string") for it in (time, roles["clock"]))
        columns[time] = pc.binary_join_element_wise(*parts, " ")
    times = Cells(columns[time], lines, "the time").seconds(header[time].casefold(), date_order)
    values = torch.empty(len(table), len(chosen))
    for place, i in enumerate(chosen):
        values[:, place] = Cells(columns[i], lines, f"column {i + 1}").numbers()
    # Within a time, the events' order does not depend on that of the rows.
    keys = times, *ends, values @ torch.arange(2, len(chosen) + 2).log()
    by_key = pa.record_batch([it.numpy() for it in keys], names=list("abcd"))
    order = pc.sort_indices(by_key, [(it, "ascending") for it in "abcd"]).cast("int64").to_numpy()
    events = Events(
        *(torch.from_numpy(it.numpy()[order]) for it in (*ends, times, values)),
        names=sum(ids, []),
        first_destination=len(ids[0]) if bipartite else None,
    )
    shown = [repr(name) if name else f"column {i + 1}" for i, name in enumerate(header)]
    listed = ", ".join([shown[i] for i in chosen[:5]] + ["..."] * (len(chosen) > 5))
    events._read_as = (
        f"from {shown[source]} to {shown[destination]} in "
        f"{'separate id spaces' if bipartite else 'one id space'}, at {shown[time]}; "
        f"features: {listed or 'none'}"
    )
    return events


def _nodes(ends: list[Cells], bipartite: bool) -> tuple[list[list[str]], list[torch.Tensor]]:
    """The sorted names in each id space, and the nodes of both ends."""
    (sources, of_sources), (destinations, of_destinations) = (it.distinct(as_id) for it in ends)
    known = set(sources) if bipartite else {*sources, *destinations}
    marked = {name: re.sub(MARK, "", name, count=1) for name in sources if re.match(MARK, name)}
    are_numbers = bool(marked) and all(is_value(marked.get(it, it)) for it in sources)
    for name in marked.keys() - {*destinations} if 2 * len(marked) < len(sources) else ():
        if are_numbers or marked[name] in known:
            doubt = "{!r} may be an id or a row that was commented out: rename it, or delete it"
            ends[0].require(pc.not_equal(ends[0].values, name), doubt)
    spaces = [known, set(destinations)] if bipartite else [known]
    ids = [sorted(it, key=lambda name: (len(name), name)) for it in spaces]
    places = [{name: i + s * len(known) for i, name in enumerate(it)} for s, it in enumerate(ids)]
    return ids, [
        torch.tensor([places[0][it] for it in sources])[of_sources],
        torch.tensor([places[-1][it] for it in destinations])[of_destinations],
    ]
