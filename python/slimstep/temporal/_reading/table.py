"""A text file's rows as Arrow columns, without its titles, comments and blank lines."""

import csv
import io
import re
import warnings
from array import array
from collections.abc import Callable, Iterable
from itertools import chain, count, islice
from statistics import mode
from typing import TextIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from slimstep.temporal._reading.values import MARK, is_date, is_dated, is_value

# An id may start with a mark too, as "#news" and "%20x" do, but has no space after it.
_COMMENT_OR_BLANK = re.compile(rf"\s*{MARK}(?:\s|\D*$)|[\s,;|]*$")
_DATE_AMONG_SPACES = r"(?<!\S)[\d./-]{6,} \d\d?:[\w:.+-]+( ([AP]M|UTC|GMT|Z|[-+]\d\d:?\d\d)\b)*"


def read_text(file: TextIO, is_header: Callable[[list[str]], bool]) -> pa.Table:
    """The first column has each row's line. The others have the header's names, or empty ones."""
    head = list(islice(file, 1000))
    body = [line for line in head if not _COMMENT_OR_BLANK.match(line)]
    found = {it: list(filter(_is_event, (_split(line, it) for line in body))) for it in "\t;,| "}
    if not (most := max(map(len, found.values()))):
        raise ValueError("no line has a source, a destination and a time")
    # Spaces and commas also occur inside cells, so an earlier delimiter needs only half as many.
    delimiter, rows = next(it for it in found.items() if 2 * len(it[1]) > most)
    width, header = mode(map(len, reversed(rows))), list[str]()
    for top, line in enumerate(head):
        if _COMMENT_OR_BLANK.match(line):
            cells = _left_out(top + 1, line, delimiter, width)
            header = cells if is_header(cells) else header
        elif is_header(cells := _split(line, delimiter)):
            header = cells
        elif is_header(header) or not _is_title(cells, rows, width):
            break
        elif _left_out(top + 1, line, delimiter, width) and not _is_event(cells):
            header = cells
    repeated = {line.strip() for line in head[:top] if header and _split(line, delimiter) == header}
    if len(header) == width - 1 and all(it[0] == str(i) for i, it in enumerate(rows, 1)):
        header = ["", *header]  # R numbers its rows, and gives that column no name.
    header += [""] * (width - len(header))
    table = _rows("".join(head[top:]), top + 1, file, delimiter, len(header), repeated)
    return table.rename_columns(["", *header]).replace_schema_metadata({"top": head[0]})


def _rows(
    block: str, first: int, file: TextIO, delimiter: str, width: int, repeated: set[str]
) -> pa.Table:
    """Arrow wants rows of one length. A block that has any other line is evened line by line."""
    cell = r'[^\s":]+' if delimiter == " " else rf'("[^"\n{delimiter}]*"|[^"\n{delimiter}]*)'
    even = rf"^({cell}([{delimiter}]{cell}){{{min(width - 1, 999)}}}\n)+$"
    text, numbers, counter = io.BytesIO(), array("q"), count(first)
    while block:
        patterns = even, r"(?m)^[\s#%/,;|]"
        is_even, has_others = (pc.match_substring_regex(block, it).as_py() for it in patterns)
        if is_even and not has_others and not any(line in block for line in repeated):
            text.write(block.encode())
            numbers.extend(islice(counter, block.count("\n")))
            block = ""
        for line, number in (lines := zip(io.StringIO(block), counter, strict=False)):
            is_marked = re.match(MARK, line) and len(_split(line, delimiter)) < 3
            if is_marked or _COMMENT_OR_BLANK.match(line):
                _left_out(number, line, delimiter, width)
            elif line.strip() not in repeated:
                later = (it for it, _ in chain(lines, zip(file, counter, strict=False)))
                text.write(
                    _evened(number, _split(line, delimiter, later), delimiter, width).encode()
                )
                numbers.append(number)
        block = file.read(2**18) + file.readline()
    keys = list(map(str, range(width)))
    table = pyarrow.csv.read_csv(
        pa.py_buffer(text.getbuffer()),
        pyarrow.csv.ReadOptions(column_names=keys, block_size=2**24),
        pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
    )
    lines = pa.Array.from_buffers(pa.int64(), len(numbers), [None, pa.py_buffer(numbers)])
    return table.add_column(0, "", lines)


def _left_out(number: int, line: str, delimiter: str, width: int) -> list[str]:
    """The cells of a comment or a title, if they are as many as a row's."""
    cells = _split(re.sub(rf"(?i)^\s*{MARK}\s*((columns|fields|format):\s)?", "", line), delimiter)
    whole = cells if delimiter == " " else _split(line, delimiter)
    is_full = any(len(it) == width and _is_event(it) for it in (cells, whole))
    if is_full or (delimiter != " " and any(map(is_dated, cells[2:]))):
        warnings.warn(f"line {number} is taken for a comment or title: {line!r}", stacklevel=1)
    return cells if len(cells) == width else []


def _split(line: str, delimiter: str, later: Iterable[str] = ()) -> list[str]:
    """Without empty cells at the end. A quoted cell may go on in the `later` lines."""
    if delimiter == " ":
        line = re.sub(_DATE_AMONG_SPACES, r'"\g<0>"', " ".join(line.split()))
    lines = chain([line], later)
    cells = [
        it.strip() for it in next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    ]
    return cells[: max((i + 1 for i, cell in enumerate(cells) if cell), default=0)]


def _evened(number: int, cells: list[str], delimiter: str, width: int) -> str:
    inside = (_split(line, delimiter) for cell in cells for line in cell.split("\n")[1:])
    if any(len(it) >= width and _is_event(it) for it in inside):
        raise ValueError(f"line {number}: a quote is not closed")
    if not 3 <= len(cells) <= width:
        raise ValueError(f"line {number}: it has {len(cells)} cells, and the others {width}")
    quoted = ['"' + cell.replace('"', '""') + '"' for cell in cells]
    return delimiter.join(quoted + [""] * (width - len(cells))) + "\n"


def _is_event(cells: list[str]) -> bool:
    return len(cells) >= 3 and any(map(is_value, cells))


def _is_title(cells: list[str], rows: list[list[str]], width: int) -> bool:
    """It may have an event's shape, as "Messages of 2024" and pandas' "0,1,2" do."""
    values, others = sum(map(is_value, cells)), [row for row in rows if row != cells]
    if any(is_dated(it) and not is_date(it) for it in cells[2:]):  # No title has a Unix time.
        return False
    if len(cells) != width or not others or any(map(is_dated, cells)):
        return values == 0 or (len(cells) != width and values <= max(1, len(cells) / 2))
    has_words = not any(map(is_value, cells[:2]))
    if all(any(map(is_dated, row)) for row in others) and values:
        return has_words or cells == list(map(str, range(width)))
    return has_words and (not values or all(is_value(it) for row in others for it in row[:2]))
