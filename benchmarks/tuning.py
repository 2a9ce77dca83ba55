"""A search over two learning rates, the same for every optimizer."""

from collections.abc import Callable
from typing import NamedTuple


class Rates(NamedTuple):
    matrices: float
    rest: float

    def __str__(self) -> str:
        return f"{self.matrices:g}, {self.rest:g}"


_FACTORS = Rates(2, 3)


def search(loss_at: Callable[[Rates], float], first: Rates) -> dict[Rates, float]:
    """Walks downhill along one rate at a time, until all four neighbours are worse."""
    losses: dict[Rates, float] = {}

    def loss(place: tuple[int, int]) -> float:
        along = zip(first, _FACTORS, place, strict=True)
        rates = Rates(*(float(f"{rate * factor**power:.3g}") for rate, factor, power in along))
        if rates not in losses:
            losses[rates] = loss_at(rates)
        return losses[rates]

    best, last = (0, 0), None
    while best != last:
        last = best
        for across, down in ((1, 0), (-1, 0), (0, 1), (0, -1)):
            while loss(best) > loss(beside := (best[0] + across, best[1] + down)):
                best = beside
    return losses
