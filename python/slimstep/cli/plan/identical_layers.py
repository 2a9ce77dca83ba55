"""Spares a trace all but three of a model's identical layers.

From one such layer to the next, memory changes by the same amount, so its peak is in the first
or in the last.
"""

from itertools import groupby
from typing import Any

from torch import nn

from slimstep.cli.plan.recorder import Moment, Recorder


class Shortcut:
    """Makes the layers between the second and the last pass the second's output on."""

    def __init__(self, model: nn.Module, recorder: Recorder) -> None:
        self._recorder = recorder
        self._names = {id(param): name for name, param in model.named_parameters()}
        self._layers = _longest_run(model)
        self._skipped = self._layers[2:-1]
        self._output: Any = None
        # Where the second layer and the last begin: an index into the moments, and what is in use.
        self._starts: dict[nn.Module, tuple[int, Moment]] = {}
        if not self._skipped:
            return
        for layer in self._skipped:
            layer.forward = lambda *args, **kwargs: self._output
        self._keeping = self._layers[1].register_forward_hook(self._keep)
        for layer in (self._layers[1], self._layers[-1]):
            layer.register_forward_pre_hook(self._note_start)

    def all_moments(self) -> list[Moment]:
        """The recorded ones, as they would be had no layer been skipped."""
        moments, count = self._recorder.moments, len(self._skipped)
        if count == 0:
            return moments
        (_, before), (start, after) = self._starts.values()
        fixed = count * (after.fixed - before.fixed)
        per_sequence = count * (after.per_sequence - before.per_sequence)
        last = self._names_in(self._layers[-1])
        end = 1 + max(index for index, moment in enumerate(moments) if moment.completed in last)
        # The skipped layers' activations are held until backward has been through the last layer.
        raised = [Moment(a + fixed, b + per_sequence, name) for a, b, name in moments[start:end]]
        gradients = [
            moments[end - 1]._replace(completed=name)
            for layer in self._skipped
            for name in self._names_in(layer)
        ]
        return moments[:start] + raised + gradients + moments[end:]

    def _keep(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        self._output = output
        self._keeping.remove()

    def _note_start(self, layer: nn.Module, inputs: Any) -> None:
        self._output = None
        # A checkpointed layer starts again in backward.
        self._starts.setdefault(layer, (len(self._recorder.moments), self._recorder.now()))

    def _names_in(self, layer: nn.Module) -> list[str]:
        return [self._names[id(param)] for param in layer.parameters() if param.requires_grad]


def _longest_run(model: nn.Module) -> list[nn.Module]:
    """Consecutive layers whose parameters have the same shapes."""
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    if not stacks:
        return []
    stack = max(stacks, key=lambda it: sum(param.numel() for param in it.parameters()))
    runs = groupby(stack, key=lambda layer: [param.shape for param in layer.parameters()])
    return max((list(run) for _, run in runs), key=len, default=[])
