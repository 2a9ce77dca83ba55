"""A stream of events, in order of time."""

import ctypes
import functools
import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

from slimstep.temporal._room import require_room

# A name, and a place in each list of the graph.
_LEAST_NODE_BYTES = 80


class Events:
    """Who met whom and when, with optional features (events × features).

    Nodes are numbered from 0, and times are in seconds. The events are sorted by time, and equal
    times keep their order. `names` has one for each node. With `first_destination`, the nodes below
    it are only sources and the others only destinations.
    """

    def __init__(
        self,
        sources: Tensor | Sequence[int],
        destinations: Tensor | Sequence[int],
        times: Tensor | Sequence[float],
        features: Tensor | None = None,
        *,
        names: Sequence[str] | None = None,
        first_destination: int | None = None,
    ) -> None:
        times = _checked_times(times)
        ends = [_checked_nodes(sources, "sources"), _checked_nodes(destinations, "destinations")]
        features = torch.empty(len(times), 0) if features is None else torch.as_tensor(features)
        if features.dim() != 2 or not features.float().isfinite().all():
            raise ValueError("features must be a matrix of finite numbers, with a row an event")
        lengths = [len(column) for column in (*ends, times, features)]
        if len(set(lengths)) > 1:
            raise ValueError(f"sources, destinations, times and features have lengths {lengths}")
        nodes = 1 + max(int(end.max()) for end in ends)
        require_room(_LEAST_NODE_BYTES * nodes, f"nodes that are numbered up to {nodes - 1:,}")
        if names is not None and len(names) < nodes:
            raise ValueError(f"there are {len(names)} names for {nodes} nodes")
        if first_destination is not None and not ends[0].max() < first_destination <= ends[1].min():
            raise ValueError(f"node {first_destination} does not part sources from destinations")

        is_sorted = bool((times[:-1] <= times[1:]).all())
        order = torch.arange(len(times)) if is_sorted else times.argsort(stable=True)
        self.times = times[order]
        self.sources, self.destinations = ends[0][order], ends[1][order]
        self.features = features.detach().to("cpu", torch.float32)[order].contiguous()
        self.names = list(map(str, range(nodes)) if names is None else names)
        self.first_destination = first_destination
        self._read_as = ""  # Which columns of a file they came from.

    def __len__(self) -> int:
        return len(self.times)

    @property
    def nodes(self) -> int:
        """How many there are."""
        return len(self.names)

    def __repr__(self) -> str:
        return f"{len(self):,} events among {self.nodes:,} nodes, {self.features.shape[1]} features"

    @functools.cached_property
    def _digest(self) -> str:
        digest = hashlib.sha256(f"{self.nodes} {self.first_destination}".encode())
        for column in (self.sources, self.destinations, self.times, self.features):
            if column.numel():
                digest.update((ctypes.c_char * column.nbytes).from_address(column.data_ptr()))
        return digest.hexdigest()

    def _split(self) -> tuple[range, range, range]:
        """Training, validation and test: 70, 15 and 15%, but no time lies in two of them."""
        lasts = self.times[[max(len(self) * percent // 100 - 1, 0) for percent in (70, 85)]]
        first, second = torch.searchsorted(self.times, lasts, right=True).tolist()
        return range(first), range(first, second), range(second, len(self))


def _checked_times(given: Tensor | Sequence[float]) -> Tensor:
    times = torch.as_tensor(given, dtype=torch.float64, device="cpu").detach()
    if times.dim() != 1 or len(times) == 0 or not times.isfinite().all():
        raise ValueError("times must be a list of one finite number or more")
    if str(getattr(given, "dtype", "")).endswith("float32") and times.abs().max() > 2**24:
        raise ValueError("times this large have lost their seconds in fp32: use fp64 or integers")
    return times


def _checked_nodes(given: Tensor | Sequence[int], name: str) -> Tensor:
    nodes = torch.as_tensor(given, device="cpu")
    if nodes.dim() != 1 or nodes.is_floating_point() or (nodes < 0).any():
        raise ValueError(f"{name} must be a list of whole numbers from 0 up")
    return nodes.long()
