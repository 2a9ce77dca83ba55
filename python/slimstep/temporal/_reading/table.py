"""A text file's rows as Arrow columns, without its titles, comments and blank lines."""

import csv
import io
import re
import warnings
from collections.abc import Callable, Iterable
from itertools import chain, islice
from statistics import mode

import pyarrow as pa
import pyarrow.csv

from slimstep.temporal._reading.values import MARK, is_dated, is_value

# An id may start with a mark too, as "#news" and "%20x" do, but has no space after it.
_COMMENT_OR_BLANK = re.compile(rf"\s*{MARK}(?:\s|\D*$)|[\s,;|]*$")
_DATE_AMONG_SPACES = r"(?<!\S)[\d./-]{6,} \d\d?:[\w:.+-]+( ([AP]M|UTC|GMT|Z|[-+]\d\d:?\d\d)\b)*"


def read_text(file: Iterable[str], is_header: Callable[[list[str]], bool]) -> pa.Table:
    """The first column has each row's line. The others have the header's names, or empty ones."""
    lines = enumerate(file, 1)
    head = list(islice(lines, 1000))
    body = [line for _, line in head if not _COMMENT_OR_BLANK.match(line)]
    found = {it: list(filter(_is_event, (_split(line, it) for line in body))) for it in "\t;,| "}
    if not (most := max(map(len, found.values()))):
        raise ValueError("no line has a source, a destination and a time")
    # Spaces and commas also occur inside cells, so an earlier delimiter needs only half as many.
    delimiter, rows = next(it for it in found.items() if 2 * len(it[1]) > most)
    width, header = mode(map(len, reversed(rows))), list[str]()

    def left_out(number: int, line: str) -> list[str]:
        cells = _split(
            re.sub(rf"(?i)^\s*{MARK}\s*((columns|fields|format):\s)?", "", line), delimiter
        )
        if len(cells) == width and _is_event(cells):
            warnings.warn(f"line {number} is taken for a comment or title: {line!r}", stacklevel=1)
        return cells if len(cells) == width else []

    for start, line in head:
        if _COMMENT_OR_BLANK.match(line):
            header = cells if is_header(cells := left_out(start, line)) else header
        elif is_header(cells := _split(line, delimiter)):
            header = cells
        elif is_header(header) or not _is_title(cells, rows, width):
            break
        elif left_out(start, line) and not _is_event(cells):
            header = cells
    repeated = {line for _, line in head[: start - 1] if _split(line, delimiter) == header}
    if len(header) == width - 1 and all(it[0] == str(i) for i, it in enumerate(rows, 1)):
        header = ["", *header]  # R numbers its rows, and gives that column no name.

    width, numbered, rest = max(width, len(header)), io.BytesIO(), chain(head[start - 1 :], lines)
    for number, line in rest:
        if _COMMENT_OR_BLANK.match(line):
            left_out(number, line)
        elif line not in repeated:
            row = _spaced(line) if delimiter == " " else line
            if row.count(delimiter) != width - 1 or row.count('"') % 2 or ' "' in row:
                cells = _split(line, delimiter, (later for _, later in rest))
                row = _evened(number, cells, delimiter, width)
            numbered.write(f"{number}{delimiter}{row}\n".encode())
    keys = list(map(str, range(1 + width)))
    table = pyarrow.csv.read_csv(
        pa.py_buffer(numbered.getbuffer()),
        pyarrow.csv.ReadOptions(column_names=keys, block_size=2**24),
        pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(keys, pa.string()) | {"0": pa.int64()}
        ),
    )
    names = ["", *header, *[""] * (width - len(header))]
    return table.rename_columns(names).replace_schema_metadata({"top": head[0][1]})


def _spaced(line: str) -> str:
    line = " ".join(line.split())
    return re.sub(_DATE_AMONG_SPACES, r'"\g<0>"', line) if ":" in line else line


def _split(line: str, delimiter: str, later: Iterable[str] = ()) -> list[str]:
    """Without empty cells at the end. A quoted cell may go on in the `later` lines."""
    lines = chain([_spaced(line) if delimiter == " " else line], later)
    cells = [
        it.strip() for it in next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    ]
    return cells[: max((i + 1 for i, cell in enumerate(cells) if cell), default=0)]


def _evened(number: int, cells: list[str], delimiter: str, width: int) -> str:
    if any(_is_event(_split(it, delimiter)) for cell in cells for it in cell.split("\n")[1:]):
        raise ValueError(f"line {number}: a quote is not closed")
    if not 3 <= len(cells) <= width:
        raise ValueError(f"line {number}: it has {len(cells)} cells, and the others {width}")
    quoted = ['"' + cell.replace('"', '""') + '"' for cell in cells]
    return delimiter.join(quoted + [""] * (width - len(cells)))


def _is_event(cells: list[str]) -> bool:
    return len(cells) >= 3 and any(map(is_value, cells))


def _is_title(cells: list[str], rows: list[list[str]], width: int) -> bool:
    """It may have an event's shape, as "Messages of 2024" and pandas' "0,1,2" do."""
    values, others = sum(map(is_value, cells)), [row for row in rows if row != cells]
    if len(cells) != width or not others or any(map(is_dated, cells)):
        return values == 0 or (len(cells) != width and values <= max(1, len(cells) / 2))
    has_words = not any(map(is_value, cells[:2]))
    if all(any(map(is_dated, row)) for row in others) and values:
        return has_words or cells == list(map(str, range(width)))
    return has_words and (not values or all(is_value(it) for row in others for it in row[:2]))
