"""A column's cells as ids, numbers or times. An error's message starts with the cell's line."""

import contextlib
import re
import unicodedata
from collections.abc import Callable
from datetime import datetime, timezone
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import torch
from dateutil import parser

MARK = "(?:#|%|//)+"
_DATE = (
    r"(?i)\d[./-]\d\d?[./-]\d|^\d{8}[T ]\d|\d\w{0,2}[ -]\D{3,10}[ -]\d\d"
    r"|\b[a-z]{3,9}\.? \d\w{0,3},? (\d{4}|\d\d:)"
)
_DAY_AND_MONTH = r"(?!\d{4}).*?(?<!\d)(\d\d?)[./-](\d\d?)[./-](\d+)"
_SPACES = " '\u00a0\u202f"
# With a decimal point or a decimal comma. The other mark, or a space, may group the digits.
_NUMBER = {
    it: rf"^[-+]?((\d+|[1-9]\d?\d?([{other}{_SPACES}]\d\d\d)+)([{it}]\d*)?|[{it}]\d+)([eE].?\d+)?$"
    for it, other in (".,", ",.")
}
_SPREADSHEET_1970 = 25_569  # Spreadsheets count days from 1900.


def is_date(text: str) -> bool:
    return bool(re.search(_DATE, text))


def is_value(text: str) -> bool:
    return any(re.search(pattern, text) for pattern in (*_NUMBER.values(), _DATE))


def is_dated(text: str) -> bool:
    """A date, or a Unix time."""
    return is_date(text) or (is_value(text) and len(re.sub(r"\..*|\D", "", text)) >= 9)


class Cells:
    def __init__(self, values: pa.ChunkedArray, lines: pa.ChunkedArray, what: str) -> None:
        self.is_text = "string" in str(values.type)  # Parquet has several kinds.
        self.values = pc.utf8_trim_whitespace(values.cast("string")) if self.is_text else values
        self.lines, self.what = lines, what

    def require(self, holds: Any, message: str) -> None:
        if (row := pc.index(pc.fill_null(holds, False), False).as_py()) >= 0:
            raise ValueError(f"line {self.lines[row]}: {message.format(self.values[row].as_py())}")

    def distinct(self, read: Callable[[str], Any]) -> tuple[list[Any], torch.Tensor]:
        """What `read` makes of each distinct text, and each cell's place among those."""
        values = self.values
        if pa.types.is_floating(values.type):
            self.require(pc.equal(pc.floor(values), values), f"{self.what} is {{}}, and not whole")
            values = values.cast("int64")
        coded = pc.fill_null(values.cast("string"), "").dictionary_encode().combine_chunks()
        results = []
        try:
            for text in coded.dictionary.to_pylist():
                results.append(read(text))
        except (ValueError, OverflowError) as error:
            line = self.lines[coded.indices.index(len(results)).as_py()]
            raise ValueError(f"line {line}: {error}") from None
        return results, torch.tensor(coded.indices.to_numpy())

    def numbers(self) -> torch.Tensor:
        values = self.values
        with contextlib.suppress(pa.ArrowInvalid):
            points = self.is_text and pc.any(pc.match_substring(values, ".")).as_py()
            if not (points and pc.all(pc.match_substring_regex(values[:99], _NUMBER[","])).as_py()):
                values = values.cast("float64", safe=False)
        if values.type == pa.string():
            fits = {it: pc.match_substring_regex(values, _NUMBER[it]) for it in ".,"}
            point, other = sorted(fits, key=lambda it: -pc.sum(fits[it]).as_py())
            self.require(fits[point], f"{self.what} is {{!r}}, which is not a number")
            if pc.all(fits[other]).as_py() and not pc.all(pc.match_substring(values, ".")).as_py():
                for mark, name in ((",", "comma"), (".", "point")):
                    doubt = (
                        f"the {name} in {{!r}} may mark decimals or thousands: write {self.what}"
                    )
                    has_none = pc.invert(pc.match_substring(values, mark))
                    self.require(has_none, f"{doubt} without groups, or with 4 decimals")
            values = pc.replace_substring_regex(values, f"[{other}{_SPACES}]", "")
            values = pc.replace_substring(values, ",", ".").cast("float64")
        self.require(pc.is_finite(values), f"{self.what} is not a finite number")
        return torch.tensor(values.to_numpy())

    def seconds(self, name: str, order: str | None) -> torch.Tensor:
        first = self.values[:99].cast("string").to_pylist()
        if 2 * sum(is_date(it or "") for it in first) >= len(first):
            return self._dates(order)
        times = self.numbers()
        least, most = times.min().item(), times.max().item()
        if self.values.type == pa.float32() and most > 2**24:
            raise ValueError("times this large have lost their seconds in fp32: save them in fp64")
        if least >= _SPREADSHEET_1970 and most < 4 * _SPREADSHEET_1970 and "date" in name:
            return ((times - _SPREADSHEET_1970) * 86_400).round(decimals=3)
        if least >= _SPREADSHEET_1970 and most < 2 * _SPREADSHEET_1970 and "sec" not in name:
            raise ValueError(
                f"line {self.lines[0]}: the time {first[0]} may be seconds or a spreadsheet's "
                "days: give its column the header 'seconds' or 'date'"
            )
        if any(1900 * it <= least <= most < 2100 * it for it in (1e4, 1e10)):
            with contextlib.suppress(ValueError):  # As 20240131 is a date, and 20240199 is not.
                layout = "%Y%m%d%H%M%S" if least > 1e10 else "%Y%m%d"
                dates, places = self.distinct(lambda it: datetime.strptime(as_id(it), layout))
                return _unix_times(dates)[places]
        while times.min() >= 1e11:  # In seconds, that is past the year 5000.
            times = times / 1000
        return times

    def _dates(self, order: str | None) -> torch.Tensor:
        for zone in (None, "UTC"):
            with contextlib.suppress(pa.ArrowInvalid):
                times = self.values.cast(pa.timestamp("us", zone)).cast("int64")
                self.require(times.is_valid(), "the time is missing")
                return torch.tensor(times.to_numpy(), dtype=torch.float64) / 1e6
        for found in filter(None, self.distinct(re.compile(_DAY_AND_MONTH).match)[0]):
            if len(found[3]) == 4 and (int(found[1]) > 12) != (int(found[2]) > 12):
                order = order or ("dmy" if int(found[1]) > 12 else "mdy")
        dates, places = self.distinct(lambda text: _date(text, order))
        return _unix_times(dates)[places]


def as_id(text: str) -> str:
    """A spreadsheet may write 1010 as 1010.0 or 1.010E+03."""
    if not text or "\n" in text:
        raise ValueError("an id is empty, or has a quote that is not closed")
    if found := re.fullmatch(r"-?\d(?:[.,](\d+))?E\+(\d\d)", text):
        if len(found[1] or "") < int(found[2]):
            raise ValueError(f"the id {text} has lost digits: save that column as text")
        text = format(Decimal(text.replace(",", ".")), "f")
    text = unicodedata.normalize("NFC", text.replace("\u00a0", " "))
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text)


def _unix_times(dates: list[datetime]) -> torch.Tensor:
    seconds = [it.replace(tzinfo=it.tzinfo or timezone.utc).timestamp() for it in dates]
    return torch.tensor(seconds, dtype=torch.float64)


def _date(text: str, order: str | None) -> datetime:
    def only_offsets(name: str | None, offset: int | None) -> int | None:
        if name and offset is None:
            raise ValueError(f"{name} names several zones, so write its offset, as in +01:00")
        return offset

    found = re.match(_DAY_AND_MONTH, text)
    if is_value(text) and not is_date(text):
        raise ValueError("the time is a number, and the others are dates")
    if found and not order and (found[1] != found[2] or len(found[3]) < 4):
        raise ValueError(f"the date {text!r} has more than one order: give --date-order dmy or mdy")
    try:
        # dateutil takes "GMT+2" as POSIX does, for two hours west.
        plain = re.sub(r"(GMT|UTC)(?=[-+]\d)| \(.*\)$", "", text)
        is_dmy = bool(found) and order == "dmy"
        date = parser.parse(plain, default=datetime.min, dayfirst=is_dmy, tzinfos=only_offsets)
        # It swaps day and month where that is the only way to get a date.
        if date.year == 1 or (found and int(found[1 + is_dmy]) != date.month):
            raise ValueError(f"it is not in the order {order}" if found else "it has no year")
    except ValueError as error:
        raise ValueError(f"cannot read the time {text!r}: {error}") from None
    return date
