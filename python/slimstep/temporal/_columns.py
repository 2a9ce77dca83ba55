"""Which column of an event file is which."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from slimstep.temporal._values import CLOCK, is_date, is_number, is_unix_time

#: A name in the header, or a position from 1.
Column = str | int

# In order of preference. A name may also end in "id" or "name".
_ENDS = (
    "source/destination source/target src/dst from/to sender/receiver sender/recipient payer/payee "
    "caller/callee fromnode/tonode sourcenode/targetnode origin/dest head/tail user/item "
    "user/movie user/product u/i u/v"
)
_PAIRS = [pair.split("/") for pair in _ENDS.split()]
_NAMES = {
    "source": [source for source, _ in _PAIRS],
    "destination": [destination for _, destination in _PAIRS],
    "time": re.split(
        " ", "timestamp datetime unixtime unixts date time ts t createdat sentat when"
    ),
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

    def describe(self, header: Sequence[str]) -> str:
        def name(i: int) -> str:
            return repr(header[i]) if i < len(header) and header[i] else f"column {i + 1}"

        spaces = "separate id spaces" if self.bipartite else "one id space"
        features = [*map(name, self.features[:5]), *(["..."] if self.features[5:] else [])]
        return (
            f"from {name(self.source)} to {name(self.destination)} in {spaces}, "
            f"at {name(self.time)}; features: {', '.join(features) or 'none'}"
        )


def _plain(name: str) -> str:
    return re.sub(r"\(.*\)|[\W_]", "", name.casefold())


def _place(header: Sequence[str], known: Sequence[str]) -> int | None:
    names = [_plain(name) for name in header]
    spellings = (name + ending for name in known for ending in ("", "id", "name"))
    return next((names.index(name) for name in spellings if name in names), None)


def _named(header: Sequence[str]) -> dict[str, int]:
    places = {role: _place(header, known) for role, known in _NAMES.items()}
    # Beside "sender" and "recipient", a column "source" means something else.
    for pair in _PAIRS:
        source, destination = (_place(header, [name]) for name in pair)
        if source is not None and destination is not None:
            places |= {"source": source, "destination": destination}
            break
    return {role: place for role, place in places.items() if place is not None}


def names_a_role(cells: Sequence[str]) -> bool:
    return bool(_named(cells))


def is_header(cells: Sequence[str], wanted: Wanted) -> bool:
    """Whether the cells name two roles, or a column that the user asked for by name."""
    asked = [wanted.source, wanted.destination, wanted.time, *(wanted.features or ())]
    names = {_plain(name) for name in asked if isinstance(name, str)}
    if any(is_number(cell) or is_date(cell) for cell in cells):
        # As "u,i,ts,0,1" is one, and "u,v,5" is not.
        return (
            "time" in _named(cells)
            and len(_named(cells)) == 3
            or (isinstance(wanted.time, str) and _plain(wanted.time) in map(_plain, cells))
        )
    return len(cells) >= 3 and (len(_named(cells)) >= 2 or bool(names & set(map(_plain, cells))))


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
    named = _named(header[: len(columns)])
    found = {role: i for role, i in named.items() if i not in found.values()} | found
    free = [i for i in range(len(columns)) if i not in found.values()]
    # Beside named ends, a third column with another name may be a weight.
    if "time" not in found and (time := _time_column(columns, free, not named)) is not None:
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
    lacks_clock = all(is_date(f"{time} 0:00") and not CLOCK.search(time) for time in times)
    if wanted.features is None:
        unused = {i for i, name in enumerate(header) if _plain(name) in _NOT_FEATURES}
        features = [i for i in free if i not in unused and _mostly(_is_quantity, columns[i])]
    else:
        features = [place(column) for column in wanted.features]
    source, destination = (
        _plain("".join(header[found[role] :][:1])) for role in ("source", "destination")
    )
    has_items = source.startswith("user") and destination.startswith(("item", "movie", "product"))
    return Columns(
        **found,
        clock=clocks[0] if clocks and lacks_clock else None,
        features=features,
        is_called_date="date" in "".join(header[found["time"] :][:1]).casefold(),
        bipartite=has_items if wanted.bipartite is None else wanted.bipartite,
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


def _time_column(columns: list[tuple[str, ...]], free: list[int], by_position: bool) -> int | None:
    for test in (is_date, is_unix_time):
        likely = [i for i in free if _mostly(test, columns[i])]
        # Large ids look like times, but come first.
        likely = [i for i in likely if i >= 2] or likely
        if len(likely) == 1 and (test is is_date or likely[0] != 1):
            return likely[0]
    return 2 if by_position and len(columns) == 3 and 2 in free else None
