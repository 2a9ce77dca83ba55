"""Predicts every way in which `slimstep train` can spread a step over a cluster."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from slimstep.cli.common.configs import PRESETS
from slimstep.cli.common.errors import CommandError
from slimstep.cli.common.layout import RankLayout, require_supported
from slimstep.cli.common.settings import Settings
from slimstep.cli.plan import cluster_activations, cluster_traffic
from slimstep.cli.plan.cluster_memory import Device, Memory
from slimstep.cli.plan.cluster_parts import Parts
from slimstep.cli.plan.cluster_traffic import AXES, Work
from slimstep.cli.plan.prediction import Setup

# Round figures for a GPU cluster. They order the layouts, and no time is reported from them.
_FLOPS = 100e12
_BYTES_PER_SECOND_IN_NODE = 100e9
_BYTES_PER_SECOND_ACROSS_NODES = 12.5e9
# A micro-batch of any size launches every kernel and reads every weight, as if this much longer.
_TOKENS_A_PASS = 256


@dataclass(frozen=True)
class Cluster:
    devices: int
    node_size: int

    def spans_nodes(self, layout: RankLayout, axis: str) -> bool:
        """Whether any group along `axis` does, with the ranks in `cutting.device_mesh`'s order."""
        order = ("tp", "fsdp", "dp", "pp")
        span = math.prod(getattr(layout, name) for name in order[: order.index(axis) + 1])
        is_cut = getattr(layout, axis) > 1
        return is_cut and self.devices > self.node_size and self.node_size % span != 0


@dataclass(frozen=True)
class Forecast:
    """Memory is the fullest device's, and bytes are those of the device that sends most."""

    layout: RankLayout
    work: Work
    memory: Memory
    idle_share: float
    sent: dict[str, int]
    sent_across_nodes: int
    sent_in_renewal: int
    cost: float


class Planner:
    """For one model on the meta device. `settings` gives the step, and its optimizer is unused."""

    def __init__(self, model: Any, settings: Settings, cluster: Cluster, may_recut: bool) -> None:
        """With `may_recut`, each layout divides the step into micro-batches as suits it."""
        self._model, self._settings, self._cluster = model, settings, cluster
        self._may_recut = may_recut
        self._parameters = sum(param.numel() for param in model.parameters())
        self._traces: dict[int, cluster_activations.Activations] = {}
        self._layouts = self._supported_layouts()

    @property
    def traced(self) -> bool:
        return all(trace.traced for trace in self._traces.values())

    def ranking(self, setup: Setup, memory: int | None) -> tuple[list[Forecast], Forecast]:
        """The layouts that fit, best first, and the one that takes least memory, fit or not."""
        parts = Parts(self._model, setup)
        peak, cost = attrgetter("memory.peak"), attrgetter("cost")
        fitting, smallest = [], []
        for layout in self._layouts:
            forecasts = list(self._forecasts(parts, layout))
            smallest.append(min(forecasts, key=peak))
            if fits := [f for f in forecasts if memory is None or f.memory.peak <= memory]:
                fitting.append(min(fits, key=cost))
        return sorted(fitting, key=cost), min(smallest, key=peak)

    def _supported_layouts(self) -> list[RankLayout]:
        settings, devices = self._settings, self._cluster.devices
        config = self._model.config
        if settings.model in PRESETS:  # The GPTs are cut as a LLaMA is.
            config = SimpleNamespace(**config.to_dict() | {"model_type": "llama"})
        layouts = []
        for layout in _factorings(devices):
            if self._cluster.spans_nodes(layout, "tp"):
                continue
            try:
                require_supported(layout, replace(settings, optimizer="adamw"), config)
            except CommandError:
                continue
            layouts.append(layout)
        if not layouts:
            raise CommandError(
                f"no layout divides {settings.model} and --batch {settings.batch} among {devices} "
                f"devices: give a --batch that is a multiple of {devices}, or leave it out"
            )
        return layouts

    def _forecasts(self, parts: Parts, layout: RankLayout) -> Iterator[Forecast]:
        settings, stages = self._settings, parts.stages(layout)
        if layout.tp not in self._traces:
            self._traces[layout.tp] = cluster_activations.trace(
                self._model, settings.seq_len, settings.checkpoint_activations, layout.tp
            )
        devices = [Device(stage, layout, settings.radius) for stage in stages]
        in_step = [cluster_traffic.by_optimizer(stage, layout) for stage in stages]
        in_renewal = max(cluster_traffic.in_renewal(stage) for stage in stages)
        far = [axis for axis in AXES if self._cluster.spans_nodes(layout, axis)]
        for work in self._cuts(layout):
            memories = [device.memory(work, self._traces[layout.tp]) for device in devices]
            by_stage = []
            for stage, more in zip(stages, in_step, strict=True):
                in_passes = cluster_traffic.in_passes(parts, stage, layout, work)
                by_stage.append({axis: round(in_passes[axis] + more[axis]) for axis in AXES})
            sent = max(by_stage, key=lambda by_axis: sum(by_axis.values()))
            across = sum(sent[axis] for axis in far)
            idle = (layout.pp - 1) / (work.passes + layout.pp - 1)
            yield Forecast(
                layout=layout,
                work=work,
                memory=max(memories, key=lambda memory: memory.peak),
                idle_share=idle,
                sent=sent,
                sent_across_nodes=across,
                sent_in_renewal=round(in_renewal),
                cost=self._busy_seconds(layout, work, sum(sent.values()), across) / (1 - idle),
            )

    def _cuts(self, layout: RankLayout) -> list[Work]:
        """Into micro-batches, of which a pipeline needs as many as it has stages."""
        settings = self._settings
        own = settings.batch // layout.data_ranks
        sequences = own * settings.accumulate
        sizes = [rows for rows in _divisors(own) if sequences // rows >= layout.pp]
        shared = settings.seq_len, settings.checkpoint_activations, settings.radius
        return [
            Work(rows, sequences // rows, *shared)
            for rows in (sizes if self._may_recut else sizes[-1:])
        ]

    def _busy_seconds(self, layout: RankLayout, work: Work, sent: int, across_nodes: int) -> float:
        tokens = work.passes * (work.rows * work.seq_len + _TOKENS_A_PASS)
        flops = (8 if work.checkpointed else 6) * self._parameters * tokens
        return (
            flops / (layout.tp * layout.pp) / _FLOPS
            + (sent - across_nodes) / _BYTES_PER_SECOND_IN_NODE
            + across_nodes / _BYTES_PER_SECOND_ACROSS_NODES
        )


def _factorings(devices: int) -> Iterator[RankLayout]:
    for tp in _divisors(devices):
        for pp in _divisors(devices // tp):
            for fsdp in _divisors(devices // tp // pp):
                yield RankLayout(devices // tp // pp // fsdp, fsdp, tp, pp)


@cache
def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})
