"""The tensors that one device holds under a layout. It follows `cutting.own_part`."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from slimstep._native import _C
from slimstep.cli.common.layout import RankLayout
from slimstep.cli.common.optimizers import OPTIMIZERS
from slimstep.cli.plan.costs import Costs
from slimstep.cli.plan.prediction import Setup

_ROWS, _COLUMNS = 0, 1
_TENSOR_PARALLEL_CUTS = {
    _ROWS: r"\b(q|k|v|gate|up)_proj\.(weight|bias)$",
    _COLUMNS: r"\b(o|down)_proj\.weight$",
}


@dataclass(frozen=True)
class Weight:
    """Equal ones cost the same."""

    param: Tensor = field(compare=False)
    kind: Any
    # The dimension that tensor parallelism cuts, if any.
    cut: int | None


@dataclass(frozen=True)
class Holding:
    """The largest part of a weight that any device has, and what the optimizer takes for it."""

    elements: int
    bytes: int
    is_vector: bool
    # The mesh axes, in the order of `costs`, and those that cut the weight.
    axes: list[str]
    cut_by: list[str]
    costs: _C.Costs


@dataclass(frozen=True)
class Stage:
    """One device's share of a pipeline stage."""

    index: int
    is_last: bool
    layers: int
    cuts_ends: bool
    # Each with the number of times that it occurs.
    shards: list[tuple[Holding, int]]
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
        self._costs = Costs(recipe.build(model, recipe.lr, setup.rank))
        self.vocabulary, self.hidden = model.get_input_embeddings().weight.shape
        self._embedding = model.get_input_embeddings().weight
        self._head = getattr(model.get_output_embeddings(), "weight", None)
        self.width: int = self._embedding.element_size()
        weights = {
            param: Weight(param, self._costs.kind(param), self._cut(name, param))
            for name, param in model.named_parameters()
        }
        layers = layers_of(model)
        self._layers = Counter(
            tuple(weights.pop(param) for param in layer.parameters() if param in weights)
            for layer in layers
        )
        self._first = weights.pop(self._embedding)
        self._last = list(weights.values())
        self._head_weight = weights.get(self._head) if self._head is not None else None

    def stages(self, layout: RankLayout) -> list[Stage]:
        """The second holds and sends no less than any other between the first and the last."""
        indices = {0, min(1, layout.pp - 1), layout.pp - 1}
        return [self._stage(layout, index) for index in sorted(indices)]

    def _stage(self, layout: RankLayout, index: int) -> Stage:
        is_last = index == layout.pp - 1
        cuts_ends = self._head_weight is not None and self.vocabulary % layout.tp == 0
        outside = [
            self._holding(weight, layout, layout.tp if cuts_ends else 1)
            for weight in [self._first] * (index == 0) + self._last * is_last
        ]
        layers = [
            ([self._holding(weight, layout, layout.tp) for weight in layer], count // layout.pp)
            for layer, count in self._layers.items()
        ]

        def gathered(shards: list[Holding]) -> int:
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

    def _holding(self, weight: Weight, layout: RankLayout, tp: int) -> Holding:
        param = weight.param
        tp = 1 if weight.cut is None else tp
        mesh = {
            "dp": (None, layout.dp, False),
            "fsdp": (_ROWS, layout.fsdp, weight.cut == _ROWS),
            "tp": (weight.cut, tp, False),
        }
        cut_by = [axis for axis in ("fsdp", "tp") if mesh[axis][1] > 1 and param.dim() > 0]
        axes = ["dp", *cut_by] if cut_by else []
        elements, costs = self._costs.of(param, tuple(mesh[axis] for axis in axes))
        size = elements * param.element_size()
        return Holding(elements, size, param.dim() < 2, axes, cut_by, costs)

    def _cut(self, name: str, param: Tensor) -> int | None:
        if param is self._embedding or param is self._head:
            return _COLUMNS if param is self._embedding else _ROWS
        cuts = _TENSOR_PARALLEL_CUTS.items()
        return next((side for side, pattern in cuts if re.search(pattern, name)), None)


def layers_of(model: Any) -> list[Any]:
    """The modules that FSDP gathers one at a time."""
    kinds = set(model._no_split_modules or ())
    return [module for module in model.modules() if type(module).__name__ in kinds]
