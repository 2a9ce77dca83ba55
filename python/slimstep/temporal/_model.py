"""A memory-based temporal graph network. docs/temporal.md has its steps in the same order."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from slimstep import _temporal
from slimstep.temporal._attention import attend
from slimstep.temporal._batches import Batch
from slimstep.temporal._events import Events
from slimstep.temporal._room import require_room

# The usual size and spread of log(1 + x), for each column of `Graph.activity`.
_USUAL_ACTIVITY = torch.tensor([3.0, 2, 7, 9, 12, 15] * 2 + [15] * 2, device="cpu")
_ACTIVITY_SPREAD = torch.tensor([2.0, 2, 5, 5, 5, 5] * 2 + [5] * 2, device="cpu")


def require_whole(least: int, **options: int) -> None:
    for name, value in options.items():
        if not isinstance(value, int) or isinstance(value, bool):
            raise TypeError(f"{name} must be a whole number, and is {value!r}")
        if value < least:
            raise ValueError(f"{name} must be at least {least}, and is {value}")


class Model(nn.Module):
    """Scores links between the nodes of `events`. A `Trainer` runs it.

    `width` is that of the memory, the time code and the embedding. `pair_history` tells the score
    how often and when the two nodes met, and how popular each is. `static_memory` adds a
    pre-trained vector for each node. Attention has `heads` heads, and sees each node's latest
    `neighbours` events. `dropout` applies to its weights and its result.
    """

    feature_mean: Tensor
    feature_deviation: Tensor
    static: Tensor | None

    def __init__(
        self,
        events: Events,
        *,
        width: int = 100,
        heads: int = 2,
        neighbours: int = 10,
        dropout: float = 0.2,
        pair_history: bool = True,
        static_memory: bool = False,
    ) -> None:
        super().__init__()
        require_whole(1, width=width, heads=heads, neighbours=neighbours)
        if width % heads:
            raise ValueError(f"width must be a multiple of the {heads} heads, and is {width}")
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, and is {dropout}")
        # About 20 squares of weights, with their gradients and the best epoch's copy.
        table = 2 * events.nodes * width if static_memory else 0
        require_room(4 * (3 * 20 * width**2 + table), f"a model of width {width:,}")
        self.width, self.heads, self.neighbours, self.dropout = width, heads, neighbours, dropout
        # Fixed, since Adam wipes out the slow ones. No buffer, which .to() would round.
        self._frequencies = torch.logspace(0, -9, width, dtype=torch.float64)

        known = events.features[: len(events._split()[0])]
        mean = known.mean(0)
        deviation = (known - mean).square().mean(0).sqrt()
        self.register_buffer("feature_mean", mean)
        self.register_buffer("feature_deviation", deviation.where(known.amax(0) > known.amin(0), 1))
        self.register_buffer("static", torch.zeros(events.nodes, width) if static_memory else None)

        neighbour_length = 2 * width + len(mean)
        self.updater = nn.GRUCell(width + neighbour_length, width)
        self.query = nn.Linear(width, width)  # Its bias stands for the time code of 0.
        self.key = nn.Linear(neighbour_length, width, bias=False)
        self.value = nn.Linear(neighbour_length, width, bias=False)
        self.from_neighbours = nn.Linear(width, width, bias=False)
        self.from_root = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width)
        self.as_source = nn.Linear(width, width)
        self.as_destination = nn.Linear(width, width, bias=False)
        self.as_pair = nn.Linear(6, width, bias=False) if pair_history else None
        self.score = nn.Linear(width, 1, bias=False)
        activities = _temporal.Graph.activities
        self.as_activity = nn.Linear(activities, width, bias=False) if pair_history else None

    def _options(self) -> dict[str, Any]:
        sizes = {name: getattr(self, name) for name in ("width", "heads", "neighbours", "dropout")}
        parts = {"pair_history": self.as_pair, "static_memory": self.static}
        return sizes | {name: part is not None for name, part in parts.items()}

    def _standardised(self, features: Tensor) -> Tensor:
        return (features.to(self.feature_mean) - self.feature_mean) / self.feature_deviation

    def _updated_memories(self, batch: Batch, features: Tensor) -> Tensor:
        memories, mails, events, ages, frequencies = (
            tensor.to(features.device, non_blocking=True)
            for tensor in (
                batch.memories,
                batch.mails,
                batch.mail_events,
                batch.mail_times - batch.memory_times,
                self._frequencies,
            )
        )
        mail_features = features[events] * (events >= 0)[:, None]
        mails = torch.cat(
            [memories, mails, mail_features, _temporal.time_code(ages, frequencies)], 1
        )
        return _gru_step(self.updater, mails, memories)

    def _scores(
        self,
        batch: Batch,
        memories: Tensor,
        features: Tensor,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Sources × candidates. Dropout needs a `generator`."""
        if self.static is not None:
            memories = (
                memories + self.static[batch.sample.nodes.to(memories.device, non_blocking=True)]
            )
        embeddings = self._embeddings(batch.sample, memories, features, generator)
        sources, candidates = embeddings.tensor_split([batch.sources])
        hidden = self.as_destination(candidates)
        if self.as_pair is not None and self.as_activity is not None:
            known = torch.cat([_pair_features(batch.pair_history), _scaled(batch.activity)], 1)
            weight = torch.cat([self.as_pair.weight, self.as_activity.weight], 1)
            hidden = hidden.addmm_(known.to(hidden, non_blocking=True), weight.T)
        hidden = hidden.view(batch.columns, batch.sources, self.width) + self.as_source(sources)
        scores: Tensor = self.score(hidden.relu_())[..., 0].T
        return scores

    def _embeddings(
        self,
        sample: _temporal.Sample,
        states: Tensor,
        features: Tensor,
        generator: torch.Generator | None,
    ) -> Tensor:
        def kept(*sizes: int) -> Tensor | None:
            if generator is None or self.dropout == 0:
                return None
            return _dropout_factors(sizes, self.dropout, generator)

        # The keys' matrix goes into the query, once a node, and the values' is applied after the
        # sum, once a root. Neither then meets each neighbour.
        by_head = (self.heads, self.width // self.heads)
        own, roots = states[: sample.root_nodes], sample.roots.to(states.device, non_blocking=True)
        queries = self.query(own).view(len(own), *by_head).transpose(0, 1)
        queries = queries @ self.key.weight.view(*by_head, -1)
        keep = kept(len(roots), self.heads, self.neighbours)
        sums = attend(sample, queries, states, features, self._frequencies, keep)
        attended = (sums @ self.value.weight.view(*by_head, -1).mT).transpose(0, 1).flatten(1)
        mixed = self.from_neighbours(attended).add_(self.from_root(own).index_select(0, roots))
        if (keep := kept(*mixed.shape)) is not None:
            mixed = mixed * keep
        embeddings: Tensor = self.norm(mixed.relu_())
        return embeddings


class StaticModel(Model):
    """Pre-trains the static memory: the same task, with a learnable table in place of memory."""

    def __init__(self, events: Events, like: Model) -> None:
        super().__init__(events, **like._options() | {"static_memory": False})
        del self.updater
        self.table = nn.Parameter(0.1 * torch.randn(events.nodes, self.width))

    def _updated_memories(self, batch: Batch, features: Tensor) -> Tensor:
        return self.table.index_select(0, batch.sample.nodes.to(features.device, non_blocking=True))


def _gru_step(cell: nn.GRUCell, mails: Tensor, memories: Tensor) -> Tensor:
    """`cell(mails, memories)`. A mail starts with the memory, so the gates need one product."""
    width, linear = cell.hidden_size, nn.functional.linear
    parts = cell.weight_ih, cell.bias_ih, cell.weight_hh, cell.bias_hh
    (gates, new), (gates_bias, new_bias), (own_gates, own), (own_gates_bias, own_bias) = (
        part.tensor_split([2 * width]) for part in parts
    )
    gates = gates + nn.functional.pad(own_gates, (0, cell.input_size - width))
    reset, kept = linear(mails, gates, gates_bias + own_gates_bias).sigmoid_().chunk(2, 1)
    candidate = linear(mails, new, new_bias).addcmul_(reset, linear(memories, own, own_bias))
    return candidate.tanh_().lerp(memories, kept)


def _pair_features(history: Tensor) -> Tensor:
    counts, ages = history.flatten(0, 1).float().unbind(-1)
    has_met = counts > 0
    return torch.cat([has_met, counts.log1p(), ages.where(has_met, 0).log1p() / 10], 1)


def _scaled(activity: Tensor) -> Tensor:
    return activity.add(1).log_().sub_(_USUAL_ACTIVITY).div_(_ACTIVITY_SPREAD)


def _dropout_factors(sizes: tuple[int, ...], share: float, generator: torch.Generator) -> Tensor:
    """Each draw of 64 bits serves four, since drawing is the slow part on a CPU."""
    count = math.prod(sizes)
    words = torch.empty(count // 4 + 1, dtype=torch.int64, device=generator.device)
    draws = words.random_(-(2**63), None, generator=generator).view(torch.int16)[:count]
    return draws.float().ge_(2**16 * (share - 0.5)).div_(1 - share).view(sizes)
