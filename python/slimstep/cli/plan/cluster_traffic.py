"""The bytes that one device sends in a step of `slimstep train`, if collectives go round a ring."""

from collections import defaultdict
from dataclasses import dataclass

from slimstep.cli.common.layout import RankLayout
from slimstep.cli.plan.cluster_parts import Parts, Stage

AXES = ("dp", "fsdp", "tp", "pp")
# For the ranks to agree on whether a parameter has a gradient.
_PRESENCE_BYTES = 2


@dataclass(frozen=True)
class Work:
    """What one device does in a step."""

    # Sequences in a micro-batch, and micro-batches.
    rows: int
    passes: int
    seq_len: int
    checkpointed: bool
    radius: float | None


def _gather(ranks: int, whole: float) -> float:
    """Or scatter: a device sends every part but one."""
    return whole * (ranks - 1) / ranks


def _all_reduce(ranks: int, size: float) -> float:
    return 2 * _gather(ranks, size)


def in_passes(parts: Parts, stage: Stage, layout: RankLayout, work: Work) -> dict[str, float]:
    """By forward, backward and the averaging of gradients, along each axis."""
    token_bytes = work.passes * work.rows * work.seq_len * parts.width
    hidden = token_bytes * parts.hidden
    return {
        "dp": _all_reduce(layout.dp, _averaged(stage, work.radius)),
        "fsdp": _gather(layout.fsdp, _gathered_and_scattered(stage, layout, work.passes)),
        "tp": _between_slices(stage, layout.tp, work, hidden, token_bytes * parts.vocabulary),
        "pp": hidden * ((stage.index > 0) + (not stage.is_last)),
    }


def _averaged(stage: Stage, radius: float | None) -> float:
    if radius is None:
        return stage.bytes
    return sum(n * shard.bytes * (1 if shard.is_vector else radius) for shard, n in stage.shards)


def _gathered_and_scattered(stage: Stage, layout: RankLayout, passes: int) -> int:
    layers = stage.bytes * layout.fsdp - stage.outside_layers
    # What is outside the layers stays gathered from forward to backward.
    if layout.pp == 1:
        return passes * (3 * layers + 2 * stage.outside_layers)
    # A stage keeps its layers after a backward pass, and scatters gradients once, at the end.
    return (passes + 2) * layers + 2 * stage.outside_layers


def _between_slices(stage: Stage, tp: int, work: Work, hidden: int, logits: int) -> float:
    # Attention and the feed-forward each sum once in each direction. Recomputing a layer stops
    # short of its last sum.
    sent = stage.layers * (4 + work.checkpointed) * _all_reduce(tp, hidden)
    if stage.cuts_ends and stage.index == 0:
        sent += _gather(tp, hidden)
    if stage.cuts_ends and stage.is_last:
        sent += _gather(tp, logits) + _all_reduce(tp, hidden)
    return sent


def by_optimizer(stage: Stage, layout: RankLayout) -> dict[str, float]:
    """In a step that renews no SVD basis, along each axis."""
    summed: dict[str, int] = defaultdict(int)
    for shard, count in stage.shards:
        for axis, size in zip(shard.axes, shard.costs.summed, strict=True):
            summed[axis] += count * (size + _PRESENCE_BYTES * (axis in shard.cut_by))
    return {axis: _all_reduce(getattr(layout, axis), summed[axis]) for axis in AXES}


def in_renewal(stage: Stage) -> int:
    """What a step that renews the SVD bases sends on top: parts of gradients, and bases."""
    return sum(count * sum(shard.costs.sent_in_renewal) for shard, count in stage.shards)
