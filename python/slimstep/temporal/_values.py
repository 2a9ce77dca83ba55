"""Numbers and times, as files spell them. An error's message starts with the line."""

import re
from collections.abc import Sequence
from datetime import datetime, timezone

import torch
from torch import Tensor

#: A cell that `float` refused, and its line.
Cell = tuple[str, int]

DATE_ORDERS = ("dmy", "mdy")
_SPREADSHEET_1970 = 25_569  # Spreadsheets count days from 1900.
CLOCK = re.compile(r"\d{1,2}:\d\d")
_DAY_AND_MONTH = re.compile(r"(\d{1,2})[./-](\d{1,2})[./-](\d{4}|\d\d)(?!\d)")
_DATE = re.compile(
    r"\d{1,4}[./-]\d{1,2}[./-]\d|\d{8}[T ]\d|\d{1,2}\w{0,2}[ -][a-z]{3,9}\.?,?[ -]\d\d"
    r"|\b[a-z]{3,9}\.? \d{1,2}\w{0,2},? (\d{4}|\d\d:)",
    re.IGNORECASE,
)
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([,. '\u00a0\u202f])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")


def is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return bool(_DECIMAL_COMMA.fullmatch(text) or _GROUPED.fullmatch(text))
    return True


def is_date(text: str) -> bool:
    return not is_number(text) and bool(_DATE.search(text))


def is_unix_time(text: str) -> bool:
    return is_number(text) and len(re.sub(r"\D", "", text.partition(".")[0])) >= 9


def numbers(cells: Sequence[Cell], what: str) -> list[float]:
    """With decimal commas or grouped digits. Which of them "1,234" has, the other cells decide."""
    kinds = []
    for text, line in cells:
        kinds.append((_DECIMAL_COMMA.fullmatch(text), _GROUPED.fullmatch(text)))
        if not any(kinds[-1]):
            raise ValueError(f"line {line}: {what} is {text!r}, which is not a number")
    has_decimals = any(comma and not grouped for comma, grouped in kinds)
    has_groups = any(grouped and grouped[1] == "," and not comma for comma, grouped in kinds)
    values = []
    for (text, line), (comma, grouped) in zip(cells, kinds, strict=True):
        if comma and grouped and has_decimals == has_groups:
            raise ValueError(
                f"line {line}: the comma in {text!r} may mark decimals or thousands: "
                f"write {what} with a decimal point and no groups"
            )
        if grouped and not (comma and has_decimals):
            text = text.replace(grouped[1], "")
        values.append(float(text.replace(",", ".")))
    return values


def dates(cells: Sequence[Cell], order: str | None) -> list[float]:
    """As Unix times. A date with no zone is in UTC."""
    order = order or _date_order(cells)
    seconds = []
    for text, line in cells:
        try:
            seconds.append(_unix_time(_date(text, order)))
        except (ValueError, OverflowError) as error:
            raise ValueError(f"line {line}: cannot read the time {text!r}: {error}") from None
    return seconds


def in_seconds(times: Tensor, is_called_date: bool) -> Tensor:
    """Numbers that are all dates, as 20240131 is, or Unix times in a finer unit than seconds."""
    if is_called_date and times.min() >= _SPREADSHEET_1970 and times.max() < 4 * _SPREADSHEET_1970:
        return ((times - _SPREADSHEET_1970) * 86_400).round(decimals=3)
    for digits, layout in ((8, "%Y%m%d"), (14, "%Y%m%d%H%M%S")):
        years = times / 10 ** (digits - 4)
        if ((years >= 1900) & (years < 2100) & (times == times.floor())).all():
            distinct, places = torch.unique(times, return_inverse=True)
            try:
                read = [datetime.strptime(f"{time:.0f}", layout) for time in distinct.tolist()]
            except ValueError:
                break
            return torch.tensor(list(map(_unix_time, read)), dtype=torch.float64)[places]
    while times.min() >= 1e11:  # In seconds, that is past the year 5000.
        times = times / 1000
    return times


def _unix_time(date: datetime) -> float:
    return (date if date.tzinfo else date.replace(tzinfo=timezone.utc)).timestamp()


def _date_order(cells: Sequence[Cell]) -> str:
    undecided = None
    for text, line in cells:
        if found := _DAY_AND_MONTH.search(text) if not re.match(r"\d{4}", text) else None:
            first, second = int(found[1]), int(found[2])
            if len(found[3]) == 4 and (first > 12) != (second > 12):
                return "dmy" if first > 12 else "mdy"
            if first != second or len(found[3]) == 2:
                undecided = undecided or (text, line)
    if undecided:
        raise ValueError(
            f"line {undecided[1]}: the date {undecided[0]!r} can be read in more than one order: "
            "give --date-order dmy or mdy"
        )
    return "dmy"


def _date(text: str, order: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        if not is_date(text):
            raise ValueError("it is not a date") from None
    try:
        from dateutil import parser
    except ImportError:
        raise ValueError("it is not in ISO form, and so needs python-dateutil") from None

    starts_with_year = re.match(r"\d{4}", text)
    date: datetime = parser.parse(
        # dateutil takes "GMT+2" as POSIX does, for two hours west.
        re.sub(r"(GMT|UTC)(?=[-+]\d)| \(.*\)$", "", text),
        default=datetime.min,
        dayfirst=order == "dmy" and not starts_with_year,
        tzinfos=_only_offsets,
    )
    if date.year == datetime.min.year:
        raise ValueError("it has no year")
    # dateutil swaps the two where that is the only way to get a date.
    found = None if starts_with_year else _DAY_AND_MONTH.search(text)
    if found and int(found[1 + order.index("m")]) != date.month:
        raise ValueError(f"it is not in the order {order}, as the other dates are")
    return date


def _only_offsets(name: str | None, offset: int | None) -> int | None:
    if name and offset is None:
        raise ValueError(f"{name} names several zones, so write its offset, as in +01:00")
    return offset
