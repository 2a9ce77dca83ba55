"""Which column of an event file is which."""

import re
from collections.abc import Callable, Sequence

from slimstep.temporal._reading.values import is_date, is_dated, is_value

#: A name in the header, or a position from 1.
Column = str | int

# In order of preference. A name may also end in "id" or "name".
_ENDS = (
    "source/destination source/target src/dst from/to sender/receiver sender/recipient payer/payee "
    "caller/callee fromnode/tonode sourcenode/targetnode origin/dest head/tail user/item "
    "user/movie user/product u/i u/v"
)
_TIMES = "timestamp datetime unixtime unixts date time ts t createdat sentat when seconds"
# Row numbers, labels and the split would give the answer away, or mean nothing.
_NO_FEATURE = "|id|idx|index|row|eventid|unnamed0|indexlevel0|(state)?label|(int|ext)roll|split"
# One with a unit counts, so that it is reported and not dropped.
_QUANTITY = r"[$€£¥] ?[-\d.,]+|[-\d.,]+( \D{1,4}|[%$€£¥])|(?i:nan|-?inf)"


def plain(name: str) -> str:
    return re.sub(r"\(.*\)|[\W_]", "", name.casefold())


def named(header: Sequence[str]) -> dict[str, int]:
    """The places of the roles that the header names."""
    names = list(map(plain, header))

    def place(known: Sequence[str]) -> int | None:
        spellings = (name + ending for name in known for ending in ("", "id", "name"))
        return next((names.index(name) for name in spellings if name in names), None)

    # Beside "sender" and "recipient", a column "source" means something else.
    pairs = [it.split("/") for it in _ENDS.split()]
    pairs = [pair for pair in pairs if None not in (place([it]) for it in pair)][:1] or pairs
    places = map(place, (*zip(*pairs, strict=True), _TIMES.split()))
    roles = zip(("source", "destination", "time"), places, strict=True)
    return {role: it for role, it in roles if it is not None}


def is_header(cells: Sequence[str], asked: Sequence[Column | None]) -> bool:
    """As "u,i,ts,0,1" is one, and "u,v,5" is not. `asked` starts with the time's column."""
    is_asked = [isinstance(it, str) and plain(it) in map(plain, cells) for it in asked]
    if any(map(is_value, cells)):
        return len(named(cells)) == 3 or is_asked[0]
    return len(cells) >= 3 and (len(named(cells)) >= 2 or any(is_asked))


def place_of(column: Column, header: list[str]) -> int:
    places = range(1, len(header) + 1) if isinstance(column, int) else list(map(plain, header))
    if (key := column if isinstance(column, int) else plain(column)) not in places:
        known = header if any(header) else f"{len(header)}, with no header"
        raise ValueError(f"there is no column {column!r}: they are {known}")
    return list(places).index(key)


def find_roles(header: list[str], first: list[list[str]], given: dict[str, int]) -> dict[str, int]:
    """`first` has each column's first cells. A time of day beside the date is the "clock"."""
    found = {role: i for role, i in named(header).items() if i not in given.values()} | given
    free = [i for i in range(len(header)) if i not in found.values()]
    for test in (is_date, is_dated):
        likely = [i for i in free if _mostly(test, first[i])]
        likely = [
            i for i in likely if i >= 2
        ] or likely  # Large ids look like times, but come first.
        if len(likely) == 1 and (test is is_date or likely != [1]):
            found.setdefault("time", likely[0])
    # Beside named ends, a third column with another name may be a weight.
    if len(header) == 3 and 2 in free and not named(header):
        found.setdefault("time", 2)
    free = [i for i in free if i not in found.values()]
    missing = [role for role in ("source", "destination", "time") if role not in found]
    # Under a header, the order says something only if it names neither end and has nothing else.
    if missing and ("time" in missing or (any(header) and not len(free) == len(missing) == 2)):
        flags = " and ".join(f"--{role}" for role in missing)
        shown = header if any(header) else [cells[0] for cells in first]
        raise ValueError(f"cannot tell the columns apart in {shown}: give {flags}")
    found |= dict(zip(missing, free, strict=False))
    if len(set(found.values())) < 3:
        raise ValueError("the source, the destination and the time must be three columns")
    clocks = [i for i in free if all(re.match(r"\d\d?:\d\d", it) for it in first[i])]
    is_day = all(is_date(f"{it} 0") and ":" not in it for it in first[found["time"]])
    return found | ({"clock": clocks[0]} if clocks and is_day else {})


def is_feature(name: str | None, cells: list[str]) -> bool:
    """`name` is None without a header."""
    if name is not None and re.fullmatch(_NO_FEATURE, plain(name)):
        return False
    return _mostly(lambda it: re.fullmatch(_QUANTITY, it) or is_value(it) > is_date(it), cells)


def _mostly(test: Callable[[str], object], cells: Sequence[str]) -> bool:
    """So that a bad cell is reported as one, and does not change what its column is."""
    return 2 * sum(bool(test(it)) for it in cells) > sum(map(bool, cells))
