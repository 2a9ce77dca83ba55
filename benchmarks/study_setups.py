"""What the study trains with: its faster loops, the larger model's tokens, and Muon."""

import hashlib
import random
from collections.abc import Iterator
from functools import cached_property
from itertools import takewhile
from pathlib import Path

import tokenizers
import torch

import slimstep
from slimstep._torch_compat import has_native_cpu_products
from slimstep.cli.common.errors import CommandError
from slimstep.cli.common.loss import cross_entropy
from slimstep.cli.train.text import Corpus
from slimstep.cli.train.training import Training, lr_factor

# Of every so many stretches of the text, one is held out.
_STRETCH, _HELD_OUT = 2048, 20


def _mixed_loss(model: torch.nn.Module, windows: torch.Tensor, in_bf16: bool) -> torch.Tensor:
    with torch.autocast("cpu", torch.bfloat16, enabled=in_bf16):
        logits = model(input_ids=windows[:, :-1], use_cache=False).logits
    return cross_entropy(logits, windows[:, 1:])


# The patterns would bring back torch's fused attention, which is slower at these lengths.
_compiled_loss = torch.compile(_mixed_loss, dynamic=False, options={"pattern_matcher": False})


class MixedPrecision(Training):
    """fp32 weights, and compiled bf16 products where the processor has them."""

    def _own_part(self, model):
        model.set_attn_implementation("eager")
        return model

    def _loss(self, windows: torch.Tensor) -> torch.Tensor:
        loss = _compiled_loss if self.model.training else _mixed_loss
        return loss(self.model, windows, has_native_cpu_products(torch.bfloat16))


class ShortTrial(MixedPrecision):
    """A whole run's warm-up, and then a faster cosine. A short warm-up would favour low rates."""

    WHOLE_STEPS = 1000

    def _lr_factor(self) -> float:
        whole, warm_up = self.WHOLE_STEPS, self.WHOLE_STEPS // 10
        later = max(0, self.step - warm_up) * (whole - warm_up) // (self.settings.steps - warm_up)
        return lr_factor(min(self.step, warm_up) + later, whole)


class ByTokens(MixedPrecision):
    """Its schedule and its end count tokens, so that batch sizes compare on equal terms.

    It trains on as many as `steps` steps of 16 sequences would.
    """

    def _progress(self) -> int:
        return self.batch_size.tokens // (16 * self.settings.seq_len)

    def _lr_factor(self) -> float:
        return lr_factor(self._progress(), self.settings.steps)

    def remaining_steps(self) -> Iterator[float]:
        return takewhile(
            lambda _: self._progress() < self.settings.steps, super().remaining_steps()
        )


class SinglePass(Corpus):
    """No token is a target twice."""

    @cached_property
    def _orders(self) -> dict[tuple[int, int], list[int]]:
        return {}

    def training_batches(
        self, seed: int, step: int, rows: range, batch: int, seq_len: int
    ) -> Iterator[torch.Tensor]:
        if (seed, seq_len) not in self._orders:
            starts = range(0, len(self.train) - seq_len, seq_len)
            self._orders[seed, seq_len] = random.Random(seed).sample(starts, len(starts))
        starts = self._orders[seed, seq_len][step * batch : (step + 1) * batch]
        if len(starts) < batch:
            raise CommandError(f"the long text has only {len(self.train):,} tokens to train on")
        yield self._windows(self.train, starts, seq_len)


def tokenized(path: Path, vocabulary: int) -> Corpus:
    """The text in byte-pair tokens, which are learnt from it."""
    lines = path.read_text("utf-8").splitlines(keepends=True)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(lines, vocabulary, show_progress=False)
    tokens = torch.tensor([id for line in tokenizer.encode_batch(lines) for id in line.ids])
    is_held_out = torch.arange(len(tokens)) // _STRETCH % _HELD_OUT == 0
    digest = hashlib.sha256(tokens.numpy()).hexdigest()
    return SinglePass(tokens[~is_held_out], tokens[is_held_out], digest)


class MuonWithAdamW:
    """torch's Muon takes only the hidden matrices."""

    def __init__(self, model: torch.nn.Module, lr: float, rank: None) -> None:
        groups = slimstep.param_groups(model)
        matrices, *rest = ({key: it[key] for key in ("params", "name")} for it in groups)
        self._parts = (
            torch.optim.Muon([matrices], lr, weight_decay=0, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(rest, lr, weight_decay=0, fused=True),
        )
        self.param_groups = [group for part in self._parts for group in part.param_groups]
        self.state = {index: part.state for index, part in enumerate(self._parts)}

    def step(self) -> None:
        for part in self._parts:
            part.step()

    def zero_grad(self) -> None:
        for part in self._parts:
            part.zero_grad()
