"""The rows of a text table, past its title, its comments and its header."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from slimstep.temporal._values import CLOCK, is_date, is_number, is_unix_time

#: A line's number, and its cells.
Row = tuple[int, list[str]]

_FIRST_LINES = 200
_DELIMITERS = ("\t", ";", ",", "|", " ")
_COMMENT = re.compile(r"\s*(#|%|//)+")
_AFTER_A_CLOCK = re.compile(r"[AP]M|UTC|GMT|Z|[-+]\d\d:?\d\d", re.IGNORECASE)


@dataclass
class Table:
    header: list[str]
    first_rows: list[list[str]]  # Those of the usual length.
    rows: Iterator[Row]  # From the first on.
    is_marked_bipartite: bool  # As KONECT's files are.
    unknown: Row | None  # Passed over as a header or a title, though it has the length of an event.


def read_table(lines: Iterator[str], is_header: Callable[[list[str]], bool]) -> Table:
    start: list[str] = []
    filled = 0
    for line in lines:
        start.append(line)
        filled += bool(line.strip()) and not _COMMENT.match(line)
        if filled == _FIRST_LINES:
            break
    delimiter, width = _shape(start)
    rows = _rows(itertools.chain(start, lines), delimiter, width)

    header: list[str] = []
    commented_header: list[str] = []
    unknown = None
    for line_number, cells in rows:
        if _is_comment(cells, width):
            text = re.sub(r"^\s*\w+:\s", "", _COMMENT.sub("", start[line_number - 1], 1))
            for _, names in _rows([text], delimiter):
                if len(_trimmed(names)) == width and is_header(names):
                    commented_header = names
        elif is_header(cells):
            header, unknown = cells, None
        elif _has_value(cells) and (header or _is_event(cells, width)):
            break
        elif header and not unknown and len(cells) >= width:
            break  # A row with no time, which is then reported.
        elif len(_trimmed(cells)) == width:
            header, unknown = [] if delimiter == " " else cells, (line_number, cells)
    else:
        raise ValueError("it has no events")

    events = (row for row in rows if row[1] != header and not _is_comment(row[1], width))
    first = [(line_number, cells), *itertools.islice(events, _FIRST_LINES)]
    if not header and _is_title(cells, [row for _, row in first[1:]]):
        del first[0]
    usual = [row[:width] for _, row in first if len(row) >= width]
    header = _trimmed(header or commented_header)
    # R numbers its rows, and gives that column no name.
    if (
        len(header) == width - 1
        and len(usual) > 1
        and all(it[0] == str(i) for i, it in enumerate(usual, 1))
    ):
        header = ["", *header]
    is_bipartite = start[0].startswith("% bip")
    return Table(header, usual, itertools.chain(first, events), is_bipartite, unknown)


def _rows(lines: Iterable[str], delimiter: str, width: int | None = None) -> Iterator[Row]:
    # A quote in a comment must not swallow the lines after it.
    lines = (line.replace('"', "") if line[:1] in "#%" else line for line in lines)
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    while True:
        line_number = reader.line_num + 1
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise ValueError(f"line {line_number}: {error}") from None
        if width and reader.line_num > line_number:
            inside = (line.split(delimiter) for cell in cells for line in cell.splitlines()[1:])
            if any(len(parts) >= width and _has_value(parts) for parts in inside):
                raise ValueError(f"line {line_number}: a quote is not closed")
        if any(cells):
            yield line_number, _with_whole_times(cells) if delimiter == " " else cells


def _with_whole_times(cells: list[str]) -> list[str]:
    """Joins a date, its time of day and its zone, which spaces have parted."""
    joined = cells[:1]
    for cell in cells[1:]:
        if (":" in cell and CLOCK.match(cell) and is_date(joined[-1])) or (
            ":" in joined[-1] and _AFTER_A_CLOCK.fullmatch(cell)
        ):
            joined[-1] += f" {cell}"
        else:
            joined.append(cell)
    return joined


def _shape(lines: list[str]) -> tuple[str, int]:
    """The delimiter that makes the most lines look like events, and their usual length."""
    body = [line for line in lines if not _COMMENT.match(line)] or lines
    counts = {}
    for delimiter in _DELIMITERS:
        rows = (cells for _, cells in _rows(body, delimiter) if _has_value(cells))
        counts[delimiter] = Counter(n for cells in rows if (n := len(_trimmed(cells))) >= 3)
    most = max(count.total() for count in counts.values())
    if most == 0:
        raise ValueError("no line has a source, a destination and a time")
    # Spaces and commas also occur inside cells, so an earlier delimiter needs only half as many.
    delimiter = next(it for it in _DELIMITERS if 2 * counts[it].total() > most)
    return delimiter, counts[delimiter].most_common(1)[0][0]


def _trimmed(cells: list[str]) -> list[str]:
    """Without the empty cells that spreadsheets add at the end."""
    return cells[: max((i + 1 for i, cell in enumerate(cells) if cell), default=0)]


def _has_value(cells: list[str]) -> bool:
    return any(is_number(cell) or is_date(cell) for cell in cells)


def _is_event(cells: list[str], width: int) -> bool:
    """A title may have a number in it too, but has other words or another length."""
    values = sum(is_number(cell) or is_date(cell) for cell in cells)
    length = len(_trimmed(cells))
    return length == width or values > max(1, length / 2)


def _is_title(cells: list[str], others: list[list[str]]) -> bool:
    """A first row that only has an event's shape, as "Messages of 2024" or pandas' "0,1,2"."""

    def is_dated(row: list[str]) -> bool:
        return any(is_unix_time(cell) or is_date(cell) for cell in row)

    has_words = not any(map(is_number, cells[:2]))
    if not others or is_dated(cells):
        return False
    if all(map(is_dated, others)):
        return has_words or cells == list(map(str, range(len(cells))))
    return has_words and all(is_number(cell) for row in others for cell in row[:2])


def _is_comment(cells: list[str], width: int) -> bool:
    """An id may start as a comment does, as "#news" does, but then has an event after it."""
    if cells[0][:1] not in ("#", "%", "/") or not (mark := _COMMENT.match(cells[0])):
        return False
    name = cells[0][mark.end() :]
    return not (
        name[:1].isalpha() and " " not in name and len(cells) == width and _has_value(cells[1:])
    )
