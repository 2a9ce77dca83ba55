"""What `train`'s loss holds, beyond the activations before the head."""

from dataclasses import dataclass
from typing import Any

from slimstep.cli.common import loss

# The log-probabilities, their gradient and the logits' gradient, all in fp32.
_BYTES_A_LOGIT = 12


@dataclass(frozen=True)
class LossMemory:
    vocabulary: int
    # The bytes of the head's gradient.
    head: int
    # Whether torch's function takes the chunks. It works in place, on logits and on that gradient.
    by_torch: bool

    @staticmethod
    def of(model: Any, by_torch: bool) -> "LossMemory":
        weight = (model.get_output_embeddings() or model.get_input_embeddings()).weight
        return LossMemory(len(weight), weight.nbytes * weight.requires_grad, by_torch)

    def all_logits(self, tokens: int) -> int:
        return _BYTES_A_LOGIT * self.vocabulary * tokens

    def logits(self, tokens: int) -> int:
        most = loss.tokens_at_once(self.vocabulary)
        if tokens <= most:
            return self.all_logits(tokens)
        return self.all_logits(most) // (3 if self.by_torch else 1)

    def peak(self, tokens: int) -> int:
        """With the head's gradient, for which two thirds of the logits' memory have made way."""
        logits = self.logits(tokens)
        last_chunk = max(logits, logits // 3 + self.head)
        if tokens <= loss.tokens_at_once(self.vocabulary):
            return last_chunk
        return self.head + (logits if self.by_torch else last_chunk)
