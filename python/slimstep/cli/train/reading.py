"""Reads a file of text or of JSON Lines in small pieces, however it was saved."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from slimstep.cli.common.errors import CommandError, first_line
from slimstep.cli.common.formatting import note

DEFAULT_FIELD = "text"
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_PIECE_LENGTH = 1 << 14
# Tokenizers start a token at the space after a word, so a cut there changes nothing.
_UP_TO_LAST_WORD = re.compile(r".*\S(?= )", re.DOTALL)
_LIKE_A_RECORD = re.compile(r'\s*\{\s*"[^"]*"\s*:')


class Piece(NamedTuple):
    text: str
    ends_record: bool = False


def read(path: str, field: str | None) -> Iterator[Piece]:
    """The file is JSON Lines if there is a `field`, or if its name says so."""
    if field is not None or path.lower().endswith(_JSON_SUFFIXES):
        pieces = _records(path, DEFAULT_FIELD if field is None else field)
    else:
        pieces = in_pieces(_plain_lines(path))
    is_empty = True
    for piece in pieces:
        is_empty = is_empty and not piece.text.strip()
        yield piece
    if is_empty:
        raise CommandError(f"{path} is empty: it has no text to learn")


def in_pieces(parts: Iterable[str]) -> Iterator[Piece]:
    """The same text, joined or cut to about one length."""
    text = ""
    for part in parts:
        text += part
        start = 0
        while len(text) - start > _PIECE_LENGTH:
            match = _UP_TO_LAST_WORD.match(text, start, start + _PIECE_LENGTH)
            end = match.end() if match else start + _PIECE_LENGTH
            yield Piece(text[start:end])
            start = end
        text = text[start:]
    yield Piece(text)


def _plain_lines(path: str) -> Iterator[str]:
    for number, line in _lines(path, _PIECE_LENGTH):
        if number == 1 and _LIKE_A_RECORD.match(line):
            note(f"warning: {path} is learnt as plain text; if it is JSON Lines, give --field")
        yield line


def _lines(path: str, longest: int = -1) -> Iterator[tuple[int, str]]:
    """Numbered from 1, with any line ending as a line feed. A longer line comes in parts."""
    number = 1
    try:
        with open(path, "rb") as binary:
            if binary.peek(2).startswith(b"\x1f\x8b"):
                raise CommandError(f"{path} is compressed with gzip: unpack it first")
            # It tells the Unicode encodings apart by the first bytes, whether or not they are JSON.
            file = io.TextIOWrapper(binary, json.detect_encoding(binary.peek(4)))
            while line := file.readline(longest):
                if "\0" in line:
                    raise CommandError(f"{path} is binary, not text: line {number} has a NUL")
                # Files that were joined keep each one's byte-order mark.
                yield number, line.removeprefix("\ufeff")
                number += line.endswith("\n")
    except OSError as error:
        raise CommandError(f"cannot read {path}: {first_line(error)}") from None
    except UnicodeDecodeError as error:
        number += error.object[: error.start].decode(error.encoding, "replace").count("\n")
        raise CommandError(
            f"{path} is binary or in another encoding: line {number} is not "
            f"{error.encoding.upper()}; save it as UTF-8 text"
        ) from None


def _records(path: str, field: str) -> Iterator[Piece]:
    for number, line in _lines(path):
        if line.strip() and (text := _text_of(line, field, f"{path} line {number}")).strip():
            yield from in_pieces([text])
            yield Piece("", ends_record=True)


def _text_of(line: str, field: str, place: str) -> str:
    rule = "JSON Lines has one whole object on each line"
    try:
        record = json.loads(line.rstrip(), strict=False)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        if line.lstrip().startswith("["):
            cause = "it starts an array"
        raise CommandError(f"{place} is not JSON ({cause}): {rule}") from None
    except (RecursionError, ValueError) as error:
        raise CommandError(f"{place} cannot be read: {first_line(error)}") from None
    if not isinstance(record, dict):
        raise CommandError(f"{place} is not a JSON object: {rule}")
    if field not in record:
        raise CommandError(
            f"{place} has no field {field!r}, only {_brief(list(record))}: choose one with --field"
        )
    text = record[field]
    if not isinstance(text, str):
        raise CommandError(f"{place} has {_brief(text)} as its {field!r}, which must be a string")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise CommandError(f"{place} has half of a character, {text[error.start]!a}") from None
    return text


def _brief(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 100 else text[:100] + "..."
