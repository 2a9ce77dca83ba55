"""The memory of one device under a layout, in a step in which the SVD bases are renewed."""

from dataclasses import dataclass
from typing import NamedTuple

from slimstep._native import _C
from slimstep.cli.common.layout import RankLayout
from slimstep.cli.plan.cluster_activations import Activations
from slimstep.cli.plan.cluster_parts import Stage
from slimstep.cli.plan.cluster_traffic import Work


@dataclass(frozen=True)
class Memory:
    """Bytes. Each part is at its own largest, so they do not add up."""

    weights: int
    gradients: int
    state: int
    activations: int
    # DDP's buckets, what FSDP gathers, Radius's residuals and the optimizer's scratch.
    buffers: int
    peak: int


class _Buffers(NamedTuple):
    """As backward goes through the loss, a stage's last layer and its first."""

    at_loss: int
    at_top: int
    at_bottom: int


class Device:
    """What does not depend on the micro-batches is worked out once."""

    def __init__(self, stage: Stage, layout: RankLayout, radius: float | None) -> None:
        self._stage, self._layout = stage, layout
        shards = stage.shards
        self._state = sum(count * shard.costs.state for shard, count in shards)
        self._in_step = max(shard.costs.renewal for shard, _ in shards)
        self._largest = max(shard.bytes for shard, _ in shards)
        self._permanent = max(shard.costs.workspace for shard, _ in shards)
        if layout.fsdp * layout.tp > 1:
            together = sum(count * shard.costs.in_bucket for shard, count in shards)
            self._permanent = max(self._permanent, min(together, _C.BUCKET_BYTES))
            # A bucket's partial sums are copied into one message.
            self._in_step = max(self._in_step, self._permanent)
        if layout.dp > 1 and layout.shards == 1:
            self._permanent += stage.bytes
        if radius is not None:
            elements = sum(n * s.elements for s, n in shards if not s.is_vector)
            # The residuals, the masks, and the packed gradients.
            self._permanent += round(elements * (4 * (1 - radius) + 1 / 8) + radius * stage.bytes)

    def memory(self, work: Work, traced: Activations) -> Memory:
        stage, layout = self._stage, self._layout
        own = stage.bytes
        kept = work.rows * traced.kept // layout.pp
        # A stage also keeps its output until that output's gradient has come back.
        output = 0 if stage.is_last else work.rows * traced.hidden
        # Under 1F1B a stage starts a micro-batch for each stage from itself to the last.
        started = layout.pp - stage.index
        others = (started - 1) * (kept + output) + 2 * output
        in_layer = others + work.rows * traced.in_layer
        # A split head, or a pipeline's last stage, gives all the logits at once.
        logits = traced.loss.all_logits if layout.tp * layout.pp > 1 else traced.loss.logits
        in_loss = work.rows * traced.in_loss + logits(work.rows * work.seq_len)
        at_loss = kept + in_loss if stage.is_last else 0
        at_top, at_bottom = in_layer + kept, in_layer + kept // max(1, stage.layers)

        buffers = self._buffers(work)
        # torch's stages keep whole gradients until their last micro-batch.
        gradients = own * layout.fsdp if layout.pp > 1 else own
        earlier = gradients if work.passes > started else 0
        moments = [
            earlier + buffers.at_loss + at_loss,
            earlier + buffers.at_top + at_top,
            gradients + buffers.at_bottom + at_bottom,
            own + self._in_step,
        ]
        return Memory(
            weights=own,
            gradients=gradients,
            state=self._state,
            activations=max(at_top, at_loss),
            buffers=self._permanent + max(*buffers, self._in_step),
            peak=own + self._state + self._permanent + max(moments),
        )

    def _buffers(self, work: Work) -> _Buffers:
        stage, layout = self._stage, self._layout
        layer, outside = stage.largest_layer, stage.outside_layers
        if layout.data_ranks == 1 or layout.shards == 1:
            # A gradient is made whole before it is added to the earlier ones.
            passing = self._largest if work.passes > 1 else 0
            return _Buffers(0, passing, passing)
        if layout.pp == 1:
            # This layer and the next, this gradient and the last one on its way out.
            in_layer = 2 * outside + 4 * layer
            return _Buffers(outside + layer, in_layer, in_layer)
        # In a pipeline, the layers that backward has gathered stay until the next forward pass.
        arriving = max(outside, 2 * layer if layout.fsdp > 1 else 0)
        whole = stage.bytes * layout.fsdp
        return _Buffers(outside + layer, outside + layer + arriving, whole + arriving)
