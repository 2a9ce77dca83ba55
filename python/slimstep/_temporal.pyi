from torch import Tensor

class Sample:
    nodes: Tensor
    root_nodes: int
    roots: Tensor
    neighbours: Tensor
    events: Tensor
    ages: Tensor

class Graph:
    activities: int
    def __init__(
        self, sources: Tensor, destinations: Tensor, times: Tensor, nodes: int, /
    ) -> None: ...
    def sample(self, roots: Tensor, times: Tensor, count: int, /) -> Sample: ...
    def pair_history(self, sources: Tensor, destinations: Tensor, times: Tensor, /) -> Tensor: ...
    def activity(self, sources: Tensor, destinations: Tensor, times: Tensor, /) -> Tensor: ...
    def partners(self, nodes: Tensor, times: Tensor, count: int, /) -> Tensor: ...

class NodeMemory:
    def __init__(
        self, nodes: int, width: int, parts: int, members: int, member: int, path: str, /
    ) -> None: ...
    @staticmethod
    def bytes_per_node(width: int, /) -> int: ...
    def read(
        self, batch: int, nodes: Tensor, /
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]: ...
    def write(
        self,
        batch: int,
        nodes: Tensor,
        states: Tensor,
        mail_times: Tensor,
        ends: Tensor,
        times: Tensor,
        first_event: int,
        /,
    ) -> None: ...
    def clear(self, batch: int, /) -> None: ...
    def path(self) -> str: ...
    def abandon(self) -> None: ...

class Attention:
    def __init__(
        self,
        sample: Sample,
        queries: Tensor,
        states: Tensor,
        features: Tensor,
        frequencies: Tensor,
        keep: Tensor | None,
        /,
    ) -> None: ...
    def forward(self) -> Tensor: ...
    def backward(self, gradient: Tensor, /) -> tuple[Tensor, Tensor]: ...

def time_code(ages: Tensor, frequencies: Tensor, /) -> Tensor: ...
