"""The temporal model's attention over sampled neighbours."""

import torch
from torch import Tensor


def time_code(ages: Tensor, frequencies: Tensor) -> Tensor:
    return (ages[..., None] * frequencies).cos()


def attended(vectors: Tensor, is_present: Tensor, queries: Tensor, keep: Tensor) -> Tensor:
    """Heads × roots × length, from `vectors` of roots × neighbours × length.

    `queries` has the result's shape, and `keep` is roots × heads × neighbours.
    """
    scores = torch.nn.functional.leaky_relu(torch.einsum("rnc,hrc->rhn", vectors, queries), 0.2)
    weights = scores.where(is_present[:, None], -1e300).softmax(2) * is_present[:, None]
    return torch.einsum("rhn,rnc->hrc", weights * keep, vectors)
