"""The tensors that one device holds under a layout. It follows `sharding.own_part`."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

import slimstep
from slimstep.cli.common.layout import Layout
from slimstep.cli.common.optimizers import OPTIMIZERS
from slimstep.cli.plan import scratch
from slimstep.cli.plan.prediction import Setup

_ROWS, _COLUMNS = 0, 1
_TENSOR_PARALLEL_CUTS = {
    _ROWS: r"\b(q|k|v|gate|up)_proj\.(weight|bias)$",
    _COLUMNS: r"\b(o|down)_proj\.weight$",
}


@dataclass(frozen=True)
class Weight:
    """A whole parameter as a matrix, and what the optimizer keeps for it."""

    rows: int
    cols: int
    width: int
    is_vector: bool
    # The side that tensor parallelism cuts, if any.
    cut: int | None
    # 0 if the optimizer never needs another shard's elements.
    rank: int
    cut_state_bytes: int
    # An SVD basis and Adafactor's factors are whole on every rank.
    repeated_state_bytes: int
    renewal_bytes: int

    @property
    def bytes(self) -> int:
        return self.rows * self.cols * self.width

    @property
    def has_basis(self) -> bool:
        return self.rank > 0 and self.renewal_bytes > 0

    @property
    def channel_side(self) -> int:
        return _ROWS if self.rows >= self.cols else _COLUMNS


@dataclass(frozen=True)
class Shard:
    """The largest part of a weight that any device has."""

    weight: Weight
    rows: int
    cols: int
    # The side that each mesh axis cuts.
    cuts: dict[str, int]

    @property
    def bytes(self) -> int:
        return self.rows * self.cols * self.weight.width

    @property
    def channels(self) -> int:
        return (self.rows, self.cols)[self.weight.channel_side]


@dataclass(frozen=True)
class Stage:
    """One device's share of a pipeline stage."""

    index: int
    is_last: bool
    layers: int
    cuts_ends: bool
    # Each with the number of times that it occurs.
    shards: list[tuple[Shard, int]]
    # The bytes that FSDP gathers at once: the largest layer, and all that is in no layer.
    largest_layer: int
    outside_layers: int

    @cached_property
    def bytes(self) -> int:
        return sum(count * shard.bytes for shard, count in self.shards)


class Parts:
    """For one model on the meta device and one optimizer."""

    def __init__(self, model: Any, setup: Setup) -> None:
        recipe = OPTIMIZERS[setup.optimizer]
        optimizer = recipe.build(model, recipe.lr, setup.rank)
        self.is_apollo = isinstance(optimizer, slimstep.APOLLOAdamW | slimstep.APOLLOMini)
        self.has_one_scale = optimizer.defaults.get("scale_type") == "tensor"
        self.is_adafactor = isinstance(optimizer, slimstep.GaLoreAdafactor)
        self.vocabulary, self.hidden = model.get_input_embeddings().weight.shape
        self._embedding = model.get_input_embeddings().weight
        self._head = getattr(model.get_output_embeddings(), "weight", None)
        self.width: int = self._embedding.element_size()
        weights = self._weights(model, optimizer)
        layers = layers_of(model)
        self._layers = Counter(
            tuple(weights.pop(param) for param in layer.parameters() if param in weights)
            for layer in layers
        )
        self._first = weights.pop(self._embedding)
        self._last = list(weights.values())
        self._head_weight = weights.get(self._head) if self._head is not None else None

    def stages(self, layout: Layout) -> list[Stage]:
        """The second holds and sends no less than any other between the first and the last."""
        indices = {0, min(1, layout.pp - 1), layout.pp - 1}
        return [self._stage(layout, index) for index in sorted(indices)]

    def _stage(self, layout: Layout, index: int) -> Stage:
        is_last = index == layout.pp - 1
        cuts_ends = self._head_weight is not None and self.vocabulary % layout.tp == 0
        outside = [
            _shard(weight, layout.fsdp, layout.tp if cuts_ends else 1)
            for weight in [self._first] * (index == 0) + self._last * is_last
        ]
        layers = [
            ([_shard(weight, layout.fsdp, layout.tp) for weight in layer], count // layout.pp)
            for layer, count in self._layers.items()
        ]

        def gathered(shards: list[Shard]) -> int:
            return layout.fsdp * sum(shard.bytes for shard in shards)

        return Stage(
            index=index,
            is_last=is_last,
            layers=sum(count for _, count in layers),
            cuts_ends=cuts_ends,
            shards=[(shard, count) for layer, count in [*layers, (outside, 1)] for shard in layer],
            largest_layer=max((gathered(layer) for layer, _ in layers), default=0),
            outside_layers=gathered(outside),
        )

    def _weights(self, model: Any, optimizer: Any) -> dict[Tensor, Weight]:
        # A group for each parameter makes the optimizer report each one's state.
        optimizer.param_groups = [
            group | {"params": [param]}
            for group in optimizer.param_groups
            for param in group["params"]
        ]
        names = {param: name for name, param in model.named_parameters()}
        weights = {}
        for group, row in zip(
            optimizer.param_groups, optimizer.memory_report().groups, strict=True
        ):
            (param,) = group["params"]
            cut = self._cut(names[param], param)
            weights[param] = _weight(param, group, cut, row.state_bytes, self.is_adafactor)
        return weights

    def _cut(self, name: str, param: Tensor) -> int | None:
        if param is self._embedding or param is self._head:
            return _COLUMNS if param is self._embedding else _ROWS
        cuts = _TENSOR_PARALLEL_CUTS.items()
        return next((side for side, pattern in cuts if re.search(pattern, name)), None)


def layers_of(model: Any) -> list[Any]:
    """The modules that FSDP gathers one at a time."""
    kinds = set(model._no_split_modules or ())
    return [module for module in model.modules() if type(module).__name__ in kinds]


def _weight(
    param: Tensor, group: dict[str, Any], cut: int | None, state_bytes: int, is_factored: bool
) -> Weight:
    rows, cols, width = param.shape[:1].numel(), param.shape[1:].numel(), param.element_size()
    renewal = scratch.renewal_bytes(param, group)
    # A stack of experts is cut between its matrices, so all of its state is cut with it.
    rank = repeated = 0
    if not group.get("stacked"):
        rank = min(group.get("rank") or 0, rows, cols) if param.dim() >= 2 else 0
        basis = min(rows, cols) * rank * width if renewal else 0
        repeated = state_bytes if is_factored else basis
    return Weight(
        rows=rows,
        cols=cols,
        width=width,
        is_vector=param.dim() < 2,
        cut=cut,
        rank=rank,
        cut_state_bytes=state_bytes - repeated,
        repeated_state_bytes=repeated,
        renewal_bytes=renewal,
    )


def _shard(weight: Weight, fsdp: int, tp: int) -> Shard:
    sizes, cuts = [weight.rows, weight.cols], {}
    for axis, side, parts in (("tp", weight.cut, tp), ("fsdp", _ROWS, fsdp)):
        if side is not None and parts > 1:
            sizes[side] = -(-sizes[side] // parts)
            cuts[axis] = side
    return Shard(weight, sizes[_ROWS], sizes[_COLUMNS], cuts)
