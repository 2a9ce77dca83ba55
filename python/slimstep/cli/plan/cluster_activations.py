"""A traced pass, reduced to the few figures that any pipeline stage's share follows from."""

import copy
from dataclasses import dataclass
from typing import Any

from slimstep.cli.common.configs import outline_of
from slimstep.cli.plan import activations
from slimstep.cli.plan.cluster_parts import layers_of
from slimstep.cli.plan.logits import LossMemory


@dataclass(frozen=True)
class Activations:
    """Bytes for one sequence on one device."""

    # What all the layers keep for backward.
    kept: int
    # The most that is added to that while the loss, or one layer, is worked on.
    in_loss: int
    in_layer: int
    # What passes from one layer to the next.
    hidden: int
    traced: bool
    # What the loss adds to `in_loss`.
    loss: LossMemory


def trace(model: Any, seq_len: int, checkpointed: bool, tp: int) -> Activations:
    part = model if tp == 1 else _narrowed(model, tp)
    timeline = activations.timeline(part, seq_len, checkpointed)
    moments = timeline.moments
    sizes = [moment.per_sequence for moment in moments]
    layer_of = {param: layer for layer in layers_of(part) for param in layer.parameters()}
    params = dict(part.named_parameters())
    # Backward enters the layers once it has been through the last norm.
    top, ends = 0, {}
    for index, moment in enumerate(moments):
        if moment.completed and params[moment.completed] in layer_of:
            ends[layer_of[params[moment.completed]]] = sizes[index]
        elif moment.completed and not ends:
            top = index
    # From the end of the second layer's backward to the end of the first's, one layer's are freed.
    second, first = [*ends.values()][-2:] if len(ends) > 1 else (0, 0)
    kept = (second - first) * len(ends)
    return Activations(
        kept=kept if tp == 1 else (second - first) * model.config.num_hidden_layers,
        in_loss=max(sizes[: top + 1]) - kept,
        in_layer=max(sizes[top:]) - kept,
        hidden=seq_len * model.get_input_embeddings().weight[0].nbytes,
        traced=timeline.traced,
        loss=timeline.loss,
    )


def _narrowed(model: Any, tp: int) -> Any:
    """Two layers, with one device's heads and feed-forward units."""
    config = copy.deepcopy(model.config)
    config.num_hidden_layers = min(2, config.num_hidden_layers)
    config.num_attention_heads //= tp
    config.num_key_value_heads //= tp
    config.intermediate_size //= tp
    return outline_of(config, config.model_type, model.dtype)
