"""`check`'s cases for the temporal model's kernels."""

from collections.abc import Iterator
from functools import partial

import torch

from slimstep import _reference as reference
from slimstep import _temporal
from slimstep.cli.check.comparison import ARITHMETIC, Case, compare, exact, noise
from slimstep.temporal._attention import attend

_EVENTS, _NODES, _NEIGHBOURS, _HEADS = 150, 23, 10, 2


def cases() -> Iterator[Case]:
    yield Case("the time code", _time_code)
    for width, features in ((100, 0), (6, 3)):
        yield Case(f"temporal attention, width {width}", partial(_attention, width, features))


def _frequencies(width: int) -> torch.Tensor:
    return torch.logspace(0, -9, width, dtype=torch.float64)


def _time_code(device: torch.device) -> None:
    ages = torch.tensor([0, 0.25, 1e9, 1e9 + 1], dtype=torch.float64)
    codes = _temporal.time_code(ages.to(device), _frequencies(37).to(device))
    compare("the time code", codes, reference.time_code(ages, _frequencies(37)), 1e-6)


def _attention(width: int, feature_count: int, device: torch.device) -> None:
    ends = torch.randint(_NODES, (2, _EVENTS), generator=torch.Generator().manual_seed(0))
    times = 1000 * torch.arange(_EVENTS, dtype=torch.float64)
    graph = _temporal.Graph(ends[0], ends[1], times, _NODES)
    sample = graph.sample(ends[0], times, _NEIGHBOURS)  # The first roots have few neighbours.
    length = 2 * width + feature_count
    queries = (0.2 * noise((_HEADS, sample.root_nodes, length), 1)).to(device).requires_grad_()
    states = noise((len(sample.nodes), width), 2).to(device).requires_grad_()
    features, gradient = noise((_EVENTS, feature_count), 3), noise((_HEADS, _EVENTS, length), 4)
    keep = noise((_EVENTS, _HEADS, _NEIGHBOURS), 5).gt(0).float() * 2
    sums = attend(
        sample, queries, states, features.to(device), _frequencies(width), keep.to(device)
    )
    found = sums, *torch.autograd.grad(sums, (queries, states), gradient.to(device))

    queries, states = (exact(it).requires_grad_() for it in (queries, states))
    codes = reference.time_code(sample.ages, _frequencies(width))
    vectors = torch.cat([states[sample.neighbours], features[sample.events], codes], -1)
    sums = reference.attended(vectors, sample.events >= 0, queries[:, sample.roots], keep)
    expected = sums.detach(), *torch.autograd.grad(sums, (queries, states), gradient.double())
    names = "the sum", "the queries' gradient", "the states' gradient"
    for name, actual, right in zip(names, found, expected, strict=True):
        compare(name, actual, right, ARITHMETIC * right.abs().max())
