"""Turns pieces of text into tokens, stored in as few bytes as the vocabulary allows."""

from array import array
from collections.abc import Iterable, Iterator
from typing import Any

from slimstep.cli.common.errors import CommandError, failing_as
from slimstep.cli.common.formatting import note
from slimstep.cli.train.reading import Piece

_BETWEEN_RECORDS = "\n\n"
# Enough to keep a tokenizer's threads busy. While it works, it needs about 100 bytes for each.
_BATCH_CHARACTERS = 1 << 17
_BATCH_PIECES = 1024
_MOST_UNKNOWN = 0.01


class Bytes:
    """A preset's tokens: the bytes of UTF-8."""

    start: int | None = None

    def encode(self, pieces: Iterable[Piece], name: str) -> "array[int]":
        tokens = array("B")
        for text, ends_record in pieces:
            tokens.frombytes((text + _BETWEEN_RECORDS * ends_record).encode())
        return tokens


class Tokenized:
    """A pretrained model's tokens. `vocabulary` is the number of its embeddings."""

    def __init__(self, tokenizer: Any, vocabulary: int) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        start, end = tokenizer.bos_token_id, tokenizer.eos_token_id
        # The token that the model expects at the start of every sequence, if there is one.
        self.start: int | None = start if tokenizer.encode("")[:1] == [start] else None
        self._separator = self._ids([_BETWEEN_RECORDS], "a line feed")[0] if end is None else [end]

    def encode(self, pieces: Iterable[Piece], name: str) -> "array[int]":
        tokens = array("H" if self._vocabulary <= 1 << 16 else "i")
        for batch in _batches(pieces):
            rows = self._ids([piece.text for piece in batch], name)
            for piece, row in zip(batch, rows, strict=True):
                ids = row + self._separator * piece.ends_record
                if ids and max(ids) >= self._vocabulary:
                    raise CommandError(
                        f"the tokenizer does not fit the model: it finds token {max(ids)} in "
                        f"{name}, and the model has {self._vocabulary} embeddings"
                    )
                tokens.extend(ids)
        self._warn_of_unknown(tokens, name)
        return tokens

    def _ids(self, texts: list[str], name: str) -> list[list[int]]:
        # The tokenizers library raises this very type.
        with failing_as(f"the tokenizer cannot read {name}", Exception):
            # Not verbose, or it warns that a piece is longer than the model's context.
            encoded = self._tokenizer(texts, add_special_tokens=False, verbose=False)
        return list(encoded["input_ids"])

    def _warn_of_unknown(self, tokens: "array[int]", name: str) -> None:
        unknown = self._tokenizer.unk_token_id
        # GPT-2 knows every byte, and gives its end token that name too.
        if unknown in (None, self._tokenizer.eos_token_id):
            return
        if (count := tokens.count(unknown)) > _MOST_UNKNOWN * len(tokens):
            note(
                f"warning: {count / len(tokens):.0%} of {name} is {self._tokenizer.unk_token} "
                "to this model's tokenizer, which may not know its script"
            )


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    characters = 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece.text)
        if characters >= _BATCH_CHARACTERS or len(batch) == _BATCH_PIECES:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
