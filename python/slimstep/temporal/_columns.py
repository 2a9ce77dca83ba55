"""Which column of an event file is which."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from slimstep.temporal._values import CLOCK, is_date, is_number

#: A name in the header, or a position from 1.
Column = str | int

# In order of preference. A name may also end in "id" or "name".
_NAMES = {
    "source": "source src from sender fromnode sourcenode origin user u head payer",
    "destination": "destination dst dest target to receiver recipient tonode targetnode item i v "
    "tail payee",
    "time": "timestamp datetime unixtime unixts date time ts t eventtime createdat sentat when",
}
# Row numbers and labels would give the answer away, or mean nothing.
_NOT_FEATURES = {"", "id", "idx", "index", "row", "eventid", "unnamed0", "label", "statelabel"}


@dataclass(frozen=True)
class Wanted:
    source: Column | None = None
    destination: Column | None = None
    time: Column | None = None
    features: Sequence[Column] | None = None
    bipartite: bool | None = None


@dataclass(frozen=True)
class Columns:
    source: int
    destination: int
    time: int
    clock: int | None  # The time of day, where it has a column beside the date's.
    features: list[int]
    bipartite: bool
    is_called_date: bool  # The time column.


def _plain(name: str) -> str:
    return re.sub(r"\(.*\)|[\W_]", "", name.casefold())


def _named(header: Sequence[str], role: str) -> int | None:
    names = [_plain(name) for name in header]
    spellings = (name + ending for name in _NAMES[role].split() for ending in ("", "id", "name"))
    return next((names.index(name) for name in spellings if name in names), None)


def is_header(cells: Sequence[str], wanted: Wanted) -> bool:
    """Whether the cells name two roles, or a column that the user asked for by name."""
    asked = [wanted.source, wanted.destination, wanted.time, *(wanted.features or ())]
    names = {_plain(name) for name in asked if isinstance(name, str)}
    known = sum(_named(cells, role) is not None for role in _NAMES)
    return len(cells) >= 3 and (known >= 2 or bool(names & set(map(_plain, cells))))


def find_columns(header: list[str], rows: list[list[str]], wanted: Wanted) -> Columns:
    """`rows` are the first of the file, and all of one length. `header` may be empty."""
    columns = list(zip(*rows, strict=True))

    def place(column: Column) -> int:
        if isinstance(column, int):
            if not 1 <= column <= len(columns):
                raise ValueError(f"there is no column {column}: they go from 1 to {len(columns)}")
            return column - 1
        names = [_plain(name) for name in header[: len(columns)]]
        if _plain(column) not in names:
            known = f"the header has {', '.join(map(repr, header))}" if header else "no header"
            raise ValueError(f"there is no column {column!r}: {known}")
        return names.index(_plain(column))

    given = {role: getattr(wanted, role) for role in _NAMES}
    found = {role: place(column) for role, column in given.items() if column is not None}
    for role in _NAMES.keys() - found.keys():
        if (named := _named(header[: len(columns)], role)) is not None:
            found[role] = named
    free = [i for i in range(len(columns)) if i not in found.values()]
    if "time" not in found and (time := _time_column(columns, free)) is not None:
        found["time"] = time
        free.remove(time)
    missing = [role for role in _NAMES if role not in found]
    # Under a header, the order says something only if it names neither end and has nothing else.
    if missing and ("time" in missing or (header and not len(free) == len(missing) == 2)):
        flags = " and ".join(f"--{role}" for role in missing)
        raise ValueError(f"cannot tell the columns apart in {header or rows[0]}: give {flags}")
    found |= dict(zip(missing, free, strict=False))
    if len(set(found.values())) < 3:
        raise ValueError("the source, the destination and the time must be three columns")

    free = [i for i in free if i not in found.values()]
    times = columns[found["time"]]
    clocks = [i for i in free if all(map(CLOCK.match, columns[i]))]
    lacks_clock = all(is_date(time) and not CLOCK.search(time) for time in times)
    if wanted.features is None:
        unused = {i for i, name in enumerate(header) if _plain(name) in _NOT_FEATURES}
        features = [i for i in free if i not in unused and _mostly(_is_quantity, columns[i])]
    else:
        features = [place(column) for column in wanted.features]
    ends = [_plain(header[found[role]])[:4] for role in ("source", "destination") if header]
    return Columns(
        **found,
        clock=clocks[0] if clocks and lacks_clock else None,
        features=features,
        is_called_date="date" in "".join(header[found["time"] :][:1]).casefold(),
        bipartite=ends == ["user", "item"] if wanted.bipartite is None else wanted.bipartite,
    )


def _mostly(test: Callable[[str], bool], cells: Sequence[str]) -> bool:
    """So that a bad cell is reported as one, and does not change what its column is."""
    filled = [cell for cell in cells if cell]
    return 2 * sum(map(test, filled)) > len(filled)


def _is_quantity(text: str) -> bool:
    """One with a unit counts, so that it is reported and not dropped."""
    return is_number(text) or bool(
        re.fullmatch(r"[$€£¥] ?[-\d.,]+|[-\d.,]+( \D{1,4}|[%$€£¥])", text)
    )


def _is_unix_time(text: str) -> bool:
    return is_number(text) and len(re.sub(r"\D", "", text.partition(".")[0])) >= 9


def _time_column(columns: list[tuple[str, ...]], free: list[int]) -> int | None:
    for test in (is_date, _is_unix_time):
        likely = [i for i in free if _mostly(test, columns[i])]
        # Large ids look like times, but come first.
        likely = [i for i in likely if i >= 2] or likely
        if len(likely) == 1 and (test is is_date or likely[0] != 1):
            return likely[0]
    return 2 if len(columns) == 3 and 2 in free else None
