"""Holds a text's tokens, and cuts them into batches."""

import hashlib
import random
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import torch

from slimstep.cli.common.errors import CommandError
from slimstep.cli.train import reading
from slimstep.cli.train.tokens import Bytes, Tokenized

_HELD_OUT_FRACTION = 0.1
_TOKEN_TYPES = {"B": torch.uint8, "H": torch.uint16, "i": torch.int32}


@dataclass(frozen=True)
class Corpus:
    train: torch.Tensor
    valid: torch.Tensor
    # Of the tokens, so that a resumed run notices an edited file and accepts a moved one.
    digest: str
    # Takes the first place in every window, for a model that expects it there.
    start_token: int | None = None

    def training_batches(
        self, seed: int, step: int, rows: range, batch: int, seq_len: int
    ) -> Iterator[torch.Tensor]:
        """These of a step's random windows, drawn `batch` at a time as they are needed.

        They depend on seed and step alone, so there is no state to save.
        """
        generator = random.Random(f"{seed}:{step}")
        starts = (generator.randrange(len(self.train) - seq_len) for _ in range(rows.stop))
        own = islice(starts, rows.start, None, rows.step)
        while some := list(islice(own, batch)):
            yield self._windows(self.train, some, seq_len)

    def validation_batches(self, batch: int, seq_len: int, most: int) -> Iterator[torch.Tensor]:
        """At most `most` windows, spread evenly, and the same for every seed and batch size."""
        available = (len(self.valid) - 1) // seq_len
        count = min(available, most)
        starts = [index * available // count * seq_len for index in range(count)]
        for first in range(0, count, batch):
            yield self._windows(self.valid, starts[first : first + batch], seq_len)

    def _windows(self, tokens: torch.Tensor, starts: list[int], seq_len: int) -> torch.Tensor:
        """One token more than `seq_len` in each row: the last is only a target."""
        windows = torch.stack([tokens[start : start + seq_len + 1].long() for start in starts])
        if self.start_token is not None:
            windows[:, 0] = self.start_token
        return windows


def load_corpus(
    text: str | None,
    valid_text: str | None,
    seq_len: int,
    field: str | None = None,
    encoder: Bytes | Tokenized | None = None,
) -> Corpus:
    """Without `text`, Python's own documentation; without `valid_text`, the end is held out."""
    encoder = encoder or Bytes()
    window = seq_len + 1
    name = "the built-in text" if text is None else text
    data = encoder.encode(_builtin_text() if text is None else reading.read(text, field), name)
    digest = hashlib.sha256(data).hexdigest()
    if valid_text is None:
        tokens = _as_tensor(data, name, 2 * window, seq_len)
        split = len(tokens) - max(window, int(len(tokens) * _HELD_OUT_FRACTION))
        return Corpus(tokens[:split], tokens[split:], digest, encoder.start)
    valid_data = encoder.encode(reading.read(valid_text, field), valid_text)
    return Corpus(
        _as_tensor(data, name, window, seq_len),
        _as_tensor(valid_data, valid_text, window, seq_len),
        digest + hashlib.sha256(valid_data).hexdigest(),
        encoder.start,
    )


def _as_tensor(data: "array[int]", name: str, needed: int, seq_len: int) -> torch.Tensor:
    if len(data) < needed:
        raise CommandError(
            f"{name} is too short: it has {len(data)} tokens, "
            f"and --seq-len {seq_len} needs {needed}"
        )
    return torch.frombuffer(data, dtype=_TOKEN_TYPES[data.typecode])


def _builtin_text() -> Iterator[reading.Piece]:
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise CommandError("this Python has no pydoc_data to train on: give --text FILE") from None
    return reading.in_pieces(["\n".join(topics[name] for name in sorted(topics))])
